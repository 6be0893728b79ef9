"""Scaling rewards, so that the critic's targets have about unit size on any task."""

from collections import defaultdict
from typing import Any

import torch
from lightning import Callback
from torch import Tensor

from esper.controllers.normalizer import RunningMoments
from esper.env.rollout import Rollout, of_learners

# Of the deviation over all data sets. Below it, a set on which nothing matters would have its noise blown up.
_LEAST_SHARE = 0.25


class RewardNormalization(Callback):
    """Divides by the running standard deviation, which is each data set's own in a task that has several.

    It never shifts or clips: either would change the optimum.
    """

    def __init__(self) -> None:
        self.moments = RunningMoments(1)
        self._of_data_sets: dict[str, RunningMoments] = defaultdict(lambda: RunningMoments(1))

    def on_train_batch_start(self, trainer: Any, module: Any, rollout: Rollout, batch_idx: int) -> None:
        def deviation(moments: RunningMoments, rewards: Tensor) -> float:
            moments.to(rewards.device).update(rewards.reshape(-1, 1), module.total)
            return (moments.variance + 1e-8).sqrt().item()

        env, reward = trainer.datamodule.env, rollout.reward
        overall = module.metrics["reward/scale"] = deviation(self.moments, reward)
        names = [env.setup.task.data_set_of(instance) for instance in of_learners(env, env.episodes.instances)]
        scales = reward.new_full((len(reward), 1), overall)
        by_loss = " by loss" * (env.config.task.judged_by == "loss")  # whose points are of another size
        for data_set in env.setup.task.data_sets:  # all of them, as every rank must take part in each sum
            own = torch.tensor([name == data_set for name in names])
            scales[own] = max(deviation(self._of_data_sets[data_set + by_loss], reward[own]), _LEAST_SHARE * overall)
        reward.div_(scales)

    def state_dict(self) -> dict[str, Any]:
        own = {name: dict(moments.state_dict()) for name, moments in self._of_data_sets.items()}
        return dict(self.moments.state_dict()) | ({"data_sets": own} if own else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.moments.load_state_dict({key: value for key, value in state_dict.items() if key != "data_sets"})
        for name, state in state_dict.get("data_sets", {}).items():
            self._of_data_sets[name].load_state_dict(state)
