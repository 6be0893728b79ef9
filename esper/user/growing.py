"""One call of `grow`: the grown run, its ungrown twin, their checkpoints, and the choice between them."""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Protocol, cast

from esper.common.errors import EsperError
from esper.growth.core import State
from esper.growth.hosts import read_weights
from esper.user.delivery import Candidate, Verdict
from esper.user.grower import Grower, without_seeds
from esper.user.history import Row
from esper.user.out_folder import OutFolder
from esper.user.plain_loop import PlainLoop
from esper.user.recipe import Recipe
from esper.user.result import Result

_OF_THE_TWIN = {"ungrown": "quality", "ungrown_loss": "loss", "ungrown_train_loss": "train_loss"}


class Loop(Protocol):
    grower: Grower

    def run(self, state: State | None, between_steps: Callable[[], None]) -> None: ...

    def state(self) -> State: ...


class Growing:
    """Until its first blend the grown run is its own twin. From there a copy trains on unseeded.

    On the compiled engine the two go side by side, on a core each. Otherwise the grown run waits for the twin to end.
    """

    def __init__(self, recipe: Recipe, out: OutFolder | None, show: Callable[[str, Row], None]) -> None:
        self._recipe, self._out, self._show = recipe, out, show
        self._loop = self._new_loop(is_twin=False)
        self._twin: State | None = None  # once it has finished, its best candidate and its rows
        self._twin_under_way: State | None = None
        self._twin_beside: PlainLoop | None = None
        self._reported = 0

    @property
    def has_begun(self) -> bool:
        return hasattr(self._loop, "grower")

    def run(self, resumed: State | None) -> None:
        if resumed is not None:
            self._twin, self._twin_under_way = resumed["twin"], resumed["twin_under_way"]
            self._reported = len(resumed["grown"]["grower"]["records"]) - 1
        self._resumed, self._first = resumed is not None, True
        try:
            self._loop.run(resumed and resumed["grown"], self._between_steps)
        finally:
            if self._twin_beside:
                self._end_twin(self._twin_beside)

    def _new_loop(self, is_twin: bool) -> Loop:
        if not self._recipe.uses_lightning:
            return PlainLoop(self._recipe, cast(PlainLoop, self._loop) if is_twin else None)
        from esper.user.lightning_loop import LightningLoop

        return LightningLoop(self._recipe, is_twin)

    def _between_steps(self) -> None:
        grower, options = self._loop.grower, self._recipe.options
        if self._first and self._resumed and self._out and not self._recipe.uses_lightning:
            self._out.check_entry(grower.attached_at, grower.rows[0])
        if self._twin_under_way and not self._twin_beside:  # it was resumed
            self._train_twin()
        if self._out and not (self._first and self._resumed):
            self._save()
            if grower.course.steps <= 1:  # by then the optimizer has its state
                self._out.check_readable()
        self._first = False
        if grower.course.steps > self._reported:
            self._reported, row = grower.course.steps, self._with_twin(grower.rows[-1])
            self._show("step", row)
            if options.on_step:
                options.on_step(row)
        if not grower.course.done:
            grower.decide()
            if options.compare and not (self._twin or self._twin_beside) and grower.course.state.blended.any():
                self._train_twin()

    def _train_twin(self) -> None:
        twin, start = self._new_loop(is_twin=True), self._twin_under_way
        if start is None:
            start = self._loop.state()
            start["grower"] = without_seeds(start["grower"])
        first = len(start["grower"]["records"]) - 1
        if isinstance(twin, PlainLoop) and twin.compiled:
            twin.begin(start)
            self._twin_beside, cast(PlainLoop, self._loop).meanwhile = twin, self._step_twin
            return

        def between_steps() -> None:
            if twin.grower.course.steps > first:
                if self._out:
                    self._twin_under_way = twin.state()
                    self._save()
                self._show("ungrown twin, step", twin.grower.rows[-1])

        try:
            twin.run(start, between_steps)
        finally:  # after a Ctrl-C too, as the best model so far may be the twin's
            if hasattr(twin, "grower") and len(twin.grower.rows) > first:
                self._end_twin(twin)

    def _step_twin(self) -> None:
        if twin := self._twin_beside:
            if not twin.grower.course.done:
                twin.take_step()
            if twin.grower.course.done:
                self._end_twin(twin)

    def _end_twin(self, twin: Loop) -> None:
        rows = [{key: row[key] for key in _OF_THE_TWIN.values()} for row in twin.grower.rows]
        self._twin, self._twin_under_way = {"best": twin.grower.best, "rows": json.dumps(rows)}, None
        if self._twin_beside:
            self._twin_beside.feed.close()
            self._twin_beside = None

    def _save(self) -> None:
        assert self._out is not None
        if self._twin_beside:
            self._twin_under_way = self._twin_beside.state()
        self._out.write({"grown": self._loop.state(), "twin": self._twin, "twin_under_way": self._twin_under_way})

    def _with_twin(self, row: Row) -> Row:
        if not self._recipe.options.compare:
            return dict(row)
        rows = self._twin_beside.grower.rows if self._twin_beside else self._twin and self._twin_rows
        twins = rows[row["step"]] if rows else row
        return row | {ours: twins[theirs] for ours, theirs in _OF_THE_TWIN.items()}

    @cached_property
    def _twin_rows(self) -> list[Row]:
        assert self._twin is not None
        rows: list[Row] = json.loads(self._twin["rows"])
        return rows

    def result(self) -> Result:
        """The best of the input, the twin and the grown run, each measured on all the validation data."""
        recipe, grower = self._recipe, self._loop.grower
        validator, same_data = copy.copy(grower.validator), recipe.monitor.is_whole
        validator.batches = recipe.val
        if isinstance(self._loop, PlainLoop) and self._loop.compiled:
            validator.batches = replace(recipe.val, batch_size=self._loop.compiled.final_batch_size())
        delivery = grower.detach(validator)
        weights = read_weights(recipe.template, recipe.constant)
        entry = Candidate(step=0, score=0, loss=grower.rows[0]["loss"], weights=weights, plan=[], seeds=[])
        validator.entry = delivery.measure(entry)[0]
        if not math.isfinite(validator.entry.loss):
            raise EsperError("The validation loss of the model as it came is not finite. Check the data.")
        verdicts = [Verdict(entry, validator.entry, validator.points(validator.entry), [], [])]
        finalists = [*([self._twin["best"]] if self._twin else []), grower.best]
        verdicts += [delivery.judge(each, same_data) if each["step"] else verdicts[0] for each in finalists]
        rows = [self._with_twin(row) for row in grower.rows]
        result = Result.of(delivery.choose(verdicts), validator, grower.course, rows, grower.survey.call)
        if recipe.options.compare:
            result.ungrown, result.ungrown_loss = validator.quality(verdicts[1].figures), verdicts[1].figures.loss
        if recipe.reader and recipe.reader.labels:
            result.metadata["labels"] = list(recipe.reader.labels)
        if recipe.uses_lightning:
            result.model.trainer = None  # type: ignore[assignment]
        return replace(result, model=recipe.rewrapped(result.model))
