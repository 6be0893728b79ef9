"""The two controls that need no settings."""

import torch
from torch import Tensor

from esper.controllers.sampling import Logits, decide, sampled
from esper.env.episodes import Episodes
from esper.lifecycle.actions import HEADS


class NoGrowth:
    def reset(self, episodes: Episodes) -> None:
        pass

    def act(self, episodes: Episodes) -> Tensor:
        return torch.zeros(episodes.count, len(HEADS), dtype=torch.long)


class Random:
    """Each head is uniform over its legal choices."""

    def reset(self, episodes: Episodes) -> None:
        self._noise = episodes.noise()

    def act(self, episodes: Episodes) -> Tensor:
        flat = Logits(**{head: torch.zeros(mask.shape) for head, mask in vars(episodes.masks).items()})
        return decide(flat, episodes.masks, sampled(self._noise[episodes.steps])).action
