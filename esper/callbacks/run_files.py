"""What a run writes after each rollout: its checkpoint, a row of `metrics.csv`, and `diagnostics.json`."""

import math
from typing import Any

import torch
from lightning import Callback

from esper.analysis.lives import Tally, add_counts, count_outcomes, outcome_table, timeline
from esper.common.errors import EsperError
from esper.common.files import write_atomically, write_json
from esper.config.job import CHECKPOINT, Job
from esper.env.rollout import Rollout, of_learners
from esper.reporting.findings import Finding, diagnose
from esper.reporting.metrics import Row
from esper.reporting.run_folder import FORMAT, format_rows, read_rows


class RunFiles(Callback):
    """The other views read `rows`, `findings`, `outcomes` and `returns` from here."""

    def __init__(self, job: Job) -> None:
        self.folder, self._csv = job.folder, job.folder / "metrics.csv"
        self.rows: list[Row] = []
        self.findings: list[Finding] = []
        self._columns: list[str] = []
        self._tally: Tally = {}
        self._timeline: dict[str, Any] = {}

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        return outcome_table(self._tally)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self.rows and trainer.is_global_zero:  # resumed: a kill may have come between the checkpoint and its row
            last, on_disk = self.rows[-1], read_rows(self._csv)
            if on_disk and on_disk[-1]["rollout"] > last["rollout"]:
                raise EsperError(
                    f"{self._csv} goes on past this checkpoint. Resume from {CHECKPOINT}, or to branch off, copy the "
                    "checkpoint out of the run's folder."
                )
            self.rows = [*(row for row in on_disk if row["rollout"] < last["rollout"]), last]
            self._rewrite_rows()
            self._write_diagnostics(module)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, rollout: Rollout, batch_idx: int) -> None:
        env, history, twin = trainer.datamodule.env, rollout.history.to("cpu"), rollout.twin.to("cpu")
        catalogs = of_learners(env, env.episodes.catalogs)
        tallies: list[Any] = [count_outcomes(history, catalogs)] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(tallies, tallies[0])
        add_counts(self._tally, [item for tally in tallies for item in tally.items()])
        typical = (history.standing.score - twin.standing.score)[:, -1].median(0).indices
        self._timeline = timeline(history[typical], twin[typical], catalogs[typical])
        self.returns = rollout.raw_reward.total.sum(1).tolist()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.rows.append({name: value for name, value in module.metrics.items() if not math.isnan(value)})
        # First, so that any row on disk can be resumed from. `ModelCheckpoint` would skip a rollout with no step.
        trainer.save_checkpoint(self.folder / CHECKPOINT, weights_only=False)
        if not trainer.is_global_zero:
            return
        if set(module.metrics) - set(self._columns):
            self._columns = list(dict.fromkeys([*self._columns, *module.metrics]))
            self._rewrite_rows()
        else:
            try:
                with self._csv.open("a") as file:
                    file.write(format_rows(self.rows[-1:], self._columns, header=False))
            except OSError as error:
                raise EsperError(f"Could not write {self._csv}: {error.strerror}. The checkpoint is whole.") from error
        self._write_diagnostics(module)

    def _rewrite_rows(self) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in self.rows for name in row)]))
        write_atomically(self._csv, format_rows(self.rows, self._columns, header=True).encode())

    def _write_diagnostics(self, module: Any) -> None:
        self.findings = diagnose(self.rows, module.config.env.num_envs)
        content = {"findings": list(map(str, self.findings)), "outcomes": self.outcomes, "timeline": self._timeline}
        write_json(self.folder / "diagnostics.json", {"format": FORMAT, **content})

    def state_dict(self) -> dict[str, Any]:
        return {"row": self.rows[-1], "columns": self._columns, "tally": self._tally, "timeline": self._timeline}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self._columns, self._tally, self._timeline = (
            [state["row"]],
            state["columns"],
            state["tally"],
            state["timeline"],
        )
