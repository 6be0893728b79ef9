"""Every metric, defined once. The terminal, the report, the W&B workspace and docs/metrics.md all read this."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

Row = dict[str, float]  # one rollout's metrics; one that had nothing to measure is absent
SECTIONS = ("Outcome", "Value function", "Policy", "Lifecycle", "Observations", "Speed")


@dataclass(frozen=True)
class Metric:
    name: str  # a `*` makes it a family, drawn in one chart
    section: str
    meaning: str
    low: float = -math.inf
    high: float = math.inf

    def members(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if fnmatchcase(name, self.name)]

    def is_healthy(self, value: float) -> bool:
        return self.low <= value <= self.high

    @property
    def healthy_range(self) -> str:
        if math.isinf(self.low):
            return "any" if math.isinf(self.high) else f"at most {self.high:g}"
        return f"at least {self.low:g}" if math.isinf(self.high) else f"{self.low:g} to {self.high:g}"


_OUTCOME, _VALUE, _POLICY, _LIFECYCLE, _OBSERVATIONS, _SPEED = SECTIONS
_SHARES = "Share of each choice, over the steps whose op read this head"
METRICS = [
    Metric("episode/gain", _OUTCOME, "Score minus the ungrown twin's: the learning curve", low=0),
    Metric("episode/score", _OUTCOME, "Final validation quality minus rent; it swings with the instances drawn"),
    Metric("episode/ungrown_score", _OUTCOME, "The same instances with no growth"),
    Metric("episode/quality", _OUTCOME, "Final validation quality"),
    Metric("episode/rent", _OUTCOME, "Final rent", 0, 10),
    Metric("episode/return", _OUTCOME, "Raw rewards summed over an episode"),
    Metric("reward/score", _OUTCOME, "The part of that sum which comes from the score"),
    Metric("reward/shaping", _OUTCOME, "Absolute shaping summed over an episode; with signs and discounting it is 0"),
    Metric("reward/penalty", _OUTCOME, "Governor penalties in an episode", -1, 0),
    Metric("reward/slot_*_shaping", _OUTCOME, "`reward/shaping` for each slot"),
    Metric("reward/slot_*_acted", _OUTCOME, "Mean raw reward of the steps whose op was on that slot"),
    Metric("reward/scale", _OUTCOME, "The running deviation by which paired rewards are divided", low=0.01),
    Metric("value/v_return_correlation", _VALUE, "Pearson correlation of values with their targets", low=0.2),
    Metric("value/td_error_mean", _VALUE, "The critic's bias", -0.3, 0.3),
    Metric("value/td_error_std", _VALUE, "Spread of the TD errors; scaled rewards alone give about 1", high=2),
    Metric("value/bellman_error", _VALUE, "Mean squared TD error", high=4),
    Metric("value/return_p10", _VALUE, "10th percentile of the critic's targets", -6, 0),
    Metric("value/return_p50", _VALUE, "Their median; pairing centres it", -1, 1),
    Metric("value/return_p90", _VALUE, "Their 90th percentile", 0, 6),
    Metric("value/return_variance", _VALUE, "Their variance", 0.05, 25),
    Metric("value/return_skewness", _VALUE, "Their skewness; rollbacks make it negative", -2, 2),
    Metric("ppo/explained_variance", _VALUE, "1 − variance of the advantages / variance of the targets", low=0),
    Metric("ppo/value_loss", _VALUE, "Half the squared error of the values"),
    Metric(
        "entropy/*", _POLICY, "A head's entropy as a share of its masked maximum, where it had a choice", 0.02, 0.9995
    ),
    Metric("ppo/kl", _POLICY, "KL divergence from the policy that acted, averaged over the update", high=0.05),
    Metric(
        "ppo/first_kl", _POLICY, "The same before the first step; any more means replay differs from acting", high=1e-6
    ),
    Metric("ppo/clip_fraction", _POLICY, "Share of steps whose ratio was clipped", high=0.3),
    Metric("ppo/policy_loss", _POLICY, "The clipped surrogate loss"),
    Metric(
        "ppo/grad_norm*",
        _POLICY,
        "Gradient norm before clipping: of all, the encoder, the LSTM and the critic",
        high=20,
    ),
    Metric("ppo/lstm_state", _POLICY, "Root mean square of the LSTM's cell state", high=30),
    Metric("ppo/updates", _POLICY, "Optimizer steps before the KL stop", low=1),
    Metric("ppo/lr", _POLICY, "The learning rate"),
    Metric("episode/seeds_kept", _LIFECYCLE, "Seeds in the delivered model"),
    Metric("episode/rollbacks", _LIFECYCLE, "Governor rollbacks in an episode", high=0.1),
    Metric("action/op_*", _LIFECYCLE, "Share of each op; most steps are waits"),
    *(
        Metric(f"action/{head}_*", _LIFECYCLE, _SHARES)
        for head in ("slot", "blueprint", "blend", "dwell", "seed_lr", "alpha_target", "tempo")
    ),
    Metric("normalizer/count", _OBSERVATIONS, "Observations absorbed; it must grow with every rollout", low=1),
    Metric("normalizer/mean", _OBSERVATIONS, "Mean size of the features' running means"),
    Metric("normalizer/spread", _OBSERVATIONS, "Mean of their running deviations", low=0.001),
    Metric("normalizer/outside", _OBSERVATIONS, "Share of normalized features outside ±10", high=0.01),
    Metric("saturation/*", _OBSERVATIONS, "Share of a clamped quantity at its `_lower` or `_upper` bound", high=0.1),
    Metric("perf/env_steps_per_s", _SPEED, "Steps of training envs a second while collecting; twins are not counted"),
]


def definition(name: str) -> Metric:
    return next(metric for metric in METRICS if metric.members([name]))


def markdown() -> str:
    """The tables of docs/metrics.md."""
    lines = []
    for section in SECTIONS:
        lines += [f"### {section}", "", "| Metric | Meaning | Healthy |", "| --- | --- | --- |"]
        lines += [f"| `{m.name}` | {m.meaning} | {m.healthy_range} |" for m in METRICS if m.section == section]
        lines += [""]
    return "\n".join(lines)
