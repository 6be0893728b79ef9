"""The two controls that need no settings."""

import torch
from torch import Tensor

from esper.controllers.sampling import Logits, decide, sampled
from esper.growth.observation import Observation
from esper.lifecycle.actions import HEADS


class NoGrowth:
    def reset(self, observation: Observation) -> None:
        pass

    def act(self, observation: Observation) -> Tensor:
        return torch.zeros(observation.envs, len(HEADS), dtype=torch.long)


class Random:
    """Each head is uniform over its legal choices."""

    def reset(self, observation: Observation) -> None:
        pass

    def act(self, observation: Observation) -> Tensor:
        flat = Logits(**{head: torch.zeros(mask.shape) for head, mask in vars(observation.masks).items()})
        return decide(flat, observation.masks, sampled(observation.noise)).action
