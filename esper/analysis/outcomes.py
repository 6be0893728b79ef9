"""Running a controller over instances, and what comes of each episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from esper.common.records import Record
from esper.controllers.base import Controller
from esper.env.episodes import play
from esper.env.vector import GrowthEnv
from esper.growth.plan import Plan
from esper.tasks.base import Instance, Split

ControllerFor = Callable[[Sequence[Instance]], Controller]  # one with settings for each of these instances


@dataclass
class Outcomes(Record):
    """Every field is `[instance]`. Quality and score are on the split that was asked for."""

    quality: Tensor
    score: Tensor
    validation_score: Tensor
    added_params: Tensor
    flops: Tensor


def run_episodes(
    env: GrowthEnv,
    controller: Controller | ControllerFor,
    instances: Sequence[Instance],
    split: Split,
    plans: Sequence[Plan] | None = None,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[Outcomes, list[Plan]]:
    """The outcomes and the final architectures. Runs `env.num_envs` episodes at a time."""
    outcomes, grown = [], []
    for start in range(0, len(instances), env.num_envs):
        batch = slice(start, start + env.num_envs)
        acting = controller if isinstance(controller, Controller) else controller(instances[batch])
        episodes = play(env.start(instances[batch], plans and plans[batch]), acting, on_step)
        end = episodes.standing
        quality = end.quality if split == "validation" else episodes.measure_whole(split)[1][:, 0]
        flops = episodes.host_flops + episodes.seed_flops
        outcomes.append(Outcomes(quality, quality - end.rent, end.score, episodes.added_parameters, flops))
        grown += [episodes.plan(index) for index in range(episodes.count)]
    return Outcomes.cat(outcomes), grown
