"""The live view in the terminal, within 80 × 24; plain lines when the output is piped."""

import time
from typing import Any

from lightning import Callback, Trainer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from esper.callbacks.run_files import RunFiles
from esper.env.episodes import Episodes
from esper.lifecycle.actions import HEADS
from esper.lifecycle.state import Stage
from esper.reporting.metrics import METRICS, Row

_STYLES = {
    Stage.GERMINATED: "yellow",
    Stage.TRAINING: "yellow",
    Stage.BLENDING: "cyan",
    Stage.HOLDING: "magenta",
    Stage.FOSSILIZED: "green",
}
_SHOWN_ENVS = 4


class TerminalView(Callback):
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._live: Live | None = None
        self._drawn = 0.0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        console = Console()
        if trainer.is_global_zero and console.is_terminal:
            columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left"))
            self._bar = Progress(*columns, speed_estimate_period=120)
            rollouts = (
                trainer.max_epochs - trainer.current_epoch + len(trainer.datamodule.envs) * (not self._files.rows)
            )
            self._task = self._bar.add_task("warming up", total=rollouts)
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._live.start()
            trainer.datamodule.step_listeners.append(self._on_step)

    def _on_step(self, episodes: Episodes) -> None:
        self._bar.advance(self._task, 1 / episodes.length)
        if self._live and time.monotonic() - self._drawn > 0.5:  # drawing takes time from the training
            self._drawn = time.monotonic()
            row = self._files.rows[-1] if self._files.rows else None
            parts: list[RenderableType] = [self._bar]
            if row:
                parts += [_headline(row), "", _diagnostics(row), ""]
            warnings = [
                Text(str(finding), "yellow", no_wrap=True, overflow="ellipsis") for finding in self._files.findings[:3]
            ]
            self._live.update(Group(*parts, _slots(episodes), *warnings), refresh=True)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        progress = f"rollout {trainer.current_epoch + 1}/{trainer.max_epochs}"
        if self._live:
            self._bar.update(self._task, description=progress)
        elif trainer.is_global_zero:
            print(f"{progress}  {_headline(self._files.rows[-1])}", flush=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._stop()
        for finding in self._files.findings:
            print(f"Finding: {finding}")

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()


def _headline(row: Row) -> str:
    score = f"score {row['episode/score']:.1f}, no growth {row['episode/ungrown_score']:.1f}"
    return f"{score}, gain {row['episode/gain']:+.1f}; {row['perf/env_steps_per_s']:.0f} steps/s"


def _diagnostics(row: Row) -> Table:
    table = Table("critic", "", "", "entropy", "", "", box=None)
    critic = [metric for metric in METRICS if metric.name.startswith("value/")]
    for metric, head in zip(critic, (*HEADS, ""), strict=True):
        value, entropy = row.get(metric.name), row.get(f"entropy/{head}")
        health = "" if value is None else Text("ok", "green") if metric.is_healthy(value) else Text("check", "red")
        left = (metric.name.removeprefix("value/"), "off" if value is None else f"{value:+.3f}", health)
        table.add_row(*left, head, *(("", "") if entropy is None else (f"{entropy:.2f}", "━" * round(12 * entropy))))
    return table


def _slots(episodes: Episodes) -> Table:
    by_slot = zip(*(catalog.sites for catalog in episodes.catalogs), strict=True)
    table = Table(
        f"step {episodes.steps}",
        *(escape(" or ".join(sorted({site.name for site in sites}))) for sites in by_slot),
        box=None,
        expand=True,
        padding=(0, 1, 0, 0),
    )
    for column in table.columns[1:]:
        column.no_wrap, column.ratio = True, 1
    state, stride = episodes.state, episodes.setup.config.env.group_size + 1  # one env from each group
    for env in range(0, episodes.count, stride)[:_SHOWN_ENVS]:
        cells = []
        for stage, blueprint, alpha in zip(
            *(t[env].tolist() for t in (state.stage, state.blueprint, state.alpha)), strict=True
        ):
            text = (
                f"{Stage(stage).name.lower()} {alpha:.1f} {episodes.catalog.names[blueprint]}"
                if blueprint >= 0
                else Stage(stage).name.lower()
            )
            cells.append(Text(text, _STYLES.get(stage, "dim")))
        table.add_row(f"{episodes.now.quality[env]:5.1f} %", *cells)
    return table
