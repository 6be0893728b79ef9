"""One host and its seeds, as the kernels train them. It is the compiled counterpart of `growth.core.GrowerCore`."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from esper.compiled.design import Design, Held, Plan
from esper.compiled.format import ABSENT, JOB, LANES, MOMENTS, OWNER
from esper.compiled.library import load_kernels
from esper.compiled.weights import Weights
from esper.growth.reports import Training
from esper.growth.sensors import Moments

_of_this_thread = threading.local()


@dataclass
class Examples:
    inputs: np.ndarray  # float32 [example, ...], with the channels last
    targets: np.ndarray  # float32 [example, ...]
    indices: np.ndarray  # int64 [batch, example]

    @classmethod
    def of(cls, inputs: Tensor, targets: Tensor, batches: int = 1) -> Self:
        arrays = (each.detach().float().contiguous().numpy() for each in (inputs.movedim(1, -1), targets))
        return cls(*arrays, np.arange(len(inputs)).reshape(batches, -1))


class Readings:
    """What the kernels measure of some hosts in a step."""

    def __init__(self, hosts: int, slots: int, minibatches: int) -> None:
        self.minibatches = np.zeros((hosts, minibatches, 2 + slots), np.float32)  # the loss, then each owner's norm
        self.moments = np.zeros((hosts, slots, MOMENTS), np.float32)
        self.movement = np.zeros((hosts, slots), np.float32)
        self.totals = np.zeros((hosts, 1 + slots, 3))  # loss, right answers and answers: as it stands, then each muted

    def training(self, examples: Tensor, penalty: float) -> Training:
        minibatches = torch.from_numpy(self.minibatches)
        sensors = Moments(*torch.from_numpy(self.moments).unbind(-1)).sensors(penalty)
        return Training(
            minibatches[..., 0], minibatches[..., 2:].mT, torch.from_numpy(self.movement), sensors, examples
        )


@dataclass
class Job:
    record: np.ndarray
    scratch_rows: int
    kept_alive: tuple[Any, ...]  # all that the record points to


def run_jobs(jobs: Sequence[Job]) -> None:
    """In turn, in one call that releases the GIL."""
    scratch, rows = getattr(_of_this_thread, "scratch", ()), max(job.scratch_rows for job in jobs)
    if len(scratch) < rows:
        scratch = _of_this_thread.scratch = torch.zeros(rows * 5 // 4, LANES).numpy()
    records = np.frombuffer(bytearray().join(job.record.data for job in jobs), JOB)
    records["scratch"] = scratch.ctypes.data  # type: ignore[union-attr]
    load_kernels()(records.ctypes.data, len(records))


class CompiledHost:
    """Owner 0 is the host, and owner 1 + k the seed in slot k."""

    def __init__(self, design: Design, weights: Weights, clip: float | None) -> None:
        slots = len(design.catalog.sites)
        self.design, self._clips = design, [clip or math.inf, *[design.rules.seed_grad_clip] * slots]
        self.weights: list[Weights | None] = [weights, *[None] * slots]
        self.held: list[Held | None] = [None] * slots
        self.alphas, self.lr_scales = [0.0] * slots, [0.0] * slots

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

    def snapshot(self) -> list[Weights | None]:
        return [weights and weights.copy() for weights in self.weights]

    def restore(self, snapshot: Sequence[Weights | None]) -> None:
        self.weights = [saved and saved.copy() for saved in snapshot]

    def movement(self, snapshot: Sequence[Weights | None]) -> list[float]:
        """The root mean square change of each seed's weights."""
        return [
            now.distance(then) if now and then else 0 for now, then in zip(self.weights[1:], snapshot[1:], strict=True)
        ]

    def training_job(
        self, examples: Examples, settings: Sequence[np.ndarray] | None, readings: Readings, env: int, first: int = 0
    ) -> Job:
        """For the step's minibatches from `first` on. The sensors read the step's last.

        `settings` are ADAM `[minibatch, group]`, for the host and for the seeds. With None, nothing changes.
        """
        batches, size = examples.indices.shape
        plan = self.design.plan(tuple(self.held), True, size)
        for weights, learns, counted in zip(self.weights, plan.learns, plan.program.counted, strict=True):
            if weights:
                weights.segments["learns"] = learns
                for name in counted * (settings is not None):
                    weights.counts[name] += batches
        job = self._job(plan, examples, self._owners(settings, ()), readings.minibatches[env])
        job.record["first"], job.record["learns"] = first, settings is not None
        job.record["taps"] = first + batches == readings.minibatches.shape[1]
        job.record["moments"] = readings.moments[env].ctypes.data
        job.kept_alive += (settings,)
        return job

    def validation_job(self, examples: Examples, probed: Sequence[bool], readings: Readings, env: int) -> Job:
        """It adds to the totals."""
        plan = self.design.plan(tuple(held if held and held.is_blended else None for held in self.held), False, 0)
        probes = [
            start if wanted else ABSENT for start, wanted in zip(plan.program.probes, [False, *probed], strict=True)
        ]
        return self._job(plan, examples, self._owners(None, probes), readings.totals[env])

    def _owners(self, settings: Sequence[np.ndarray] | None, probes: Sequence[int]) -> np.ndarray:
        records = []
        columns = self.weights, [1.0, *self.alphas], [1.0, *self.lr_scales], self._clips
        for owner, (weights, *numbers) in enumerate(zip(*columns, strict=True)):
            adam = (0, 0) if settings is None else (settings[owner > 0].ctypes.data, settings[owner > 0].shape[1])
            records.append(
                (*(weights.addresses if weights else (0,) * 4), *adam, probes[owner] if probes else ABSENT, *numbers)
            )
        return np.array(records, OWNER)

    def _job(self, plan: Plan, examples: Examples, owners: np.ndarray, results: np.ndarray) -> Job:
        record = plan.job.copy()
        for name, array in (*vars(examples).items(), ("owners", owners), ("results", results)):
            record[name] = array.ctypes.data
        record["batches"], record["size"] = examples.indices.shape
        return Job(record, plan.scratch_rows, (plan, examples, owners, results, *self.weights))
