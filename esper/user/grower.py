"""`esper.Grower`: growth that joins a training loop, and owns none."""

import copy
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import derive_seed, seeded_everywhere
from esper.controllers.base import ask
from esper.controllers.loading import controller_named, may_read_sensors
from esper.growth.catalog import Catalog, budget_of, count_parameters
from esper.growth.core import GrowerCore, State
from esper.growth.course import Course
from esper.growth.facts import Facts
from esper.growth.grafts import graft, grafts_of, guard_saving, ungraft
from esper.growth.hosts import copy_of, read_weights, unwrapped
from esper.growth.ledger import Measurement
from esper.growth.observation import Observation
from esper.growth.sites import Site
from esper.lifecycle.actions import HEADS
from esper.user.checks import check_batches, check_model
from esper.user.delivery import Candidate, Delivery, rank
from esper.user.gauge import Gauge
from esper.user.history import Row, row_of
from esper.user.offer import extra_roles, offered_blueprints, wanted_controller
from esper.user.options import DEFAULTS, Options, parsed
from esper.user.ranks import Ranks
from esper.user.result import Result
from esper.user.schedule import Schedule
from esper.user.sensing import sensor_batch
from esper.user.survey import survey
from esper.user.validation import Figures, Loss, Validator, inspecting

FORMAT = 2
_WAIT = [0] * len(HEADS)


@dataclass(frozen=True)
class Client:
    """What `grow` and the callback know, and a user's own loop does not say."""

    use_accuracy: bool = False  # the user named no loss, so a cross-entropy is judged by its accuracy
    owns_training: bool = False  # the run is this process's alone, and the governor may undo the host's own divergence
    constant: Collection[str] = ()  # parameters that will never change
    batch_size: int | None = None  # in training; if it is unknown, that in validation stands in
    catalog: Catalog | None = None  # of another Grower with the same model and options, to save making it again


class Grower:
    """Grows `model` in place while you train it. docs/your-own-loop.md describes every option.

    Call `update` after each optimizer step, `step` after each epoch, and `finish` at the end.
    `loss(model, batch)` gives a scalar, and `val` yields batches.
    """

    best: Candidate

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        val: Iterable[Any],
        *,
        steps: int,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        scaler: Any = None,
        train_examples: int | None = None,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        check_model(model)
        check_batches(val)
        self.options, self._client = parsed(Options, options | {"steps": steps}), client or Client()
        if train_examples is not None and not (isinstance(train_examples, Integral) and train_examples > 0):
            raise EsperError(f"`train_examples` must be a whole number above 0, not {train_examples!r}.")
        self._train_examples = train_examples
        self.model, self._ranks = unwrapped(model), Ranks(model, alone=self._client.owns_training)
        self.random_seed = derive_seed(self.options.seed, "train", 0)
        self.validator = Validator(self.model, loss, val, self.options.metric, self._ranks, self._client.use_accuracy)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise EsperError("The model has lazy modules. Run it on one batch first, so that they get their weights.")
        slots, roles = self.options.slots or DEFAULTS["feature_slots"], extra_roles(self.model, self.options)
        with inspecting(self.model, self.random_seed):
            batch = self.validator.first_batch()
            self.survey = survey(self.model, lambda host: loss(host, batch), slots, roles)
            self._batch = sensor_batch(batch, self.survey.sites, partial(loss, self.model))
        self._optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer] if optimizer else []
        if not all(hasattr(each, "param_groups") for each in self._optimizers):
            raise EsperError("`optimizer` must be the optimizer that trains the model, or a list of them.")
        self._scaler, self._schedule = scaler, Schedule(self._optimizers)
        self._result: Result | None = None
        self.inherited = len(grafts_of(self.model))  # seeds from an earlier growth, which count as host
        sites = self._ranks.gathered(self.survey.sites)[0]
        self._set_up(sites, offered_blueprints(self.model, self.options, sites), self._client.catalog)
        self._schedule.factor()
        self._measure_and_record()
        self.attached_at = self.rows[0]  # whatever state is loaded later
        self.decide()

    def _set_up(self, sites: list[Site], blueprints: list[str] | None, known: Catalog | None) -> None:
        settings, size = self.options.settings, torch.tensor([count_parameters(self.model)])
        budget = budget_of(size, self.options.param_budget, sites)
        is_the_same = known is not None and known.sites == sites and blueprints in (None, known.names)
        catalog = known if known and is_the_same else Catalog(sites, blueprints, int(budget))
        wanted = wanted_controller(self.model, self.options, catalog.fitting)
        self.controller = controller_named(wanted) if isinstance(wanted, str | Path) else wanted
        classes = self.validator.reduction.classes if self.validator.by_accuracy else 0
        facts = Facts.of_one(int(size), int(budget), self._train_examples, classes)
        self.course = Course(settings, [catalog], facts, [self.random_seed])
        self.core = GrowerCore(self.model, catalog, settings, self.random_seed, self._optimizers, self._client.constant)
        self.core.current.scaler = self._scaler
        self.core.current.loss_is_summed = self.validator.reduction.count is None
        batch_size = self._client.batch_size or self.validator.batch_size
        senses = may_read_sensors(self.controller)
        self.gauge = Gauge(self.core, self.validator, self._batch, self.survey.reentrant, batch_size, senses)
        self.rows: list[Row] = []  # from before the first step on
        self._records: list[str] = []  # each step's action and measurement, from which all else can be replayed
        self._action: list[int] | None = None  # of the step under way
        self._losses: list[Tensor] = []
        self._snapshot: State | None = None

    @property
    def history(self) -> list[Row]:
        return self.rows[1:]

    @property
    def updates(self) -> int:
        """In the step under way."""
        return 0 if self._action is None else self.core.updates

    def update(self, loss: Tensor | float | None = None) -> None:
        """Train the seeds on the gradients of the backward passes since the last call.

        `loss` is this update's training loss, for the history and the controller.
        """
        self.decide()
        if loss is not None:
            self._losses.append(loss.detach() if isinstance(loss, Tensor) else torch.tensor(float(loss)))
        if planted := self.core.planted:
            self._ranks.average_gradients([weight for slot in planted for weight in slot.parameters])
        self.core.update(self._schedule.factor() if planted else 1.0)

    def update_all(self, train: Callable[[GrowerCore, Schedule], Tensor]) -> None:
        """In place of a step's `update` calls: `train` trains the host and the seeds, and returns the losses."""
        self.decide()
        self._losses.append(train(self.core, self._schedule))

    def step(self) -> Row:
        """Validate, probe the seeds and take the next decision. Returns this step's row of the history."""
        row = self.validate()
        if not self.course.done:
            self.decide()
        return row

    def validate(self) -> Row:
        """The first half of `step`: afterwards the model is still the one that the row describes."""
        self.decide()
        if self.core.planted and not self.core.updates:
            raise EsperError("The seeds have not learned in this step. Call `update()` after each optimizer step.")
        self._schedule.factor()
        self._measure_and_record()
        return dict(self.rows[-1])

    def decide(self) -> None:
        """The second half of `step`. It does nothing if this step's decision has been taken."""
        if self._result is not None:
            raise EsperError("This Grower has finished. Attach a new one to grow the model further.")
        if self._action is None:
            with torch.inference_mode(False):
                self._act(self._ranks.gathered(self._ask())[0])
                self.core.begin_step(self.course.steps)
                # Unless a seed takes part, a divergence is the user's own affair.
                guarded = self._client.owns_training or self.course.state.blended.any()
                self._snapshot = self.core.snapshot() if guarded else None

    def finish(self) -> Result:
        """Put the best validated model, with the seeds that pay their rent, into `model`, and detach from it."""
        self._result = self._result or self._deliver(self.detach())
        return self._result

    def best_copy(self) -> Result:
        """What `finish` would give, on a copy of the model. The model itself goes on as it is."""
        weights, delivery = read_weights(self.model, self._client.constant), self.detach()
        try:
            return replace(self._deliver(delivery), model=copy_of(self.model).eval())
        finally:
            delivery.install(Candidate(step=0, score=0, loss=0, weights=weights, plan=[], seeds=[]))
            self.core.wire(True)

    def _deliver(self, delivery: Delivery) -> Result:
        verdict = delivery.choose([delivery.judge(self.best, expect_its_loss=True)])
        return Result.of(verdict, self.validator, self.course, self.rows, self.survey.call)

    def detach(self, validator: Validator | None = None) -> Delivery:
        """Take the seeds out of the model. Returns what can put a candidate in."""
        self.core.wire(False)
        return Delivery(validator or self.validator, self.course, self.random_seed, self.inherited)

    def as_it_stands(self) -> Candidate:
        seeds = [slot.seed for slot in self.core.slots if slot.alpha and slot.seed is not None]
        return Candidate(
            step=self.course.steps,
            score=self.rows[-1]["score"],
            loss=self.rows[-1]["loss"],
            weights=read_weights(self.model, self._client.constant, "cpu"),
            plan=[seed.model_dump() for seed in self.course.plan(0)],
            seeds=[read_weights(seed, (), "cpu") for seed in seeds],
        )

    def grafted_state(self) -> dict[str, Tensor]:
        """The entries that the blended seeds would add to the model's state dict, were they delivered now."""
        try:
            for slot in self.core.slots:
                if slot.seed is not None and slot.alpha:
                    graft(self.model, slot.site, copy.deepcopy(slot.seed), slot.alpha)
            added = list(grafts_of(self.model).items())[self.inherited :]
            return {key: value for name, each in added for key, value in each.state_dict(prefix=f"{name}.").items()}
        finally:
            ungraft(self.model, keep=self.inherited)
            guard_saving(self.model, bool(self.inherited or self.course.state.blended.any()))

    def state_dict(self) -> State:
        """Tensors and plain containers. Save it beside the model's and the optimizer's, which lack the seeds."""
        catalog = self.course.catalog
        return {
            "format": FORMAT,
            "sites": json.dumps([asdict(site) for site in catalog.sites]),
            "blueprints": list(catalog.names),
            "metric": self.validator.name,
            "inherited": self.inherited,
            "records": list(self._records),
            "action": self._action,
            "losses": list(self._losses),
            "peak_lr": self._schedule.peak,
            "core": self.core.state_dict(),
            "snapshot": self._snapshot,
            "best": self.best,
        }

    def load_state_dict(self, state: State) -> None:
        """The controller sees the earlier steps again, so that it needs no state of its own to be saved."""
        if not isinstance(state, Mapping) or "records" not in state:
            raise EsperError("This is not the state dict of a Grower.")
        if state["format"] > FORMAT:
            raise EsperError(f"The state has format {state['format']}, from a newer Esper. Upgrade to read it.")
        sites = TypeAdapter(list[Site]).validate_json(state["sites"])
        ours, theirs = ([(site.name, site.width) for site in each] for each in (self.course.catalog.sites, sites))
        if not set(theirs) <= set(ours) or state["metric"] != self.validator.name:
            raise EsperError(
                f"The state is of slots {theirs}, judged by {state['metric']}; "
                f"this Grower has {ours}, and {self.validator.name}."
            )
        self.core.wire(False)
        self._set_up(sites, state["blueprints"], self.course.catalog)
        for record in map(json.loads, state["records"]):
            if record["action"] is not None:
                self._ask()
                self.course.act(torch.tensor([record["action"]]))
            if record["rolled_back"]:
                self.course.roll_back(torch.tensor([True]))
            self._record(record)
        self.core.match(self.course.seeds[0])
        if state["action"] is not None:
            self._ask()
            self._act(state["action"])
        if state["core"] is not None:
            self.core.load_state_dict(state["core"])
        self._losses, self._schedule.peak = list(state["losses"]), state["peak_lr"]
        self._snapshot, self.best = state["snapshot"], state["best"]

    def _ask(self) -> list[int]:
        if self.course.done:
            return _WAIT
        with seeded_everywhere(self.random_seed, "controller", self.course.steps):
            action: list[int] = ask(self.controller, Observation.of(self.course))[0].tolist()
        return action

    def _act(self, action: list[int]) -> None:
        self._action = action
        self.course.act(torch.tensor([action]))
        self.core.match(self.course.seeds[0])
        if self.course.state.blended.any():
            guard_saving(self.model, True)

    def _measure(self) -> tuple[Measurement, Figures]:
        probed = self.course.seeds.probe[0].nonzero().flatten().tolist()
        return self.gauge.measure(probed, self._losses, is_entry=not self.rows)

    def _measure_and_record(self) -> None:
        now, figures = self._measure()
        if not self.rows and not math.isfinite(figures.loss):
            raise EsperError("The validation loss is not finite before any training. Check the data and the model.")
        rolled_back = self._snapshot is not None and bool(self.course.diverged(now))
        if self._snapshot is not None and rolled_back:
            self.course.roll_back(torch.tensor([True]))
            self.core.match(self.course.seeds[0])
            self.core.restore(self._snapshot)
            self.core.begin_step(self.course.steps)
            self._losses = []
            now, figures = self._measure()
        train_loss = now.train_loss.item() if self._losses else None
        record = {"action": self._action, "rolled_back": rolled_back, "figures": figures, "train_loss": train_loss}
        self._record(record | {"now": {name: value.tolist() for name, value in vars(now).items()}})
        self._action, self._snapshot, self._losses = None, None, []
        row = self.rows[-1]
        if len(self.rows) == 1 or rank(row["score"], row["loss"]) > rank(self.best["score"], self.best["loss"]):
            with self.gauge.inspecting() if self._ranks.count > 1 else nullcontext():
                self.best = self.as_it_stands()

    def _record(self, record: dict[str, Any]) -> None:
        now = Measurement(**{name: torch.tensor(value, dtype=torch.float32) for name, value in record["now"].items()})
        figures = Figures(*record["figures"])
        if self.rows:
            self.course.record(now)
        else:
            self.validator.entry = figures
            self.course.begin(now)
        self._records.append(json.dumps(record))
        quality = self.validator.quality(figures)
        self.rows.append(row_of(self.course, figures.loss, quality, record["train_loss"], record["rolled_back"]))


def without_seeds(state: State) -> State:
    """The state of a run that never planted anything, from that of one whose seeds have not yet touched the host."""
    records = [json.loads(record) for record in state["records"]]
    waited = [json.dumps(record | {"action": record["action"] and _WAIT}) for record in records]
    return state | {"records": waited, "action": None, "core": None, "snapshot": None}
