"""The env, with Gymnasium's vector API."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from esper.config.schema import GrowthConfig
from esper.controllers.base import Controller
from esper.controllers.loading import controller_named, default_controller
from esper.env.episodes import Episodes
from esper.env.setup import Setup
from esper.growth.features import BASE_FEATURES, SITE_FEATURES, SLOT_FEATURES
from esper.growth.plan import Plan
from esper.lifecycle.actions import CHOICES, Op
from esper.tasks.base import Instance, Pool, Task, load_task

Arrays = dict[str, Any]


class GrowthEnv(VectorEnv[Arrays, Any, Any]):
    """`reset` and `step` speak NumPy, for outside agents. Esper's controllers use `start`, and tensors."""

    def __init__(self, config: GrowthConfig, task: Task | None = None) -> None:
        self.config = config
        self.setup = Setup(config, task or load_task(config))
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = config.env.num_envs
        slots, blueprints = len(self.setup.sites), len(self.setup.catalog.names)
        self.single_observation_space = spaces.Dict(
            features=spaces.Box(-np.inf, np.inf, (len(BASE_FEATURES) + slots * len(SLOT_FEATURES),)),
            sites=spaces.Box(-np.inf, np.inf, (slots, len(SITE_FEATURES))),
            blueprint=spaces.Box(-1, blueprints - 1, (slots,), np.int64),
        )
        self.single_action_space = spaces.MultiDiscrete([len(Op), slots, blueprints, *map(len, CHOICES.values())])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._seed, self._groups_drawn = config.seed, 0

    def instances(self, pool: Pool, indices: Sequence[int], seed: int | None = None) -> list[Instance]:
        return [self.setup.task.instance(self.config.seed if seed is None else seed, pool, i) for i in indices]

    def controller(self, name: str | Path | None) -> Controller:
        if name is None:
            name = default_controller(self.setup.catalog.fitting, self.config.env.freeze_host)
        return controller_named(name, self.config.policy.greedy)

    def start(self, instances: Sequence[Instance], plans: Sequence[Plan] | None = None) -> Episodes:
        """Begin one episode on each instance, in place of any that are under way."""
        self.episodes = Episodes(self.setup, instances, plans)
        return self.episodes

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, Arrays]:
        """`options={"plan": [PlannedSeed(...), ...]}` starts every env with those seeds as fossils."""
        super().reset(seed=seed)
        if seed is not None:
            self._seed, self._groups_drawn = seed, 0
        size = self.config.env.group_size
        indices = [self._groups_drawn + env // size for env in range(self.num_envs)]
        self._groups_drawn = indices[-1] + 1
        plans = [options["plan"]] * self.num_envs if options and "plan" in options else None
        self.start(self.instances("train", indices, self._seed), plans)
        return self._observe()

    def step(self, actions: Any) -> tuple[Arrays, Any, Any, Any, Arrays]:
        if np.shape(actions) != self.action_space.shape:
            raise ValueError(f"Actions must have shape {self.action_space.shape}, not {np.shape(actions)}.")
        if self.episodes.done:
            reward = np.zeros(self.num_envs)
            observation, info = self.reset()
        else:
            reward = self.episodes.step(torch.as_tensor(actions).long().cpu()).total.double().numpy()
            observation, info = self._observe()
        # The horizon is a true terminal, since progress is observed. Nothing is ever truncated.
        return (observation, reward, np.full(self.num_envs, self.episodes.done), np.zeros(self.num_envs, bool), info)

    def _observe(self) -> tuple[Arrays, Arrays]:
        seen = self.episodes.observe().features
        observation = {"features": seen.flat, "sites": seen.sites, "blueprint": seen.blueprint}
        values = {f"{head}_mask": mask for head, mask in vars(seen.masks).items()}
        values |= {"score": self.episodes.standing.score, "task": seen.task, "costs": seen.costs}
        info = {name: value.numpy().copy() for name, value in values.items()}
        info |= {f"_{name}": np.ones(self.num_envs, bool) for name in values}
        return {name: value.numpy().copy() for name, value in observation.items()}, info

    def close_extras(self, **kwargs: Any) -> None:
        self.setup.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
