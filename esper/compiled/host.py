"""One host and its seeds, as the kernels train them. It is the compiled counterpart of `growth.core.GrowerCore`."""

import copy
import math
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.compiled.design import Design, Held, Plan
from esper.compiled.format import ABSENT, IGNORED, LANES, MOMENTS, OWNER, Loss
from esper.compiled.library import load_kernels
from esper.compiled.weights import Weights
from esper.growth.reports import Training
from esper.growth.sensors import sensors_of

_of_this_thread = threading.local()


@dataclass
class Examples:
    inputs: np.ndarray  # float32 [example, ...], with the channels last
    targets: np.ndarray  # float32 [example, ...]
    indices: np.ndarray  # int64 [batch, example]

    @classmethod
    def of(cls, batch: Sequence[Tensor], batches: int = 1) -> Self:
        inputs, targets = (part.detach() for part in batch)
        given = inputs.numpy().transpose(0, *range(2, inputs.ndim), 1), targets.numpy()
        arrays = [np.ascontiguousarray(each, np.float32) for each in given]
        return cls(arrays[0], arrays[1], np.arange(len(arrays[0])).reshape(batches, -1))

    @cached_property
    def label_range(self) -> tuple[float, float]:
        labels = self.targets[self.targets != IGNORED]
        return (labels.min(), labels.max()) if len(labels) else (0, 0)

    @cached_property
    def input_range(self) -> np.ndarray:
        """`[2, input]`."""
        flat = self.inputs.reshape(len(self.inputs), -1)
        return np.stack([flat.min(0), flat.max(0)])

    @cached_property
    def fields(self) -> tuple[int, ...]:
        """The start of a WORK record."""
        return self.inputs.ctypes.data, self.targets.ctypes.data, self.indices.ctypes.data, *self.indices.shape


class Readings:
    """What the kernels measure of some hosts in a step."""

    def __init__(self, hosts: int, slots: int, minibatches: int, senses: bool = True) -> None:
        self.senses = senses
        # The loss, each owner's gradient norm, and the share of right answers.
        self.minibatches = np.zeros((hosts, minibatches, 3 + slots), np.float32)
        self.moments = np.zeros((hosts, slots, MOMENTS), np.float32)
        self.movement = np.zeros((hosts, slots), np.float32)
        self.totals = np.zeros((hosts, 1 + slots, 3))  # loss, right answers and answers: as it stands, then each muted

    def training(self, examples: Tensor, penalty: float) -> Training:
        minibatches = torch.from_numpy(self.minibatches)
        sensors = sensors_of(torch.from_numpy(self.moments), penalty)
        losses, norms, accuracy = minibatches[..., 0], minibatches[..., 2:-1].mT, 100 * minibatches[..., -1].nanmean(1)
        return Training(losses, norms, torch.from_numpy(self.movement), sensors, examples, accuracy)


class Job(NamedTuple):
    record: bytes  # a JOB
    scratch_rows: int
    kept_alive: tuple[Any, ...]  # all that the record points to


def run_jobs(jobs: Sequence[Job]) -> None:
    """In turn, in one call that releases the GIL."""
    scratch, rows = getattr(_of_this_thread, "scratch", None), max(job.scratch_rows for job in jobs)
    if scratch is None or scratch.shape[0] < rows:
        scratch = _of_this_thread.scratch = torch.zeros(rows * 5 // 4, LANES)
    records = np.frombuffer(bytearray().join(job.record for job in jobs), np.int64)
    load_kernels()(records.ctypes.data, len(jobs), scratch.data_ptr())


class CompiledHost:
    """Owner 0 is the host, and owner 1 + k the seed in slot k."""

    def __init__(self, design: Design, weights: Weights, clip: float | None) -> None:
        slots = len(design.catalog.sites)
        self.design, self._clips = design, [clip or math.inf, *[design.rules.seed_grad_clip] * slots]
        self.weights: list[Weights | None] = [weights, *[None] * slots]
        self.held: list[Held | None] = [None] * slots
        self.alphas, self.lr_scales = [0.0] * slots, [0.0] * slots

    def copy(self) -> Self:
        """One that goes on from here on its own."""
        other = copy.copy(self)
        other.weights = [weights and weights.copy() for weights in self.weights]
        other.held, other.alphas, other.lr_scales = self.held.copy(), self.alphas.copy(), self.lr_scales.copy()
        return other

    def plant(self, slot: int, held: Held | None, weights: Weights | None) -> None:
        self.held[slot], self.weights[1 + slot] = held, weights

    def set_alpha(self, slot: int, alpha: float, lr_scale: float) -> None:
        self.alphas[slot], self.lr_scales[slot] = alpha, lr_scale
        held, weights = self.held[slot], self.weights[1 + slot]
        if held and weights and held.is_blended != (alpha > 0):
            self.held[slot] = held._replace(is_blended=alpha > 0)
            if self.design.seed(slot, held.blueprint, held.blend).is_widening:
                weights.forget_moments()  # as `Slot.set_alpha` does

    def write(self, owner: int, module: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        weights = self.weights[owner]
        assert weights is not None
        weights.write(module, optimizer)

    def snapshot(self) -> None:
        for weights in filter(None, self.weights):
            weights.snapshot()

    def restore(self) -> None:
        for weights in filter(None, self.weights):
            weights.restore()

    def movement(self) -> list[float]:
        return [weights.movement() if weights else 0 for weights in self.weights[1:]]

    def training_job(
        self, examples: Examples, settings: Sequence[np.ndarray] | None, readings: Readings, env: int, first: int = 0
    ) -> Job:
        """For the step's minibatches from `first` on. The sensors read the step's last.

        `settings` are ADAM `[minibatch, group]`, for the host and for the seeds. With None, nothing changes.
        """
        batches, size = examples.indices.shape
        plan = self.design.plan(tuple(self.held), True, size)
        for owner, (weights, counted) in enumerate(zip(self.weights, plan.program.counted, strict=True)):
            if weights:
                weights.segments["learns"] = plan.learns[owner]
                for name in counted * (settings is not None):
                    weights.counts[name] += batches
        adam = [(each.ctypes.data, each.shape[1]) for each in settings or ()]
        owners, results = self._owners(adam, ()), readings.minibatches[env]
        moments = readings.moments[env].ctypes.data if readings.senses and first + batches == len(results) else 0
        work = owners.ctypes.data, results.ctypes.data, moments, first, settings is not None
        return self._job(plan, examples, work, (owners, readings, settings))

    def validation_job(self, examples: Examples, probed: Sequence[bool], readings: Readings, env: int) -> Job:
        """It adds to the totals."""
        plan = self.design.plan(tuple(held if held and held.is_blended else None for held in self.held), False, 0)
        probes = [
            start if wanted else ABSENT for start, wanted in zip(plan.program.probes, [False, *probed], strict=True)
        ]
        owners = self._owners((), probes)
        work = owners.ctypes.data, readings.totals[env].ctypes.data, 0, 0, False
        return self._job(plan, examples, work, (owners, readings))

    def _owners(self, adam: Sequence[tuple[int, int]], probes: Sequence[int]) -> np.ndarray:
        records = []
        columns = self.weights, [1.0, *self.alphas], [1.0, *self.lr_scales], self._clips
        for owner, (weights, *numbers) in enumerate(zip(*columns, strict=True)):
            state, settings = weights.addresses if weights else (0, 0, 0, 0), adam[owner > 0] if adam else (0, 0)
            records.append((*state, *settings, probes[owner] if probes else ABSENT, *numbers))
        return np.array(records, OWNER)

    def _job(self, plan: Plan, examples: Examples, work: tuple[int, ...], pointed_to: tuple[Any, ...]) -> Job:
        _check(examples, self.design)
        record = array("q", (*examples.fields, *work, 0)).tobytes() + plan.record
        return Job(record, plan.scratch_rows, (plan, examples, *pointed_to, *self.weights))


def _check(examples: Examples, design: Design) -> None:
    """The kernels cannot raise, and would read outside the weights for a token that is not there."""
    if not design.takes(examples.inputs.shape, examples.targets.size):
        raise EsperError("Some examples have another shape than the first. Pad them, or use the loop engine.")
    for label in examples.label_range if design.loss is Loss.CROSS_ENTROPY else ():
        if not 0 <= label < design.outputs:
            raise EsperError(f"A label is {label:.0f}, but the model has classes 0 to {design.outputs - 1}.")
    if len(design.looked_up):
        tokens = examples.input_range[:, design.looked_up]
        for end, place in np.argwhere(~((tokens >= 0) & (tokens < design.vocabularies))):
            last = design.vocabularies[place] - 1
            raise EsperError(f"A token is {tokens[end, place]:.0f}, but its embedding has tokens 0 to {last:.0f}.")
