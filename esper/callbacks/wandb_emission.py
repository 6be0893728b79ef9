"""Sending every metric to Weights & Biases, offline unless the user asks otherwise."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from lightning import Callback, Trainer

from esper.callbacks.run_files import RunFiles
from esper.common.errors import EsperError
from esper.config.job import CHECKPOINT, Job
from esper.config.schema import RunConfig
from esper.reporting.wandb_account import require_key

log = logging.getLogger(__name__)


class WandbEmission(Callback):
    """It owns its run. Lightning's `WandbLogger` reuses a live one, which merges the jobs of a sweep."""

    def __init__(self) -> None:
        self._run: Any = None
        self._files: RunFiles | None = None
        self._warned = False
        self._redirected: list[str] = []

    def open(self, config: RunConfig, job: Job) -> None:
        if config.logger.mode == "disabled":
            return
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # or even an offline run may call out
        # W&B would keep its logs and its staged tables in the home folder.
        self._redirected = [name for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR") if name not in os.environ]
        os.environ.update(dict.fromkeys(self._redirected, str(job.folder / "wandb" / "data")))
        import wandb

        if config.logger.mode == "online":
            require_key()
        self._wandb, self._checkpoint = (wandb, job.folder / CHECKPOINT if config.logger.save_checkpoint else None)
        settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, disable_git=True, finish_timeout=60)
        try:
            # A resumed run gets a new id in the same group: offline, an old id would restart its step count.
            self._run = wandb.init(
                **config.logger.model_dump(include={"mode", "project", "entity"}),
                dir=job.folder,
                name=job.name,
                group=job.group,
                config=config.model_dump(mode="json"),
                settings=settings,
            )
        except wandb.errors.Error as error:
            raise EsperError(f"W&B could not start: {error} Use logger=offline to train without it.") from None
        self._run.define_metric("*", step_metric="env_steps")

    def reading(self, files: RunFiles) -> Self:
        self._files = files
        return self

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self._run is not None and self._files is not None:
            with self._forgiven():
                self._run.log(
                    {
                        **self._files.rows[-1],
                        "episode/return_histogram": self._wandb.Histogram(self._files.returns, num_bins=16),
                    }
                )

    def close(self, exit_code: int, summary: dict[str, Any]) -> None:
        if self._run is not None:
            self._finish(exit_code, summary)
        for name in self._redirected:
            del os.environ[name]

    def _finish(self, exit_code: int, summary: dict[str, Any]) -> None:
        with self._forgiven():
            self._run.summary.update(summary)
            if self._files is not None and (outcomes := self._files.outcomes):
                self._run.summary["findings"] = list(map(str, self._files.findings))
                for lever in dict.fromkeys(row["lever"] for row in outcomes):
                    rows = [list(row.values()) for row in outcomes if row["lever"] == lever]
                    self._run.summary[f"outcomes/{lever}"] = self._wandb.Table(list(outcomes[0]), rows)
            if self._checkpoint and self._checkpoint.exists():
                self._run.log_artifact(self._checkpoint, f"policy-{self._run.id}", type="model")
        with self._forgiven():
            self._run.finish(exit_code)
            self._wandb.teardown()  # its service process, which would carry this job's folders into the next
        self._run = None

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever goes wrong in W&B, the training and its own files go on
            if not self._warned:
                log.warning("W&B failed (%s). Training goes on, and metrics.csv has every value.", error)
            self._warned = True
