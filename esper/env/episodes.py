"""A batch of episodes. `Episodes.step` is the heart of Esper: act, train, check, reward."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from esper.engine.reports import Report, Seeds, Validation
from esper.engine.sensors import SENSORS
from esper.env.governor import diverged
from esper.env.ledger import Measurement, SeedLedger
from esper.env.observations import Observation, observe
from esper.env.rewards import Reward, Standing, Transition
from esper.env.setup import Setup
from esper.errors import EsperError, unknown
from esper.growth.plan import Plan, PlannedSeed
from esper.lifecycle.actions import CHOICES, HEADS, Op
from esper.lifecycle.masks import legal_actions
from esper.lifecycle.state import SlotState, Stage
from esper.lifecycle.transitions import remove, transition
from esper.randomness import generator
from esper.records import Record
from esper.tasks.base import Instance, Split

_SEED_FIT = list(SENSORS).index("seed_fit")


@dataclass
class Moment(Record):
    """What is kept of each step."""

    state: SlotState
    standing: Standing
    rolled_back: Tensor  # [env]


class Episodes:
    """One episode for each instance, side by side. An engine serves one such batch at a time."""

    setup: Setup
    count: int
    length: int
    gamma: float
    steps: int
    state: SlotState
    ledger: SeedLedger
    now: Measurement
    losses: Tensor  # [env, step], from before the first step on
    qualities: Tensor  # likewise
    last_op: Tensor  # [env]
    last_success: Tensor  # [env]
    host_parameters: Tensor  # [env]
    budget: Tensor  # [env]
    seed_parameters: Tensor  # [env, slot]

    def __init__(self, setup: Setup, instances: Sequence[Instance], plans: Sequence[Plan] | None = None) -> None:
        """The seeds in an env's plan start as fossils."""
        self.setup, self.instances, self.count = setup, list(instances), len(instances)
        self.config, self.catalog, self.engine = setup.config.env, setup.catalog, setup.engine
        self.length, self.gamma = self.config.episode_length, setup.config.ppo.gamma
        architecture = torch.tensor([instance.architecture for instance in instances])
        self.host_parameters, self.budget = setup.host_parameters[architecture], setup.budget[architecture]
        self._host_flops = setup.host_flops[architecture]

        self.steps = 0
        self.state = self._planned(plans or [[]] * self.count)
        self.ledger = SeedLedger.new(*self.state.stage.shape)
        self.last_op = torch.full((self.count,), int(Op.WAIT))
        self.last_success = torch.ones(self.count, dtype=torch.bool)
        self.host_flops, self.seed_flops = torch.zeros(2, self.count, dtype=torch.float64)  # spent so far
        self._ungrown_flops = torch.ones_like(self.host_flops)

        report = self.engine.reset(self.instances, self.seeds)
        self._entry_loss: dict[Split, Tensor] = {"monitor": report.validation.loss[:, :1]}
        if not report.validation.loss.isfinite().all():
            raise EsperError("The validation loss is not finite before any training. Check the data and the model.")
        self.now = self._measure(report, "monitor")
        self.losses, self.qualities = (self.now.loss[:, None], self.now.quality[:, None])
        self.history: list[Moment] = []
        self._conclude("monitor", rolled_back=~self.last_success)
        if not setup.task.objective.has_accuracy:  # quality is then relative to the entry loss on the same data
            for split in setup.task.final_splits:
                self._entry_loss[split] = self.engine.evaluate(self.seeds, split).loss[:, :1]

    @property
    def done(self) -> bool:
        return self.steps == self.length

    @property
    def seeds(self) -> Seeds:
        state = self.state
        return Seeds(state.blueprint, state.blend, state.alpha, state.seed_lr, probe=state.blended & state.live)

    @property
    def standing(self) -> Standing:
        return self.history[-1].standing

    def observe(self) -> Observation:
        return observe(self)

    def step(self, action: Tensor) -> Reward:
        """`action` is `[env, head]`. An illegal one is a WAIT, and shows in `last_success`."""
        if self.done:
            raise RuntimeError("These episodes have ended.")
        self.last_success = self.masks.allows(action)
        action = action * self.last_success[:, None]
        self.last_op = action[:, 0]
        old, before, standing = self.state, self.now, self.standing
        self.state = transition(old, action, self.config.lifecycle)

        split: Split = "validation" if self.steps + 1 == self.length else "monitor"
        report = self.engine.step(self.seeds, self.steps, split)
        self._charge_flops(report)
        self.now = self._measure(report, split)
        tripped = diverged(self.now, self.losses, self.config.governor_factor)
        if tripped.any():
            self._roll_back(tripped, split)

        self.steps += 1
        self.losses = torch.column_stack([self.losses, self.now.loss])
        self.qualities = torch.column_stack([self.qualities, self.now.quality])
        self.ledger = self.ledger.after(old, self.state, before, self.now)
        self._conclude(split, tripped)

        config = self.setup.config.reward
        score, shaping = self.setup.reward(Transition(standing, self.standing, self.done, self.gamma), config)
        return Reward(score, shaping, -config.rollback_penalty * tripped)

    def measure_whole(self, split: Split = "validation", probe: Tensor | None = None) -> tuple[Validation, Tensor]:
        """The models as they stand, and their `[env, 1 + slot]` quality.

        This is the only way to the test data, and only reports take it.
        """
        seeds = replace(self.seeds, probe=torch.zeros_like(self.state.live) if probe is None else probe)
        measured = self.engine.evaluate(seeds, split)
        return measured, self._quality(measured, split)

    def deliver(self, env: int) -> nn.Module:
        return self.engine.deliver(self.seeds, env)

    def plan(self, env: int) -> Plan:
        """The seeds that the env's delivered model holds."""
        state = self.state[env]
        return [
            PlannedSeed(
                site=self.setup.sites[slot].name,
                blueprint=self.catalog.names[state.blueprint[slot]],
                blend=CHOICES["blend"][state.blend[slot]],
                alpha=state.alpha[slot].item(),
                seed_lr=state.seed_lr[slot].item(),
            )
            for slot in state.blended.nonzero().flatten().tolist()
        ]

    def noise(self) -> Tensor:
        """`[step, env, head]` uniform numbers for sampling actions, whatever else is in the batch."""
        replicas: Counter[Instance] = Counter()
        draws = []
        for instance in self.instances:
            stream = generator(instance.seed, "actions", replicas[instance])
            draws.append(torch.rand(self.length, len(HEADS), generator=stream))
            replicas[instance] += 1
        return torch.stack(draws, 1)

    def _planned(self, plans: Sequence[Plan]) -> SlotState:
        names = [site.name for site in self.setup.sites]
        state = SlotState.empty(self.count, len(names))
        for env, plan in zip(range(self.count), plans, strict=True):
            for seed in plan:
                if seed.site not in names:
                    raise unknown("slot", seed.site, names)
                if seed.blueprint not in self.catalog.names:
                    raise unknown("blueprint", seed.blueprint, self.catalog.names)
                at, blueprint = (env, names.index(seed.site)), self.catalog.names.index(seed.blueprint)
                if state.stage[at] != Stage.DORMANT or not self.catalog.fits[at[1], blueprint]:
                    raise EsperError(f"{seed.blueprint} does not fit at {seed.site}, or the slot is named twice.")
                state.stage[at], state.blueprint[at] = int(Stage.FOSSILIZED), blueprint
                state.blend[at], state.seed_lr[at] = CHOICES["blend"].index(seed.blend), seed.seed_lr
                state.alpha[at] = state.alpha_target[at] = seed.alpha
        return state

    def _loss_fall(self, loss: Tensor, split: Split) -> Tensor:
        entry = self._entry_loss[split if split in self._entry_loss else "monitor"]
        return 100 * (entry - loss) / entry.abs().clamp(min=1e-12)

    def _quality(self, validation: Validation, split: Split) -> Tensor:
        has_accuracy = self.setup.task.objective.has_accuracy
        return validation.accuracy if has_accuracy else self._loss_fall(validation.loss, split)

    def _measure(self, report: Report, split: Split) -> Measurement:
        return Measurement.of(report, self._quality(report.validation, split), self.config.lifecycle)

    def _charge_flops(self, report: Report) -> None:
        # A backward pass costs two forward ones. A probe is priced as a whole forward pass on every engine.
        trained, validated = 3 * report.training.examples, report.validation.examples
        per_seed = self.catalog.seed_flops(self.state.blueprint)
        blended = (per_seed * self.state.blended).sum(1)
        probes = self.seeds.probe.sum(1) * (self._host_flops + blended)
        self.seed_flops = self.seed_flops + trained * per_seed.sum(1) + validated * (blended + probes)
        self.host_flops = self.host_flops + (trained + validated) * self._host_flops
        if self.steps == 0:
            self._ungrown_flops = self.length * self.host_flops

    def _roll_back(self, tripped: Tensor, split: Split) -> None:
        self.state = remove(self.state, tripped[:, None] & self.state.live)
        restored = self._measure(self.engine.roll_back(self.seeds, tripped, self.steps, split), split)
        self.now = self.now.replaced_where(tripped, restored)
        self.last_op, self.last_success = (self.last_op.masked_fill(tripped, Op.WAIT), self.last_success | tripped)

    def _conclude(self, split: Split, rolled_back: Tensor) -> None:
        """Bring the gates, the masks and the standing up to date with the latest measurement."""
        gates, config, state = self.config.lifecycle, self.setup.config, self.state
        misfit = state.active & ~state.blended & (self.now.sensors[..., _SEED_FIT] < gates.unstable_fit)
        self.state = state = replace(
            state,
            healthy=state.active & (self.ledger.health >= gates.min_gradient_health),
            unstable=state.unstable | misfit,
            measured=self.ledger.measurements > 0,
        )
        self.seed_parameters = self.catalog.seed_parameters(state.blueprint, state.blend)
        plantable = self.catalog.plantable(self.budget - self.seed_parameters.sum(1), config.actions.blend)
        self.masks = legal_actions(state, plantable, gates, config.actions)

        self.added_parameters = (self.seed_parameters * state.blended).sum(1)
        rent = config.reward.rent * self.added_parameters / self.host_parameters
        rent += config.reward.flops_rent * self.seed_flops / self._ungrown_flops
        loss_fall = self._loss_fall(self.now.loss[:, None], split)[:, 0]
        standing = Standing(self.now.quality, loss_fall, rent, state.stage, self.ledger.contribution)
        self.history.append(Moment(state, standing, rolled_back))
