"""The part of a `Grower` that touches the host. The loop engine drives one for each env."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.settings import GrowthSettings
from esper.common.trees import cloned
from esper.growth.catalog import Catalog
from esper.growth.hosts import read_weights, write_weights
from esper.growth.reports import Seeds, Training
from esper.growth.slot import Pass, Slot

State = dict[str, Any]  # tensors and plain containers only


class GrowerCore:
    """Plants, trains, mutes and restores the seeds of one host, which someone else trains. It decides nothing.

    The seeds stay outside the host's module tree, so its owner's optimizer, clipping and DDP never see them.
    """

    def __init__(
        self,
        host: nn.Module,
        catalog: Catalog,
        settings: GrowthSettings,
        random_seed: int,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        constant: Collection[str] = (),
    ) -> None:
        """`optimizers` are the host's. `constant` names those of its parameters that will never change."""
        self.host, self.catalog, self.settings, self.random_seed = host, catalog, settings, random_seed
        self.optimizers, self.constant = optimizers, constant
        self.current = Pass()
        self.slots = [Slot(host, site, settings, self.current) for site in catalog.sites]
        self.begin_step(0)

    @property
    def planted(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.seed is not None]

    def match(self, seeds: Seeds) -> None:
        """Plant and remove seeds to match one env's row."""
        rows = zip(
            *(column.tolist() for column in (seeds.blueprint, seeds.blend, seeds.alpha, seeds.lr_scale)), strict=True
        )
        for index, (slot, (blueprint, blend, alpha, lr_scale)) in enumerate(zip(self.slots, rows, strict=True)):
            # A slot stays empty for a step or more between two seeds, so equal blueprints mean the same seed.
            if blueprint != slot.blueprint:
                slot.plant(self.catalog.build(index, blueprint, blend, self.random_seed) if blueprint >= 0 else None)
            slot.blueprint, slot.lr_scale = blueprint, lr_scale
            slot.set_alpha(alpha)

    def begin_step(self, step: int) -> None:
        self.current.stream = (self.random_seed, step, 0)
        self._start = {index: slot.weights() for index, slot in enumerate(self.slots) if slot.seed is not None}
        self._norms: dict[int, list[Tensor]] = {index: [] for index in self._start}

    @property
    def updates(self) -> int:
        """In this step."""
        return self.current.stream[-1]

    def update(self, lr_factor: float = 1.0, learn: bool = True) -> None:
        """Apply and clear the seeds' gradients, after a minibatch."""
        for index, norms in self._norms.items():
            norms.append(self.slots[index].update(self.settings.seed_lr * lr_factor if learn else None))
        self.current.stream = (*self.current.stream[:-1], self.updates + 1)

    def count_updates(self, norms: Tensor) -> None:
        """In place of `update`, after the seeds were trained elsewhere. `norms` is `[slot, minibatch]`."""
        for index, kept in self._norms.items():
            kept.append(norms[index])
        self.current.stream = (*self.current.stream[:-1], self.updates + norms.shape[1])

    def start_taps(self) -> None:
        """Have the sensors watch the next forward and backward pass."""
        for slot in self.slots:
            slot.start_tap()

    def read_taps(self) -> Tensor:
        return torch.stack([slot.read_tap() for slot in self.slots])

    def training_report(self, losses: Tensor, sensors: Tensor, examples: int, accuracy: float = math.nan) -> Training:
        """Of the step so far, without an env axis."""
        norms, movement = torch.zeros(len(self.slots), max(self.updates, 1)), torch.zeros(len(self.slots))
        for index, start in self._start.items():
            movement[index] = (self.slots[index].weights() - start).square().mean().sqrt()
            if self.updates:
                norms[index] = torch.hstack(self._norms[index])
        return Training(losses.cpu(), norms, movement, sensors, torch.tensor(examples), torch.tensor(accuracy))

    @contextmanager
    def muting(self, index: int | None) -> Iterator[None]:
        """Run the host without one slot's seed."""
        slots = [] if index is None else [(self.slots[index], self.slots[index].alpha)]
        for slot, _ in slots:
            slot.alpha = 0.0
        try:
            yield
        finally:
            for slot, alpha in slots:
                slot.alpha = alpha

    def wire(self, wanted: bool) -> None:
        for slot in self.slots:
            slot.wire(wanted)

    def snapshot(self) -> State:
        """The host, the seeds and all their optimizers' moments."""
        return {"host": _save(self.host, self.optimizers, self.constant), "seeds": self._save_seeds()}

    def restore(self, snapshot: State) -> None:
        """Seeds that were removed since the snapshot stay removed."""
        _load(self.host, self.optimizers, snapshot["host"])
        self._load_seeds(snapshot["seeds"])

    def state_dict(self) -> State:
        """The seeds, and their step so far."""
        counts = {"stream": list(self.current.stream), "accumulated": [slot.accumulated for slot in self.slots]}
        return {"seeds": self._save_seeds(), "start": cloned(self._start), "norms": cloned(self._norms), **counts}

    def load_state_dict(self, state: State) -> None:
        """After `match`."""
        self._load_seeds(state["seeds"])
        self.current.stream = tuple(state["stream"])
        for slot, accumulated in zip(self.slots, state["accumulated"], strict=True):
            slot.accumulated = accumulated
        devices = {index: self.slots[index].parameters[0].device for index in state["start"]}
        self._start = {index: state["start"][index].to(device) for index, device in devices.items()}
        self._norms = {index: [norm.to(device) for norm in state["norms"][index]] for index, device in devices.items()}

    def _save_seeds(self) -> list[State | None]:
        return [None if slot.seed is None else _save(slot.seed, [slot.optimizer]) for slot in self.slots]

    def _load_seeds(self, states: list[State | None]) -> None:
        for slot, state in zip(self.slots, states, strict=True):
            if slot.seed is not None and state is not None:
                _load(slot.seed, [slot.optimizer], state)


def _save(module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], constant: Collection[str] = ()) -> State:
    moments = [cloned(optimizer.state_dict()["state"]) for optimizer in optimizers]
    return {"weights": read_weights(module, constant), "moments": moments}


def _load(module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], state: State) -> None:
    write_weights(module, state["weights"])
    for optimizer, moments in zip(optimizers, state["moments"], strict=True):
        # The learning rate stays where its schedule has brought it.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": cloned(moments)})
