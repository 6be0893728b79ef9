"""The policies and the controls, each run on the same instances."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from esper.analysis.controls import Tuned, find_tuned
from esper.analysis.journal import Journal
from esper.analysis.outcomes import ControllerFor, Outcomes, run_episodes
from esper.config.schema import ControlName, EvaluateConfig
from esper.controllers.base import Controller
from esper.controllers.simple import NoGrowth
from esper.engines.architectures import Architecture
from esper.env.vector import GrowthEnv
from esper.growth.plan import Plan, PlannedSeed
from esper.growth.sites import Role
from esper.tasks.base import Instance, Split

log = logging.getLogger(__name__)

_BUILT_WIDER = ("wider", "matched", "width_sweep")


@dataclass
class Played(Outcomes):
    seconds: Tensor  # [instance]: an equal share of the wall time
    host_params: Tensor  # [instance]

    @property
    def relative_size(self) -> Tensor:
        return 1 + self.added_params / self.host_params


class Arena:
    def __init__(
        self, config: EvaluateConfig, env: GrowthEnv, instances: Sequence[Instance], split: Split, journal: Journal
    ) -> None:
        self.config, self.env, self.instances, self.split = config, env, instances, split
        self._task, self._journal = env.setup.task, journal
        self._kept = {entry["name"]: entry for entry in journal.earlier}
        self.plans: list[list[Plan]] = []  # what each policy grew on each instance

    def compare(self, checkpoints: Sequence[Path], folds: Sequence[int | None]) -> dict[str, Played]:
        """Each result is `[policy, instance]`, or has one row if no policy makes a difference to it.

        A policy meets the controls that were tuned without the same fold as it.
        """
        config, policies = self.config, [self.env.controller(path) for path in checkpoints]
        tuned = {
            name: {fold: find_tuned(config.without_fold(fold), name, config.tuned_dir) for fold in folds}
            for name in ("fixed", "heuristic", "plateau")
        }
        grown = [self._play(f"policy {index}", policy) for index, policy in enumerate(policies)]
        self.plans = [self._plans_of(f"policy {index}") for index in range(len(policies))]

        def for_each_fold(name: str, play: Callable[[Tuned], Played]) -> list[Played]:
            played = {fold: play(found) for fold, found in tuned[name].items() if found}
            return [played[fold] for fold in folds[: len(folds) if len(played) > 1 else 1]]

        def rules(name: str) -> list[Played]:
            if all(tuned[name].values()):
                return for_each_fold(name, self._tuned)
            log.warning(
                "%s is untuned for this setting. Run esper.tune control=%s, and pass tuned_dir=DIR.", name, name
            )
            return [self._play(name, self.env.controller(name))]

        controls: dict[str, Callable[[], list[Played]]] = {
            "none": lambda: [self._ungrown],
            "random": lambda: [self._play("random", self.env.controller("random"))],
            "plateau": partial(rules, "plateau"),
            "heuristic": partial(rules, "heuristic"),
            "fixed": partial(for_each_fold, "fixed", self._tuned),
            "largest": lambda: [self._play("largest", NoGrowth(), [largest_plan(host) for host in self._hosts])],
            "static": lambda: [self._play(f"static {i}", NoGrowth(), plans) for i, plans in enumerate(self.plans)],
            "search": partial(for_each_fold, "fixed", self._search),
            "wider": lambda: [self._doubled],
            "matched": lambda: [
                self._built_with(f"matched {i}", self._sizes + each.added_params) for i, each in enumerate(grown)
            ],
            "width_sweep": lambda: [best_of(self.widths)],
        }
        has_widths = self._task.resized(self.instances[0], 1) is not None
        usual = [key for key in get_args(ControlName) if has_widths or key not in _BUILT_WIDER]
        results = {"policy": Played.stack(grown, 0)}
        for key in usual if config.controls is None else config.controls:
            if key not in usual:
                log.warning("Leaving out %s: this task's host comes in one width.", key)
            elif key in ("fixed", "search") and not all(tuned["fixed"].values()):
                log.warning(
                    "Leaving out %s: nothing is tuned for this setting. Run esper.tune, and pass tuned_dir=DIR.", key
                )
            else:
                log.info("Running %s.", key)
                results[key] = Played.stack(controls[key](), 0)
        return results

    def _play(
        self,
        name: str,
        controller: Controller | ControllerFor,
        plans: Sequence[Plan] | None = None,
        instances: Sequence[Instance] | None = None,
    ) -> Played:
        """Each name is played once, in this run or in one that it resumes."""
        if name not in self._kept:
            start = time.perf_counter()
            outcomes, grown = run_episodes(self.env, controller, instances or self.instances, self.split, plans)
            numbers = {field: tensor.tolist() for field, tensor in vars(outcomes).items()}
            numbers["seconds"] = [(time.perf_counter() - start) / len(grown)] * len(grown)
            seeds = [[seed.model_dump(exclude_defaults=True) for seed in plan] for plan in grown]
            self._kept[name] = self._journal.add({"name": name, "outcomes": numbers, "plans": seeds})
        kept = {field: torch.tensor(each, dtype=torch.float64) for field, each in self._kept[name]["outcomes"].items()}
        return Played(**kept, host_params=self._sizes)

    def _plans_of(self, name: str) -> list[Plan]:
        return [[PlannedSeed(**seed) for seed in plan] for plan in self._kept[name]["plans"]]

    @cached_property
    def _hosts(self) -> list[Architecture]:
        return [self.env.setup.architectures.of(instance) for instance in self.instances]

    @cached_property
    def _sizes(self) -> Tensor:
        return torch.tensor([host.parameters for host in self._hosts])

    @cached_property
    def _ungrown(self) -> Played:
        return self._play("none", NoGrowth())

    @cached_property
    def _doubled(self) -> Played:
        return self._built_with("2 x", 2 * self._sizes)

    @cached_property
    def widths(self) -> list[Played]:
        """The hosts built with 1, 2 and 4 × their parameters."""
        return [self._ungrown, self._doubled, self._built_with("4 x", 4 * self._sizes)]

    def _built_with(self, name: str, parameters: Tensor) -> Played:
        """Each host built wider from the start. It pays the rent that seeds of its extra size and cost would."""
        pairs = zip(self.instances, parameters.tolist(), strict=True)
        wider = [self._task.resized(instance, size) or instance for instance, size in pairs]
        played = self._play(name, NoGrowth(), instances=wider)
        sizes = torch.tensor([self.env.setup.architectures.of(each).parameters for each in wider])
        played.added_params = sizes - self._sizes
        rent = self.config.reward.rent_for(played.relative_size - 1, played.flops / self._ungrown.flops - 1)
        played.score, played.validation_score = played.score - rent, played.validation_score - rent
        return played

    def _tuned(self, tuned: Tuned, rank: int = 0) -> Played:
        return self._play(f"tuned {tuned.digest}, rank {rank}", tuned.controller(self._task, rank))

    def _search(self, tuned: Tuned) -> Played:
        return best_of([self._tuned(tuned, rank) for rank in range(len(tuned.schedules or ()))])


def best_of(tries: Sequence[Played]) -> Played:
    """For each instance the one that does best on validation data, at the cost of them all."""
    every = Played.stack(tries, 1)
    best = every[torch.arange(len(every.score)), every.validation_score.argmax(1)]
    best.flops, best.seconds = every.flops.sum(1), every.seconds.sum(1)
    return best


def largest_plan(host: Architecture) -> Plan:
    """The heaviest seed that fits each slot and what is left of the budget, which goes to the width first."""
    catalog, budget, plan = host.catalog, host.budget, []
    for slot, site in sorted(enumerate(catalog.sites), key=lambda pair: pair[1].role is not Role.WIDTH):
        offers = zip(catalog.names, catalog.fits[slot], catalog.parameters[slot].tolist(), strict=True)
        if options := [(size, name) for name, fits, size in offers if fits and size <= budget]:
            size, name = max(options)
            plan.append(PlannedSeed(site=site.name, blueprint=name))
            budget -= size
    return plan
