"""Sending every metric to Weights & Biases, offline unless the user asks otherwise."""

import math
import os
from typing import Any

from lightning import Callback, Trainer

from esper.cli import Job
from esper.config import RunConfig


class WandbEmission(Callback):
    """It owns its run. Lightning's `WandbLogger` reuses a live one, which merges the jobs of a sweep."""

    def __init__(self) -> None:
        self._run: Any = None

    def open(self, config: RunConfig, job: Job) -> None:
        if config.logger.mode == "disabled":
            return
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # or even an offline run may call out
        import wandb

        self._run = wandb.init(
            mode=config.logger.mode,
            project=config.logger.project,
            entity=config.logger.entity,
            dir=job.folder,
            name=job.name,
            group=job.group,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=True, disable_git=True),
        )
        self._run.define_metric("*", step_metric="env_steps")

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self._run is not None:
            self._run.log({name: value for name, value in module.metrics.items() if not math.isnan(value)})

    def close(self, exit_code: int, summary: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.summary.update(summary)
            self._run.finish(exit_code)
            self._run = None
