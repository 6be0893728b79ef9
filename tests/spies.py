"""Callbacks that the tests add to runs in other processes."""

from pathlib import Path

import torch
from lightning import Callback


class RankSpy(Callback):
    """Saves each rank's weights and every features that it absorbed. Rank 1 always wants a KL stop at rollout 2."""

    def __init__(self, folder):
        self.folder, self.seen = Path(folder), []

    def on_fit_start(self, trainer, module):
        learn = module.policy.learn_scales
        module.policy.learn_scales = lambda features, total: self.seen.append(features.base) or learn(features, total)

    def on_train_batch_start(self, trainer, module, rollout, batch_idx):
        if trainer.global_rank == 1 and trainer.current_epoch == 1:
            rollout.decision.log_prob -= rollout.decision.free * 1.0

    def on_train_end(self, trainer, module):
        torch.save((module.state_dict(), torch.cat(self.seen)), self.folder / f"rank{trainer.global_rank}.pt")
