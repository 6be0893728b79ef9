"""What is wrong with a run, in plain words, judged from its rows of metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from esper.reporting.metrics import Row, definition

_WINDOW = 5  # rollouts; one alone is too noisy to judge by


@dataclass(frozen=True)
class Finding:
    text: str
    setting: str

    def __str__(self) -> str:
        return f"{self.text} Look at {self.setting}."


def diagnose(rows: Sequence[Row], episodes_per_rollout: int) -> list[Finding]:
    return [*_policy(rows, episodes_per_rollout), *_critic(rows), *_observations(rows)] if rows else []


def _series(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if name in row]


def _policy(rows: Sequence[Row], episodes_per_rollout: int) -> Iterator[Finding]:
    entropy = definition("entropy/op")
    for name in entropy.members(rows[-1]):
        head, recent = name.removeprefix("entropy/"), _series(rows[-_WINDOW:], name)
        learned_from = (len(rows) - 1) * episodes_per_rollout  # a row describes the policy before its update
        if learned_from >= 100 and min(recent) > entropy.high:
            text = f"The {head} head is still at full entropy after {learned_from} episodes: it has learned nothing."
            yield Finding(text, "ppo.lr and ppo.entropy_coef, or run esper.levers")
        early = _series(rows[: max(500 // episodes_per_rollout, 2)], name)
        if early and early[-1] < entropy.low and max(recent[-2:]) < entropy.low:
            yield Finding(f"The {head} head collapsed early, and no longer explores.", "ppo.entropy_coef and ppo.lr")
    if len(rows) >= 3 and min(_series(rows[-3:], "action/op_wait")) > 0.99:
        yield Finding("The policy only waits.", "reward.rent and env.param_budget")


def _critic(rows: Sequence[Row]) -> Iterator[Finding]:
    correlations = _series(rows, name := "value/v_return_correlation")
    if len(correlations) >= 2 * _WINDOW:
        means = [
            fmean(correlations[start : start + _WINDOW])
            for start in range(len(correlations) % _WINDOW, len(correlations), _WINDOW)
        ]
        if means[-1] < definition(name).low:
            yield Finding(f"The value-return correlation is low ({means[-1]:.2f}).", "ppo.value_coef")
        elif means[-1] < max(means) - 0.35:
            yield Finding(f"The value-return correlation fell from {max(means):.2f} to {means[-1]:.2f}.", "ppo.lr")
    errors = _series(rows[-4 * _WINDOW :], "value/bellman_error")
    if len(errors) >= _WINDOW and max(errors[1:]) > max(5 * median(errors), definition("value/bellman_error").high):
        text = f"The Bellman error spiked to {max(errors[1:]):.1f}, from about {median(errors):.1f}."
        yield Finding(text, "ppo.lr and reward.rollback_penalty")


def _observations(rows: Sequence[Row]) -> Iterator[Finding]:
    saturation = definition("saturation/any")
    for name in saturation.members(rows[-1]):
        if (share := fmean(_series(rows[-_WINDOW:], name))) > saturation.high:
            feature, _, bound = name.removeprefix("saturation/").rpartition("_")
            setting = (
                "task.optimizer.lr and env.batches_per_step" if feature.startswith("raw_") else "policy.ignore_features"
            )
            yield Finding(f"{feature} is at its {bound} bound in {share:.0%} of observations.", setting)
    if len(rows) > 1 and rows[-1]["normalizer/count"] <= rows[-2]["normalizer/count"]:
        yield Finding(
            "The observation normalizer has stopped updating.", "callbacks, for one that replaces or freezes it"
        )
