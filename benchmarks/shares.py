"""Where the time of one whole run goes."""

import io
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning import Trainer

from esper.callbacks.rollout_metrics import RolloutMetrics
from esper.callbacks.run_files import RunFiles
from esper.callbacks.saturation import ClampingSaturation
from esper.callbacks.terminal import TerminalView
from esper.callbacks.value_metrics import ValueMetrics
from esper.callbacks.wandb_emission import WandbEmission
from esper.config.job import Job
from esper.config.loading import load_config
from esper.engines.base import LocalEngine
from esper.engines.workers import WorkerPool
from esper.training import fit
from esper.training.launch import run


def shares_of_a_run(folder: Path, overrides: tuple[str, ...]) -> dict[str, float]:

    seconds: Counter[str] = Counter()
    running: list[str] = []

    def timed(owner: Any, method: str, key: str, anywhere: bool = False) -> Any:
        original = getattr(owner, method)

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            counts = key not in running and (anywhere or key == "fit" or "fit" in running)
            running.append(key)
            start = time.perf_counter()
            result = original(*arguments, **keywords)
            seconds[key] += counts * (time.perf_counter() - start)  # type: ignore[assignment]
            running.pop()
            return result

        return patch.object(owner, method, wrapper)

    patches = [
        timed(owner, method, "engine")
        for owner in (WorkerPool, LocalEngine)
        for method in ("reset", "step", "roll_back")
    ]
    patches += [timed(Trainer, "fit", "fit")]
    views = [
        (RolloutMetrics, "on_train_batch_end"),
        (ClampingSaturation, "on_train_batch_end"),
        (ValueMetrics, "on_train_batch_end"),
    ]
    views += [
        (RunFiles, "on_train_batch_end"),
        (RunFiles, "_write_diagnostics"),
        (TerminalView, "_on_step"),
        (fit, "write_report"),
    ]
    views += [(WandbEmission, method) for method in ("open", "on_train_epoch_end", "close")]
    patches += [timed(owner, method, "diagnostics", anywhere=True) for owner, method in views]
    for each in patches:
        each.start()
    start = time.perf_counter()
    with patch("sys.stdout", io.StringIO()), patch.dict(os.environ, FORCE_COLOR="1"):  # with the live view drawn
        run(load_config(*overrides), Job(folder))
    return {**seconds, "whole": time.perf_counter() - start}
