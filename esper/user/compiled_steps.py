"""The steps of `grow` in the compiled kernels, where the model, the loss and the optimizer allow.

The modules and their optimizers stay the true state. Each step copies it in and out, which costs little beside the
step, so rollbacks and checkpoints need not know, and any step may run in torch instead.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from esper.common.errors import EsperError
from esper.common.randomness import seeded_everywhere
from esper.common.threads import one_thread
from esper.compiled.checking import check_host, check_size, lower_every_seed
from esper.compiled.design import Design, Held
from esper.compiled.format import ADAM
from esper.compiled.host import CompiledHost, Examples, Job, Readings, run_jobs
from esper.compiled.ops import Unsupported
from esper.compiled.weights import Weights, adam_settings, check_optimizer, scheduled, seed_group
from esper.growth.core import GrowerCore
from esper.growth.flops import count_flops
from esper.growth.hosts import undisturbed
from esper.lifecycle.actions import CHOICES
from esper.user.averaging import size_of
from esper.user.feeds import TrainingFeed
from esper.user.loaders import one_pass
from esper.user.recipe import Recipe
from esper.user.schedule import Schedule
from esper.user.validation import Figures, inspecting

log = logging.getLogger(__name__)

_LARGE_BATCH = 512


def compiled_steps(
    recipe: Recipe, core: GrowerCore, optimizer: torch.optim.Optimizer, scheduler: Any
) -> "CompiledSteps | None":
    """None if the steps are to run in torch."""
    if recipe.options.engine == "loop":
        return None
    try:
        steps = CompiledSteps(recipe, core, optimizer, scheduler)
    except Unsupported as reason:
        _fall_back(recipe, reason)
        return None
    log.info("Training on the compiled engine.")
    return steps


def _fall_back(recipe: Recipe, reason: Unsupported) -> None:
    if recipe.options.engine == "compiled":
        raise EsperError(f'engine="compiled" cannot be used: {reason}. Leave `engine` out.') from None
    log.info("Training in PyTorch, not on the compiled engine: %s.", reason)


class CompiledSteps:
    """They serve a run and its twin. Raises `Unsupported` with the reason."""

    def __init__(self, recipe: Recipe, core: GrowerCore, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        self._recipe, model = recipe, recipe.new_model()
        if recipe.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
            raise Unsupported("it works in float32 on a CPU")
        if recipe.new_feed().by_row is None:
            raise Unsupported("the training data is a stream, or a DataLoader over anything but a TensorDataset")
        check_optimizer(optimizer)
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if any(weight.requires_grad and id(weight) not in held for weight in core.host.parameters()):
            raise Unsupported("the optimizer leaves out some of the trainable weights")
        if scheduler is not None and not isinstance(scheduler, LRScheduler):
            raise Unsupported("the scheduler is not one of torch's")
        if recipe.options.engine == "auto":
            with undisturbed(model):
                flops = count_flops(lambda: recipe.objective(model, recipe.example))
            check_size(model, flops, size_of(recipe.example), torch.get_num_threads())
        self._design = Design(model, recipe.objective, recipe.example, core.catalog, core.settings)
        if recipe.options.engine == "compiled":
            lower_every_seed(self._design)
        check_host(self._design, model, recipe.example)
        self._monitored = self._read_monitored(model)
        self._second_core = ThreadPoolExecutor(1, "esper-grow") if torch.get_num_threads() > 1 else None

    def _is_like_the_example(self, batch: Any) -> bool:
        pairs = zip(batch, self._recipe.example, strict=True)
        return all(
            isinstance(part, Tensor) and (part.dtype, part.shape[1:]) == (like.dtype, like.shape[1:])
            for part, like in pairs
        )

    def _read_monitored(self, model: nn.Module) -> Examples | None:
        """None if validation stays in torch: for a metric, which needs tensors, a stream, or data of another form."""
        recipe = self._recipe
        if recipe.options.metric is not None or recipe.monitor.by_row is None:
            return None
        with inspecting(model, recipe.random_seed), one_pass(recipe.monitor, "validation") as each:  # as torch's does
            batches = list(each)
        if not all(map(self._is_like_the_example, batches)):
            return None
        return Examples.of([torch.cat(column) for column in zip(*batches, strict=True)])

    def final_batch_size(self) -> int:
        """For measuring the result in torch. A large one saves time, if it is seen to make no difference."""
        recipe, model = self._recipe, self._recipe.new_model()
        times, (inputs, targets) = math.ceil(_LARGE_BATCH / size_of(recipe.example)), recipe.example
        with inspecting(model, recipe.random_seed), suppress(Exception):  # the user's code may refuse in any way
            small, large = (
                recipe.objective(model, (torch.cat([inputs] * n), torch.cat([targets] * n))) for n in (1, times)
            )
            if self._monitored and small.isclose(large, rtol=1e-4):
                return times * len(inputs)
        return recipe.val.batch_size

    def can_run(self, core: GrowerCore) -> bool:
        """With the seeds that are planted now."""
        try:
            held = self._held(core)
            self._design.plan(held, True, size_of(self._recipe.example))
            self._design.plan(tuple(each if each and each.is_blended else None for each in held), False, 0)
            if self._recipe.options.on_step:
                self._look_again()
        except Unsupported as reason:
            _fall_back(self._recipe, reason)
            return False
        return True

    def _look_again(self) -> None:
        """`on_step` may have changed a number that the model reads, or the data."""
        recipe, model = self._recipe, self._recipe.new_model()
        check_host(self._design, model, recipe.example)
        self._monitored = self._read_monitored(model)
        with seeded_everywhere("sample"):
            if not self._is_like_the_example(recipe.new_feed().take(torch.zeros(1, dtype=torch.long))):
                raise Unsupported("the training examples have changed their shape")

    def train(
        self,
        feed: TrainingFeed,
        step: int,
        advance: Callable[[], None] | None,
        meanwhile: Callable[[], None] | None,
        core: GrowerCore,
        schedule: Schedule,
    ) -> Tensor:
        """Returns each minibatch's loss. `advance` steps the scheduler, and `meanwhile` is other work to be done."""
        rows, host, (optimizer,) = feed.rows(step), self._mirror(core, with_moments=True), core.optimizers
        minibatches = sum(map(len, rows))
        groups, factors = [], []
        for _ in range(minibatches if advance else 1):
            groups.append([adam_settings(group) for group in optimizer.param_groups])
            factors.append(schedule.factor() if core.planted else 1.0)
            if advance:
                advance()
        settings = [np.array(groups, ADAM), scheduled([seed_group(core.settings.seed_lr)], factors)]
        settings = [each.repeat(minibatches // len(each), 0) for each in settings]
        readings, first = Readings(1, len(core.slots), minibatches, senses=False), 0
        with one_thread():  # or torch's idle threads would spin on the core that the kernels want
            for chunk in self._chunks(rows):
                examples = Examples.of(feed.take(chunk.flatten()), len(chunk))
                self._run(host.training_job(examples, settings, readings, 0, first), None if first else meanwhile)
                first += len(chunk)
        host.write(0, core.host, optimizer)
        for owner, slot in enumerate(core.slots, 1):
            if slot.seed is not None:
                host.write(owner, slot.seed, slot.optimizer)
        measured = torch.from_numpy(readings.minibatches[0])
        core.count_updates(measured[:, 2:-1].T.clone())
        return measured[:, 0].clone()

    def validate(self, core: GrowerCore, probed: Sequence[int], by_accuracy: bool) -> list[Figures] | None:
        """The model as it stands, and then without each probed seed."""
        if self._monitored is None:
            return None
        readings, slots = Readings(1, len(core.slots), 0), range(len(core.slots))
        run_jobs([self._mirror(core).validation_job(self._monitored, [slot in probed for slot in slots], readings, 0)])
        columns = readings.totals[0, [0, *(1 + slot for slot in probed)]].tolist()
        return [Figures(loss / count, 100 * hits / count if by_accuracy else None) for loss, hits, count in columns]

    def _run(self, job: Job, other_work: Callable[[], None] | None) -> None:
        """The kernels need no GIL, so they can go to a second core. Python stays here, with the global RNGs."""
        running = self._second_core.submit(run_jobs, [job]) if other_work and self._second_core else None
        try:
            if other_work:
                other_work()
        finally:
            if running:
                running.result()
        if not running:
            run_jobs([job])

    def _chunks(self, rows: list[Tensor]) -> Iterator[Tensor]:
        for batches in rows:
            yield from batches.split(max(self._design.examples_at_once // batches.shape[1], 1))

    def _held(self, core: GrowerCore) -> tuple[Held | None, ...]:
        return tuple(
            None
            if slot.seed is None
            else Held(slot.blueprint, CHOICES["blend"].index(slot.seed.blend_name), slot.alpha > 0)
            for slot in core.slots
        )

    def _mirror(self, core: GrowerCore, with_moments: bool = False) -> CompiledHost:
        design = self._design
        host = CompiledHost(
            design, Weights(design.layout, core.host, core.optimizers[0] if with_moments else None), None
        )
        for number, (slot, held) in enumerate(zip(core.slots, self._held(core), strict=True)):
            if held and slot.seed is not None:
                layout = design.seed(number, held.blueprint, held.blend).layout
                host.plant(number, held, Weights(layout, slot.seed, slot.optimizer if with_moments else None))
                host.set_alpha(number, slot.alpha, slot.lr_scale)
        return host
