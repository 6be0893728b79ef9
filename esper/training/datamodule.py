"""The DataModule whose one batch an epoch is a fresh rollout."""

import time
from collections.abc import Callable, Iterator, Sequence

import lightning

from esper.env.episodes import Episodes
from esper.env.rollout import Rollout, collect
from esper.env.vector import GrowthEnv
from esper.training.module import TamiyoModule


class _OneRollout:
    """Sized, or Lightning would fetch ahead and so collect with the policy from before the update."""

    def __init__(self, make: Callable[[], Rollout]) -> None:
        self._make = make

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Rollout]:
        yield self._make()


class RolloutDataModule(lightning.LightningDataModule):
    """Several envs take turns, a rollout each."""

    def __init__(self, envs: Sequence[GrowthEnv], module: TamiyoModule) -> None:
        super().__init__()
        self.envs, self.module = envs, module
        self.env = envs[0]  # that of the latest rollout
        self.step_listeners: list[Callable[[Episodes], None]] = []

    def train_dataloader(self) -> _OneRollout:
        return _OneRollout(self._next_rollout)

    def _next_rollout(self) -> Rollout:
        if self.module.env_steps == 0 and not self.module.config.start_from:
            for number in range(len(self.envs)):  # warms a new policy's normalizers up
                self.module.absorb(self._collect(number))
        start = time.perf_counter()
        rollout = self._collect(len(self.envs) + self.module.current_epoch)
        steps = self.env.num_envs * self.env.config.env.episode_length
        self.module.metrics = {"perf/env_steps_per_s": steps / (time.perf_counter() - start)}
        return rollout

    def _collect(self, number: int) -> Rollout:
        """The instances follow from the rollout's number, however many ranks share them."""
        env = self.env = self.envs[number % len(self.envs)]
        groups = env.num_envs // env.config.env.group_size
        share = groups // self.module.trainer.world_size
        first = number * groups + self.module.global_rank * share
        return collect(env, self.module.policy, env.instances("train", range(first, first + share)), self._notify)

    def _notify(self, episodes: Episodes) -> None:
        for listener in self.step_listeners:
            listener(episodes)
