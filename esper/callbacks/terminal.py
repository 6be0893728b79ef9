"""Progress in the terminal."""

from typing import Any

from lightning import Callback, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn


class TerminalView(Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._console = Console(quiet=not trainer.is_global_zero)
        self._progress = Progress(
            TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), console=self._console, transient=True
        )
        steps = (module.config.trainer.max_epochs + 1) * module.config.env.episode_length
        task = self._progress.add_task("warming up", total=steps)
        trainer.datamodule.step_listeners.append(lambda episodes: self._progress.advance(task))
        self._progress.start()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        row = module.metrics
        line = (
            f"rollout {row['rollout']}/{trainer.max_epochs}  score {row['episode/score']:.1f}  "
            f"gain {row['episode/gain']:+.1f}  {row['perf/env_steps_per_s']:.0f} steps/s"
        )
        self._progress.update(self._progress.task_ids[0], description=line)
        if not self._console.is_terminal:
            print(line, flush=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._progress.stop()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._progress.stop()
