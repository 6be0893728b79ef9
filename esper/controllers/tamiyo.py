"""Tamiyo, the learned controller: a recurrent policy whose weights are shared across slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.errors import unknown
from esper.common.records import Record
from esper.common.settings import Heads, PolicyConfig, Section
from esper.controllers.normalizer import Normalizer, Reduce
from esper.controllers.sampling import Decision, Logits, Picker, decide, most_likely, sampled
from esper.growth.catalog import Catalog
from esper.growth.features import BASE_FEATURES, BOUND, SITE_FEATURES, SLOT_FEATURES, TASK_FEATURES, Features
from esper.growth.observation import Observation
from esper.growth.sites import Role
from esper.lifecycle.actions import CHOICES, Op
from esper.lifecycle.masks import Masks

FEATURES = {"base": BASE_FEATURES, "slots": SLOT_FEATURES, "sites": SITE_FEATURES, "task": TASK_FEATURES}
COSTS = "blueprint_costs"  # as `policy.ignore_features` names them
_EMBEDDING = 4
_FLOORS = {"task": 0.05}  # of the variance: one task hardly varies these, and the next may differ tenfold
# Untrained, the policy lets its seeds mature. A uniform one prunes nearly all of them first, and so never
# sees what growth is worth.
_OP_PRIOR = {Op.GERMINATE: -1.0, Op.ADVANCE: 1.5, Op.SET_ALPHA_TARGET: -2.0, Op.PRUNE: -3.0}

Memory = tuple[Tensor, Tensor] | None


class PolicySpec(Section):
    """Saved with the weights, so that a policy reads only the features and blueprints it was trained with."""

    features: dict[str, list[str]]
    blueprints: list[str]
    encoder_size: int
    lstm_size: int
    # Format 1 has none of these.
    roles: list[str] = [Role.FEATURES.value]  # noqa: RUF012  # of the slots that it was trained with
    reads_costs: bool = False
    heads: Heads = Heads.model_validate(dict.fromkeys(CHOICES))

    @classmethod
    def of(cls, config: PolicyConfig, catalogs: Sequence[Catalog]) -> Self:
        """The catalogs offer the same blueprints."""
        every = [*(name for names in FEATURES.values() for name in names), COSTS]
        for name in set(config.ignore_features) - set(every):
            raise unknown("feature", name, every)
        kept = {group: [n for n in names if n not in config.ignore_features] for group, names in FEATURES.items()}
        return cls(
            features=kept,
            blueprints=catalogs[0].names,
            roles=sorted({site.role.value for catalog in catalogs for site in catalog.sites}),
            reads_costs=COSTS not in config.ignore_features,
            **config.model_dump(include={"encoder_size", "lstm_size", "heads"}),
        )


@dataclass
class Inputs(Record):
    """An observation as one policy reads it: its own features, normalized but not yet clipped."""

    base: Tensor
    slots: Tensor
    sites: Tensor
    task: Tensor
    costs: Tensor  # [..., slot, the policy's own blueprint], as shares of the host
    blueprint: Tensor  # 1 + the policy's own index; 0 for none, or for one it does not know
    masks: Masks


class Tamiyo(nn.Module):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec, self._settled = spec, spec.heads.model_dump(exclude_none=True)
        self.normalizers = nn.ModuleDict(
            {group: Normalizer(names, _FLOORS.get(group, 1e-4)) for group, names in spec.features.items() if names}
        )
        for group, names in spec.features.items():
            for name in set(names) - set(FEATURES[group]):
                raise unknown("feature", name, FEATURES[group])
        self._columns = {group: [FEATURES[group].index(n) for n in spec.features.get(group, ())] for group in FEATURES}
        base, slot, site, task = map(len, self._columns.values())
        costs = len(spec.blueprints) * spec.reads_costs
        width, core = spec.encoder_size, spec.lstm_size

        self.embedding = nn.Embedding(1 + len(spec.blueprints), _EMBEDDING, padding_idx=0)
        self.encoder = nn.Sequential(
            _linear(slot + site + _EMBEDDING + costs, width), nn.ReLU(), _linear(width, width), nn.ReLU()
        )
        self.trunk = nn.Sequential(_linear(base + task + 2 * width, core), nn.LayerNorm(core), nn.ReLU())
        self.lstm = nn.LSTM(core, core, batch_first=True)
        self.from_slot, self.from_core = _linear(width, width, gain=1), _linear(core, width, gain=1)
        self.op_head = _linear(core, len(Op), gain=0.01)
        self._head_sizes = [len(Op), len(spec.blueprints), *map(len, CHOICES.values())]
        self.slot_heads = _linear(width, sum(self._head_sizes), gain=0.01)
        self.thrift = _linear(width, 1, gain=0.01) if spec.reads_costs else None
        self.critic = nn.Sequential(_linear(core, width), nn.ReLU(), _linear(width, 1, gain=0.1))
        with torch.no_grad():
            # A task feature that never varies in training then hardly sways the policy.
            self.trunk.get_parameter("0.weight")[:, base : base + task] = 0
            self.lstm.bias_hh_l0.zero_()  # type: ignore[operator]
            self.lstm.bias_ih_l0.zero_()[core : 2 * core] = 1  # type: ignore[operator]  # the forget gate
            self.op_head.bias[list(_OP_PRIOR)] = torch.tensor(list(_OP_PRIOR.values()))
        self.adapt_to(spec.blueprints)

    def adapt_to(self, offered: Sequence[str]) -> None:
        """Say which blueprints the env's indices stand for."""
        known = self.spec.blueprints
        own_index = torch.tensor([known.index(name) if name in known else -1 for name in offered])
        self.register_buffer("own_index", own_index.to(self.op_head.bias.device), persistent=False)
        offered_index = torch.tensor([list(offered).index(name) if name in offered else -1 for name in known])
        self.register_buffer("offered_index", offered_index.to(self.op_head.bias.device), persistent=False)
        self._knows_all = set(offered) <= set(known)

    def read(self, features: Features) -> Inputs:
        own_index = self.get_buffer("own_index")
        features = features.to(own_index.device)
        values = {group: getattr(features, group)[..., columns] for group, columns in self._columns.items()}
        values |= {group: normalizer(values[group]) for group, normalizer in self.normalizers.items()}
        values["costs"] = F.pad(features.costs, (0, 1))[..., self.get_buffer("offered_index")]
        active = features.blueprint >= 0
        values["slots"] = values["slots"] * active[..., None]
        masks = features.masks if self._knows_all else features.masks.only_blueprints(own_index >= 0)
        masks = masks.settled(self._settled) if self._settled else masks
        return Inputs(**values, blueprint=(1 + own_index[features.blueprint]) * active, masks=masks)

    def learn_scales(self, features: Features, reduce: Reduce = lambda total: total) -> None:
        """Update the normalizers. Per-slot statistics pool the active slots, so they serve any slot count."""
        features = features.to(self.op_head.bias.device)
        for group, normalizer in self.normalizers.items():
            values = getattr(features, group)[..., self._columns[group]]
            assert isinstance(normalizer, Normalizer)
            normalizer.update(values[features.blueprint >= 0] if group == "slots" else values.flatten(0, -2), reduce)

    def forward(self, inputs: Inputs, pick: Picker, memory: Memory = None) -> tuple[Decision, Tensor, Memory]:
        """Decisions and values for `[env, step]` inputs. With no `memory`, the episodes start here."""
        per_slot = torch.cat([inputs.slots, inputs.sites], -1).clamp(-BOUND, BOUND)
        costs = [(100 * inputs.costs).log1p() / 4] * self.spec.reads_costs  # even 1 % differs from what does not fit
        slots = self.encoder(torch.cat([per_slot, self.embedding(inputs.blueprint), *costs], -1))
        per_env = torch.cat([inputs.base, inputs.task], -1).clamp(-BOUND, BOUND)
        present = self.trunk(torch.cat([per_env, slots.mean(-2), slots.amax(-2)], -1))
        remembered, memory = self.lstm(present, memory)
        core = present + remembered

        context = F.relu(self.from_slot(slots) + self.from_core(core)[..., None, :])
        by_op, blueprints, *others = self.slot_heads(context).split(self._head_sizes, -1)
        if self.thrift is not None:  # how much a cost puts it off, whichever blueprint has it
            blueprints = blueprints - (1 + self.thrift(context)) * inputs.costs.log1p()
        choices = inputs.masks.option.shape[-1]
        options = [blueprints[..., self.get_buffer("own_index")], *others]
        # An op is as attractive as the slots that it could be applied to.
        slot_logits = by_op.mT.masked_fill(~inputs.masks.slot, -1e4)
        best_slot = slot_logits.logsumexp(-1) * (torch.arange(len(Op), device=core.device) != Op.WAIT)
        logits = Logits(
            op=self.op_head(core) + best_slot,
            slot=slot_logits,
            option=torch.stack([F.pad(head, (0, choices - head.shape[-1])) for head in options], -2),
        )
        return decide(logits, inputs.masks, pick), self.critic(core)[..., 0], memory


def _linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class PolicyController:
    """Acts by a policy. `features`, `decision` and `value` describe its latest action."""

    def __init__(self, policy: Tamiyo, greedy: bool = False) -> None:
        self.policy, self.greedy = policy, greedy

    def reset(self, observation: Observation) -> None:
        self.policy.adapt_to(observation.blueprints)
        self.memory: Memory = None

    @torch.no_grad()
    def act(self, observation: Observation) -> Tensor:
        self.features = observation.features
        pick = most_likely if self.greedy else sampled(observation.noise[:, None].to(self.policy.op_head.bias.device))
        decision, value, self.memory = self.policy(self.policy.read(self.features)[:, None], pick, self.memory)
        self.decision, self.value = decision[:, 0], value[:, 0]
        return self.decision.action.to("cpu", copy=True)
