"""Searching for good schedules or heuristic rules, on training instances and validation data.

Scores are noisy and the spaces are large. So a Bayesian linear model learns from every episode, and each env tries
the candidate that looks best under its own draw from that model (Thompson sampling). The favourites
then race on common instances, which settles whatever the model misses.

Every choice and score passes through a journal, so a resumed search takes the same path on any machine.
"""

import logging
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, compress, count, islice
from typing import Any

import torch
from torch import Tensor

from esper.analysis.journal import Journal
from esper.analysis.outcomes import run_episodes
from esper.common.randomness import derive_seed, generator
from esper.common.settings import read_conf
from esper.controllers.base import Controller
from esper.controllers.heuristic import Heuristics, Rules
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.vector import GrowthEnv
from esper.growth.sites import Role
from esper.lifecycle.actions import CHOICES
from esper.tasks.base import Instance

log = logging.getLogger(__name__)

Choices = dict[Hashable, Any]
Features = dict[Hashable, float]  # a candidate's properties, and the size in points that each effect may have
GROUP = 8  # candidates that share an instance while exploring
RACE = ((24, 1), (15, 1), (8, 1), (3, 2))  # how many are left, and their share of new instances
POPULATION, MUTANTS = 3000, 1500  # random candidates to begin with, and new ones in each round of a climb
_RACE_SHARE = 0.35
_NOISE = 3.5  # points, of an episode's score about its group's mean


@dataclass
class Space:
    options: dict[Hashable, Sequence[Any]]
    decode: Callable[[Choices], Any]
    controller: Callable[[list[Any]], Controller]  # one candidate for each env
    features: Callable[[Any], Features]
    identity: Callable[[Any], Hashable]  # candidates that share it count as one


def schedule_space(env: GrowthEnv, hosts: Sequence[Instance]) -> Space:
    """`hosts` are examples of those that it is for."""
    catalog, length = env.setup.catalog, env.config.env.episode_length
    fits = env.setup.architectures.fits_any(hosts)
    slots, options, optional = range(len(catalog.sites)), dict[Hashable, Sequence[Any]](), env.setup.task.hosts_differ
    for slot in slots:
        options[slot, "blueprint"] = [None, *compress(catalog.names, fits[slot])]
        options[slot, "step"] = sorted({round(share * length) for share in (0, 0.04, 0.12, 0.24, 0.44)})
        options |= {(slot, head): values for head, values in CHOICES.items()}

    def decode(choices: Choices) -> list[Planting]:
        planted = [slot for slot in slots if choices[slot, "blueprint"]]
        heads = ("blueprint", "step", *CHOICES)
        seeds = [Planting(slot=s, optional=optional, **{head: choices[s, head] for head in heads}) for s in planted]
        return sorted(seeds, key=lambda seed: seed.step)[:3]

    def features(seeds: list[Planting]) -> Features:
        found: Features = {("seeds", len(seeds)): 1}
        for seed in seeds:
            found |= {(seed.slot, seed.blueprint): 1.5, seed.blueprint: 2}
            found |= {(seed.slot, head, getattr(seed, head)): 0.4 for head in ("step", *CHOICES)}
            for head in ("blend", "seed_lr", "step"):
                found[seed.blueprint, head, getattr(seed, head)] = 0.6
                found[head, getattr(seed, head)] = 0.4
        for pair in combinations(seeds, 2):  # seeds may stand in for each other, or need each other
            found[frozenset((seed.slot, seed.blueprint) for seed in pair)] = 0.6
        return found

    def identity(seeds: list[Planting]) -> Hashable:
        return frozenset((seed.slot, seed.blueprint) for seed in seeds)

    return Space(options, decode, FixedSchedules, features, identity)


def heuristic_space(env: GrowthEnv, hosts: Sequence[Instance]) -> Space:
    fitting = list(compress(env.setup.catalog.names, env.setup.architectures.fits_any(hosts).any(0)))
    roles = sorted({site.role for site in env.setup.sites} - {Role.FEATURES})
    rules: dict[Any, Sequence[Any]] = {
        "start_step": (0, 1, 3, 5),
        "patience": (0, 1, 2, 3),
        "min_gain": (0.5, 2, 5),
        "max_live": (1, 2, 3),
        "hold": (0, 2, 6),
        "last_steps": (4, 8, 14),
        "first_slot": (0, 0.5, 1),
        "at_once": [each for size in range(len(roles) + 1) for each in combinations(roles, size)],
        "min_train_loss": (0, 0.05, 0.15, 0.3, 0.5),
        "max_gap": (None, 0.2, 0.1, 0.03),
        **CHOICES,
    }
    turns = range(3)

    def decode(choices: Choices) -> Rules:
        return Rules(blueprints=[choices[turn] for turn in turns], **{name: choices[name] for name in rules})

    def features(rule: Rules) -> Features:
        found: Features = {(name, str(getattr(rule, name))): 0.7 for name in rules}
        for turn, blueprint in enumerate(rule.blueprints):
            found |= {blueprint: 2, (turn, blueprint): 1.5, (turn, blueprint, rule.first_slot): 1}
            found[blueprint, rule.blend] = 0.6
        return found

    def identity(rule: Rules) -> Hashable:
        return (*rule.blueprints, rule.first_slot, rule.patience)

    return Space(rules | dict.fromkeys(turns, fitting), decode, Heuristics, features, identity)


def plateau_space(env: GrowthEnv, hosts: Sequence[Instance]) -> Space:
    """Only what counts as a plateau is tuned. The rest is what makes it the usual rule."""
    usual = {name: value for name, value in read_conf("controller/plateau").items() if name != "_target_"}

    def identity(rule: Rules) -> Hashable:
        return rule.min_gain, rule.patience

    return Space(
        {"min_gain": (0.1, 0.25, 0.5, 1, 2, 4, 8), "patience": (1, 2, 3)},
        lambda choices: Rules.model_validate(usual | choices),
        Heuristics,
        lambda rule: {("min_gain", rule.min_gain): 1.5, ("patience", rule.patience): 1, identity(rule): 0.5},
        identity,
    )


SPACES = {"fixed": schedule_space, "heuristic": heuristic_space, "plateau": plateau_space}


def training_instances(env: GrowthEnv) -> Iterator[Instance]:
    return (env.instances("train", [index])[0] for index in count())


class Search:
    def __init__(self, env: GrowthEnv, space: Space, fresh: Iterator[Instance], journal: Journal) -> None:
        self.env, self.space, self._fresh, self._journal = env, space, fresh, journal
        self.spent = 0
        self._reseed("population")
        self._population = [{k: self._random.choice(v) for k, v in space.options.items()} for _ in range(POPULATION)]
        sizes = {key: size for each in self._population for key, size in space.features(space.decode(each)).items()}
        self._column = {key: index for index, key in enumerate(sizes)}
        self._sizes = torch.tensor(list(sizes.values()), dtype=torch.float64)
        self._gram, self._moment = torch.zeros(len(sizes), len(sizes)).double(), torch.zeros(len(sizes)).double()

    def _reseed(self, purpose: str) -> None:
        """The streams depend on how far the search has come, and not on how much of that was recalled."""
        keys = self.env.config.seed, "search", purpose, self.spent
        self._random, self._generator = random.Random(derive_seed(*keys)), generator(*keys)

    def _chosen(self, purpose: str, choose: Callable[[], list[Choices]]) -> list[Choices]:
        self._reseed(purpose)
        options = self.space.options
        places = self._journal.recall(lambda: [[options[k].index(each[k]) for k in options] for each in choose()])
        return [{key: options[key][place] for key, place in zip(options, row, strict=True)} for row in places]

    def _encode(self, candidates: Sequence[Choices]) -> Tensor:
        table = torch.zeros(len(candidates), len(self._column), dtype=torch.float64)
        for row, choices in zip(table.numpy(), candidates, strict=True):
            row[
                [self._column[key] for key in self.space.features(self.space.decode(choices)) if key in self._column]
            ] = 1
        return table

    def _effects(self, draws: int, spread: float) -> Tensor:
        """`[draw, feature]` from the posterior, whose width is scaled by `spread`."""
        root = torch.linalg.cholesky(self._gram / _NOISE**2 + torch.eye(len(self._gram)))
        noise = spread * torch.randn(len(root), draws, dtype=torch.float64, generator=self._generator)
        mean = torch.cholesky_solve(self._moment[:, None] / _NOISE**2, root)
        effects: Tensor = (mean + torch.linalg.solve_triangular(root.T, noise, upper=True)).T * self._sizes
        return effects

    def _climb(self, effects: Tensor, rounds: int) -> list[Choices]:
        """The best candidate found for each row of effects, among the population and its mutants."""
        best = self._population
        for _ in range(rounds):
            mutants = []
            for parent in self._random.choices(best, k=MUTANTS):
                changed = self._random.sample(list(parent), min(self._random.choice((1, 2, 4)), len(parent)))
                mutants.append(parent | {name: self._random.choice(self.space.options[name]) for name in changed})
            self._pool = best + mutants
            best = [self._pool[index] for index in (self._encode(self._pool) @ effects.T).argmax(0)]
        return best

    def _promising(self, draws: int, rounds: int) -> list[Choices]:
        return self._climb(self._effects(draws, spread=1), rounds)

    def _scores(self, candidates: list[Any], instances: Sequence[Instance]) -> Tensor:
        self.spent += len(instances)
        return torch.tensor(self._journal.recall(partial(self._play, candidates, instances)), dtype=torch.float64)

    def _play(self, candidates: Sequence[Any], instances: Sequence[Instance]) -> list[float]:
        """A candidate that is drawn twice for one instance would play the same episode, so that is played once."""
        keys = [(repr(candidate), instance) for candidate, instance in zip(candidates, instances, strict=True)]
        distinct = dict(zip(keys, candidates, strict=True))
        controller = self.space.controller(list(distinct.values()))
        outcomes, _ = run_episodes(self.env, controller, [instance for _, instance in distinct], "validation")
        scores = dict(zip(distinct, outcomes.score.tolist(), strict=True))
        return [scores[key] for key in keys]

    def _race(self, runners: list[Any], instances: list[Instance]) -> list[float]:
        """Each runner's total. They play side by side, so that the engine can train once what they have in common."""
        self.spent += len(runners) * len(instances)
        totals = [sum(row) for row in self._journal.recall_lists(len(runners))]  # format 1 kept one for each runner
        left, size, scores = runners[len(totals) :], self.env.num_envs, []
        played = [(runner, instance) for instance in instances for runner in left]
        if 0 < len(left) < size:
            size -= size % len(left)  # no instance is split between two batches
        for start in range(0, len(played), size):
            scores += self._journal.recall(partial(self._heat, played[start : start + size]))["heat"]
        return totals + [sum(scores[number :: len(left)]) for number in range(len(left))]

    def _heat(self, played: list[tuple[Any, Instance]]) -> dict[str, list[float]]:
        return {"heat": self._play(*zip(*played, strict=True))}

    def _instances(self, number: int) -> list[Instance]:
        return list(islice(self._fresh, number))

    def _explore(self, episodes: float) -> None:
        size = min(GROUP, self.env.num_envs)
        while self.spent < episodes:
            instances = [instance for instance in self._instances(self.env.num_envs // size) for _ in range(size)]
            tried = self._chosen("explore", partial(self._promising, len(instances), rounds=2))
            self._population = tried + self._population[: 3 * len(tried)]
            scores = self._scores([self.space.decode(choices) for choices in tried], instances)

            rows = torch.column_stack([self._encode(tried) * self._sizes, scores]).unflatten(0, (-1, size))
            rows = (rows - rows.mean(1, keepdim=True)).flatten(0, 1)  # takes out the luck of each instance
            self._gram += rows[:, :-1].T @ rows[:, :-1]
            self._moment += rows[:, :-1].T @ rows[:, -1]
            if self._journal.has_caught_up:
                log.info("Explored for %d episodes.", self.spent)

    def _favourites(self) -> list[Choices]:
        self._population = self._promising(200, rounds=4)
        expected, pool = self._effects(1, spread=0), self._population
        pool = pool + self._climb(expected, rounds=12) + self._pool
        distinct: dict[Hashable, Choices] = {}
        for index in (self._encode(pool) @ expected[0]).argsort(descending=True, stable=True):
            distinct.setdefault(self.space.identity(self.space.decode(pool[index])), pool[index])
        return list(distinct.values())[: RACE[0][0]]

    def ranked(self, episodes: int) -> list[Any]:
        """Distinct candidates, best over all instances first, after at least `episodes` in all."""
        self._explore((1 - _RACE_SHARE) * episodes)
        candidates = [self.space.decode(choices) for choices in self._chosen("race", self._favourites)]

        per_share = -(-(episodes - self.spent) // sum(min(left, len(candidates)) * share for left, share in RACE))
        ranking, totals = list(range(len(candidates))), [0.0] * len(candidates)
        for left, share in RACE:
            instances = self._instances(share * max(per_share, 1))
            runners = ranking[:left]
            for runner, total in zip(runners, self._race([candidates[r] for r in runners], instances), strict=True):
                totals[runner] += total
            ranking[:left] = sorted(ranking[:left], key=lambda runner: -totals[runner])
            log.info("Raced %d candidates; %d episodes so far.", min(left, len(ranking)), self.spent)
        return [candidates[runner] for runner in ranking]
