"""The DataModule whose one batch an epoch is a fresh rollout."""

import time
from collections.abc import Callable, Iterator

import lightning

from esper.env.episodes import Episodes
from esper.env.vector import GrowthEnv
from esper.training.module import TamiyoModule
from esper.training.rollout import Rollout, collect


class _OneRollout:
    """Sized, or Lightning would fetch ahead and so collect with the policy from before the update."""

    def __init__(self, make: Callable[[], Rollout]) -> None:
        self._make = make

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rollout]:
        yield self._make()


class RolloutDataModule(lightning.LightningDataModule):
    def __init__(self, env: GrowthEnv, module: TamiyoModule) -> None:
        super().__init__()
        self.env, self.module = env, module
        self.step_listeners: list[Callable[[Episodes], None]] = []

    def train_dataloader(self) -> _OneRollout:
        return _OneRollout(self._next_rollout)

    def _next_rollout(self) -> Rollout:
        if self.module.env_steps == 0:
            self.module.absorb(self._collect(0))  # warms the normalizers up
        start = time.perf_counter()
        rollout = self._collect(1 + self.module.current_epoch)
        steps = self.env.num_envs * self.env.config.env.episode_length
        self.module.metrics = {"perf/env_steps_per_s": steps / (time.perf_counter() - start)}
        return rollout

    def _collect(self, number: int) -> Rollout:
        """The instances follow from the rollout's number, however many ranks share them."""
        groups = self.env.num_envs // self.env.config.env.group_size
        share = groups // self.module.trainer.world_size
        first = number * groups + self.module.global_rank * share
        return collect(self.env, self.module.policy, self.env.instances("train", range(first, first + share)), self._notify)

    def _notify(self, episodes: Episodes) -> None:
        for listener in self.step_listeners:
            listener(episodes)
