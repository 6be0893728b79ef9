"""The course of growth in a batch of hosts: what each slot holds, what was measured, and what is legal next.

It trains nothing. Its owner calls `act`, trains the hosts with `seeds` for a step, and passes what it measured to
`record`. The env does so for many hosts, and a `Grower` for one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from esper.common.errors import EsperError, unknown
from esper.common.randomness import generator
from esper.common.settings import GrowthSettings
from esper.growth.catalog import Catalog, Prices
from esper.growth.facts import Facts
from esper.growth.governor import diverged
from esper.growth.ledger import Measurement, SeedLedger
from esper.growth.plan import Plan, PlannedSeed
from esper.growth.reports import Seeds
from esper.growth.sensors import SENSORS
from esper.lifecycle.actions import CHOICES, HEADS, Op
from esper.lifecycle.masks import Masks, legal_actions
from esper.lifecycle.state import SlotState, Stage
from esper.lifecycle.transitions import remove, transition

_SEED_FIT = list(SENSORS).index("seed_fit")


def percent_fall(entry: Tensor, now: Tensor) -> Tensor:
    return 100 * (entry - now) / entry.abs().clamp(min=1e-12)


class Course:
    settings: GrowthSettings
    catalogs: Sequence[Catalog]  # for each env
    facts: Facts
    prices: Prices
    count: int  # of envs
    length: int
    steps: int  # finished
    state: SlotState
    masks: Masks
    ledger: SeedLedger
    last_op: Tensor
    last_success: Tensor
    now: Measurement
    measured_train_quality: Tensor | None  # [env], with NaN where it was not measured
    losses: Tensor  # [env, step], from before the first step on
    qualities: Tensor  # likewise
    seed_parameters: Tensor  # [env, slot]

    def __init__(
        self,
        settings: GrowthSettings,
        catalogs: Sequence[Catalog],
        facts: Facts,
        random_seeds: Sequence[int],
        plans: Sequence[Plan] | None = None,
    ) -> None:
        """All but the settings have an entry for each env. The seeds in an env's plan start as fossils.

        The catalogs name the same blueprints, and have the same role in each slot.
        """
        self.settings, self.catalogs, self.facts = settings, catalogs, facts
        self.prices, self._priced = Prices.of(catalogs), torch.empty(0)
        self.count, self.length, self.steps = len(random_seeds), settings.steps, 0
        self.state = self._before = self._planned(plans or [[]] * self.count)
        self.ledger = SeedLedger.new(*self.state.stage.shape)
        self.last_op = torch.full((self.count,), int(Op.WAIT))
        self.last_success = torch.ones(self.count, dtype=torch.bool)
        self.noise = _noise(random_seeds, self.length)

    @property
    def catalog(self) -> Catalog:
        """The first env's."""
        return self.catalogs[0]

    @property
    def done(self) -> bool:
        return self.steps >= self.length

    @property
    def seeds(self) -> Seeds:
        state = self.state
        return Seeds(state.blueprint, state.blend, state.alpha, state.seed_lr, probe=state.blended & state.live)

    @property
    def added_parameters(self) -> Tensor:
        return (self.seed_parameters * self.state.blended).sum(1)

    @property
    def train_quality(self) -> Tensor:
        """That on validation data stands in where it was not measured."""
        measured, stand_in = self.measured_train_quality, self.now.quality
        return stand_in if measured is None else stand_in.where(measured.isnan(), measured)

    def as_of_now(self) -> "Course":
        """A copy without what a subclass holds. Later steps leave it alone, as they replace tensors and edit none."""
        copied = object.__new__(Course)
        vars(copied).update({name: vars(self)[name] for name in Course.__annotations__})
        return copied

    def rent(self, parameters: Tensor) -> Tensor:
        """The points that `parameters`, `[env, ...]`, cost each host."""
        return self.settings.rent * parameters / self.facts.parameters.view(-1, *[1] * (parameters.ndim - 1))

    def begin(self, entry: Measurement, train_quality: Tensor | None = None) -> None:
        """Take the measurement from before any training."""
        self.now, self.losses, self.qualities = entry, entry.loss[:, None], entry.quality[:, None]
        self.measured_train_quality = train_quality
        self._update_gates()

    def act(self, action: Tensor) -> None:
        """`action` is `[env, head]`. An illegal one is a WAIT, and shows in `last_success`."""
        self.last_success = self.masks.allows(action)
        action = action * self.last_success[:, None]
        self.last_op, self._before = action[:, 0], self.state
        self.state = transition(self.state, action, self.settings.lifecycle)

    def diverged(self, now: Measurement) -> Tensor:
        return diverged(now, self.losses, self.settings.governor_factor)

    def roll_back(self, envs: Tensor) -> None:
        """Remove the live seeds of the envs in the mask, whose owner then restores their weights."""
        self.state = remove(self.state, envs[:, None] & self.state.live)
        self.last_op, self.last_success = self.last_op.masked_fill(envs, Op.WAIT), self.last_success | envs

    def record(self, now: Measurement, train_quality: Tensor | None = None) -> None:
        """End the step."""
        self.steps += 1
        self.losses = torch.column_stack([self.losses, now.loss])
        self.qualities = torch.column_stack([self.qualities, now.quality])
        self.ledger, self.now = self.ledger.after(self._before, self.state, self.now, now), now
        self.measured_train_quality = train_quality
        self._update_gates()

    def plan(self, env: int) -> Plan:
        """The seeds that the env's delivered model holds."""
        state = self.state[env]
        return [
            PlannedSeed(
                site=self.catalogs[env].sites[slot].name,
                blueprint=self.catalog.names[state.blueprint[slot]],
                blend=CHOICES["blend"][state.blend[slot]],
                alpha=state.alpha[slot].item(),
                seed_lr=state.seed_lr[slot].item(),
            )
            for slot in state.blended.nonzero().flatten().tolist()
        ]

    def _planned(self, plans: Sequence[Plan]) -> SlotState:
        state = SlotState.empty(self.count, len(self.catalog.sites))
        for env, plan in zip(range(self.count), plans, strict=True):
            names = [site.name for site in self.catalogs[env].sites]
            for seed in plan:
                if seed.site not in names:
                    raise unknown("slot", seed.site, names)
                if seed.blueprint not in self.catalog.names:
                    raise unknown("blueprint", seed.blueprint, self.catalog.names)
                at, blueprint = (env, names.index(seed.site)), self.catalog.names.index(seed.blueprint)
                if state.stage[at] != Stage.DORMANT or not self.prices.fits[*at, blueprint]:
                    raise EsperError(f"{seed.blueprint} does not fit at {seed.site}, or the slot is named twice.")
                state.stage[at], state.blueprint[at] = int(Stage.FOSSILIZED), blueprint
                state.blend[at], state.seed_lr[at] = CHOICES["blend"].index(seed.blend), seed.seed_lr
                state.alpha[at] = state.alpha_target[at] = seed.alpha
        costs = self.prices.seed_parameters(state.blueprint, state.blend).sum(1)
        for cost, budget in zip(costs.tolist(), self.facts.budget.tolist(), strict=True):
            if cost > budget:
                raise EsperError(f"The plan's seeds have {cost:,} parameters, above the budget of {budget:,}.")
        return state

    def _update_gates(self) -> None:
        gates, heads, state = self.settings.lifecycle, self.settings.actions, self.state
        active = state.active
        misfit = active & ~state.blended & (self.now.sensors[..., _SEED_FIT] < gates.unstable_fit)
        self.state = state = replace(
            state,
            healthy=active & (self.ledger.health >= gates.min_gradient_health),
            unstable=state.unstable | misfit,
            measured=self.ledger.measurements > 0,
        )
        if state.blueprint is not self._priced:  # few steps plant or remove anything
            self._priced, self.seed_parameters = (
                state.blueprint,
                self.prices.seed_parameters(state.blueprint, state.blend),
            )
            self._plantable = self.prices.plantable(self.facts.budget - self.seed_parameters.sum(1), heads.blend)
        self.masks = legal_actions(state, self._plantable, gates, heads, self.catalog.only_adds)


def _noise(random_seeds: Sequence[int], steps: int) -> Tensor:
    """`[step, env, head]` uniform numbers for sampling actions, whatever else is in the batch."""
    replicas: Counter[int] = Counter()
    draws = []
    for random_seed in random_seeds:
        stream = generator(random_seed, "actions", replicas[random_seed])
        draws.append(torch.rand(steps, len(HEADS), generator=stream))
        replicas[random_seed] += 1
    return torch.stack(draws, 1)
