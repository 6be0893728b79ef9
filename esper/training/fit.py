"""One run, from a validated config to its summary."""

import logging
import time
import warnings
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from rich.console import Console

from esper.analysis.summary import print_summary, summarize
from esper.callbacks.csv_emission import CsvEmission
from esper.callbacks.rollout_metrics import RolloutMetrics
from esper.callbacks.terminal import TerminalView
from esper.callbacks.wandb_emission import WandbEmission
from esper.cli import Job
from esper.config import RunConfig, build
from esper.controllers.base import Controller
from esper.controllers.tamiyo import PolicyController, PolicySpec
from esper.env.vector import GrowthEnv
from esper.errors import EsperError
from esper.files import write_json
from esper.training.checkpoints import AtomicCheckpointIO, SaveEveryRollout
from esper.training.datamodule import RolloutDataModule
from esper.training.module import TamiyoModule

CHECKPOINT = "checkpoints/last.ckpt"


def run(config: RunConfig, job: Job) -> float:
    """Returns the validation gain."""
    start = time.perf_counter()
    callbacks = [build(f"callbacks.{name}", target) for name, target in config.callbacks.items() if target]
    # Only a new Tamiyo has anything to learn; any other controller goes straight to the summary.
    controller: Controller | None = build("controller", config.controller) if config.controller else None
    dashboards = [callback for callback in callbacks if isinstance(callback, WandbEmission)]
    summary: dict[str, Any] = {}
    exit_code = 1
    try:
        for dashboard in dashboards:
            dashboard.open(config, job)
        with GrowthEnv(config) as env:
            controller = controller or _train(config, job, env, callbacks)
            summary = summarize(env, controller, config.summary_instances)
        summary["seconds"] = time.perf_counter() - start
        write_json(job.folder / "summary.json", summary)
        exit_code = 0
    finally:
        for dashboard in dashboards:
            dashboard.close(exit_code, summary)
    console = Console(markup=False, highlight=False)
    print_summary(summary, job.choices["controller"], console)
    console.print(f"Took {summary['seconds']:.0f} s. Files are in {job.folder}", soft_wrap=True)
    gain: float = summary["validation_gain"]
    return gain


def _train(config: RunConfig, job: Job, env: GrowthEnv, callbacks: list[Any]) -> Controller:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    module = TamiyoModule(config, PolicySpec.of(config.policy, env.setup.catalog.names))
    sinks = [CsvEmission(job.folder / "metrics.csv"), TerminalView(), SaveEveryRollout(job.folder / CHECKPOINT)]
    try:
        trainer = Trainer(
            **config.trainer.model_dump(),
            devices=1,
            default_root_dir=job.folder,
            callbacks=[RolloutMetrics(), *callbacks, *sinks],
            plugins=AtomicCheckpointIO(),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (MisconfigurationException, ValueError) as error:
        raise EsperError(f"Bad config under trainer: {error}") from None
    trainer.fit(module, datamodule=RolloutDataModule(env, module))
    return PolicyController(module.policy, greedy=config.policy.greedy)
