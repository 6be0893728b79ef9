"""Tuning the `fixed` and `heuristic` controls on training instances and validation data.

Scores are noisy and the spaces are large, so the search has two stages. Thompson sampling on an additive model
learns something about every setting from every episode. Then the candidates that it favours race on common
instances, which settles whatever an additive model misses.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from esper.analysis.outcomes import run_episodes
from esper.controllers.base import Controller
from esper.controllers.heuristic import Heuristics, Rules
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.vector import GrowthEnv
from esper.lifecycle.actions import CHOICES
from esper.randomness import derive_seed

log = logging.getLogger(__name__)

Choices = dict[Hashable, Any]
GROUP = 8  # candidates that share an instance while exploring
RACE = ((24, 1), (15, 1), (8, 1), (3, 2))  # how many are left, and their share of new instances
_RACE_SHARE = 0.35


@dataclass
class Space:
    options: dict[Hashable, Sequence[Any]]
    decode: Callable[[Choices], Any]
    controller: Callable[[list[Any]], Controller]  # one candidate for each env
    identity: Callable[[Any], Hashable]  # candidates that share it count as one


def schedule_space(env: GrowthEnv) -> Space:
    catalog, length = env.setup.catalog, env.config.env.episode_length
    slots, options = range(len(catalog.sites)), dict[Hashable, Sequence[Any]]()
    for slot in slots:
        options[slot, "blueprint"] = [
            None,
            *(n for n, fits in zip(catalog.names, catalog.fits[slot], strict=True) if fits),
        ]
        options[slot, "step"] = sorted({round(share * length) for share in (0, 0.04, 0.12, 0.24, 0.44)})
        options |= {(slot, head): values for head, values in CHOICES.items()}

    def decode(choices: Choices) -> list[Planting]:
        planted = [slot for slot in slots if choices[slot, "blueprint"]]
        seeds = [Planting(slot=s, **{h: choices[s, h] for h in ("blueprint", "step", *CHOICES)}) for s in planted]
        return sorted(seeds, key=lambda seed: seed.step)[:3]

    return Space(options, decode, FixedSchedules, lambda seeds: frozenset((s.slot, s.blueprint) for s in seeds))


def heuristic_space(env: GrowthEnv) -> Space:
    catalog = env.setup.catalog
    fitting = [name for name, fits in zip(catalog.names, catalog.fits.any(0), strict=True) if fits]
    rules: dict[Any, Sequence[Any]] = {
        "start_step": (0, 1, 3, 5),
        "patience": (0, 1, 2, 3),
        "min_gain": (0.5, 2, 5),
        "max_live": (1, 2, 3),
        "hold": (0, 2, 6),
        "last_steps": (4, 8, 14),
        "first_slot": (0, 0.5, 1),
        **CHOICES,
    }
    turns = range(3)

    def decode(choices: Choices) -> Rules:
        return Rules(blueprints=[choices[turn] for turn in turns], **{name: choices[name] for name in rules})

    return Space(
        rules | dict.fromkeys(turns, fitting),
        decode,
        Heuristics,
        lambda rule: (*rule.blueprints, rule.first_slot, rule.patience),
    )


class _AdditiveModel:
    """Bayesian linear regression of the score, relative to its group's mean, on one-hot choices."""

    def __init__(self, options: dict[Hashable, Sequence[Any]], draw: np.random.Generator) -> None:
        self.columns = [(name, value) for name, values in options.items() for value in values]
        self.draw = draw
        self.gram, self.moment = np.zeros((len(self.columns),) * 2), np.zeros(len(self.columns))
        self.squares, self.rows = 1.0, 1

    def encode(self, choices: Choices) -> np.ndarray:
        return np.array([choices[name] == value for name, value in self.columns], float)

    def add(self, group: list[Choices], scores: np.ndarray) -> None:
        x, y = np.stack([self.encode(choices) for choices in group]), scores - scores.mean()
        x -= x.mean(0)
        self.gram += x.T @ x
        self.moment += x.T @ y
        self.squares, self.rows = self.squares + y @ y, self.rows + len(y) - 1

    def weights(self, samples: int, spread: float) -> np.ndarray:
        covariance = np.linalg.inv(self.gram + 10 * np.eye(len(self.columns)))
        noise = spread**2 * self.squares / self.rows
        return self.draw.multivariate_normal(covariance @ self.moment, noise * covariance, samples)

    def propose(self, samples: int, spread: float) -> list[Choices]:
        # In a dict built in order of weight, each setting keeps its heaviest value.
        return [dict(self.columns[index] for index in row.argsort()) for row in self.weights(samples, spread)]


def search(env: GrowthEnv, space: Space, episodes: int) -> tuple[list[Any], int]:
    """Distinct candidates, best first, and the episodes spent, which are at least `episodes`."""
    model = _AdditiveModel(space.options, np.random.default_rng(derive_seed(env.config.seed, "search")))
    fresh, spent = count(), 0
    size = min(GROUP, env.num_envs)
    per_share = -(-int(_RACE_SHARE * episodes) // sum(left * share for left, share in RACE))

    def scores(candidates: list[Any], indices: Sequence[int]) -> np.ndarray:
        nonlocal spent
        spent += len(indices)
        outcomes, _ = run_episodes(env, space.controller(candidates), env.instances("train", indices), "validation")
        return outcomes.score.numpy()

    def explore() -> None:
        indices = [index for index in islice(fresh, env.num_envs // size) for _ in range(size)]
        proposals = model.propose(len(indices), spread=2)  # wide, since the model is only roughly right
        results = scores([space.decode(choices) for choices in proposals], indices)
        for start in range(0, len(indices), size):
            model.add(proposals[start : start + size], results[start : start + size])

    while spent < (1 - _RACE_SHARE) * episodes:
        explore()
        log.info("Explored %d of %d episodes.", spent, episodes)

    best_guess = model.weights(1, 0)[0]
    pool = [choices for spread in (0, 0.5, 1, 2, 4) for choices in model.propose(400, spread)]
    distinct: dict[Hashable, Any] = {}
    for choices in sorted(pool, key=lambda choices: -best_guess @ model.encode(choices)):
        distinct.setdefault(space.identity(candidate := space.decode(choices)), candidate)
    candidates = list(distinct.values())[: RACE[0][0]]

    ranking, totals = list(range(len(candidates))), np.zeros(len(candidates))
    stages = iter(RACE)
    while (stage := next(stages, None)) or spent < episodes:
        left, share = stage or RACE[-1]
        indices = list(islice(fresh, share * per_share))
        for runner in ranking[:left]:
            totals[runner] += scores([candidates[runner]], indices).sum()
        ranking[:left] = sorted(ranking[:left], key=lambda runner: -totals[runner])
        log.info("Raced %d candidates; %d episodes.", min(left, len(ranking)), spent)
    return [candidates[runner] for runner in ranking], spent
