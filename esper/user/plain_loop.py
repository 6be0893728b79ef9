"""The loop in which `grow` trains an ordinary module."""

import copy
import math
from collections.abc import Callable
from functools import partial

from torch.optim.lr_scheduler import ReduceLROnPlateau

from esper.common.randomness import seeded_everywhere
from esper.common.trees import cloned
from esper.growth.core import State
from esper.growth.hosts import read_weights, write_weights
from esper.user.compiled_steps import CompiledSteps, compiled_steps
from esper.user.grower import Grower
from esper.user.recipe import Recipe


class PlainLoop:
    grower: Grower

    def __init__(self, recipe: Recipe, twin_of: "PlainLoop | None" = None) -> None:
        self.recipe, self.is_twin = recipe, twin_of is not None
        self.compiled: CompiledSteps | None = twin_of.compiled if twin_of else None
        self.meanwhile: Callable[[], None] | None = None  # other work, to be done once in each step
        self.model, self.feed = recipe.new_model(), recipe.new_feed()
        self.optimizer = recipe.new_optimizer(self.model)
        self.scheduler = recipe.new_scheduler(self.optimizer, self.feed)

    def run(self, state: State | None, between_steps: Callable[[], None]) -> None:
        """From `state`, or the start. `between_steps` is also called before the first step and after the last."""
        self.begin(state)
        try:
            between_steps()
            while not self.grower.course.done:
                self.take_step()
                between_steps()
        finally:
            self.feed.close()

    def begin(self, state: State | None) -> None:
        self.grower = self.recipe.new_grower(self.model, self.recipe.objective, self.is_twin, optimizer=self.optimizer)
        if state is not None:
            self._load(state)
        self.optimizer.zero_grad()
        if not self.is_twin:
            self.compiled = compiled_steps(self.recipe, self.grower.core, self.optimizer, self.scheduler)

    def take_step(self) -> None:
        step = self.grower.course.steps
        on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        advance = None if self.scheduler is None or on_plateau else self.scheduler.step
        self.grower.decide()
        compiled = self.compiled if self.compiled and self.compiled.can_run(self.grower.core) else None
        self.grower.gauge.shortcut = compiled.validate if compiled else None
        with seeded_everywhere(self.recipe.random_seed, "train", step, device=self.recipe.device):
            if compiled:
                if advance:  # with no gradients this changes nothing, and a scheduler warns unless it has happened
                    self.optimizer.step()
                self.grower.update_all(partial(compiled.train, self.feed, step, advance, self.meanwhile))
            else:
                if self.meanwhile:
                    self.meanwhile()
                self._train_in_torch(step, advance)
        row = self.grower.validate()
        if on_plateau:
            self.scheduler.step(row["quality" if self.scheduler.mode == "max" else "loss"])

    def _train_in_torch(self, step: int, advance: Callable[[], None] | None) -> None:
        for batch in self.feed.batches(step):
            loss = self.recipe.objective(self.model, batch)
            # The mean over a batch with every label ignored is NaN, and a frozen host with no seed has no gradient.
            if math.isfinite(loss.item()) and loss.requires_grad:
                loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.grower.update(loss)
            if advance:
                advance()

    def state(self) -> State:
        """It refers to the live weights' moments, so it must be used or written before training goes on."""
        return {
            "weights": read_weights(self.model, self.recipe.constant),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "position": self.feed.position,
            "grower": self.grower.state_dict(),
        }

    def _load(self, state: State) -> None:
        write_weights(self.model, state["weights"])
        self.optimizer.load_state_dict(cloned(state["optimizer"]))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        self.feed.position = state["position"]
        self.grower.load_state_dict(state["grower"])
