"""One rank's part in a run, from a validated config to the summary."""

import logging
import signal
import time
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from rich.console import Console

from esper.analysis.summary import print_summary, summarize
from esper.callbacks.rollout_metrics import RolloutMetrics
from esper.callbacks.run_files import RunFiles
from esper.callbacks.terminal import TerminalView
from esper.callbacks.wandb_emission import WandbEmission
from esper.common.errors import EsperError
from esper.common.files import write_json
from esper.common.signals import Interrupted
from esper.config.job import CHECKPOINT, Job, is_first_rank
from esper.config.loading import build, load_config
from esper.config.schema import RunConfig
from esper.controllers.base import Controller
from esper.controllers.loading import policy_file
from esper.controllers.policy_files import extract_policy, load_policy
from esper.controllers.tamiyo import PolicyController, PolicySpec
from esper.env.vector import GrowthEnv
from esper.reporting.page import write_report
from esper.training.checkpoints import AtomicCheckpointIO
from esper.training.datamodule import RolloutDataModule
from esper.training.module import TamiyoModule


def run_rank(config: RunConfig, job: Job) -> float:
    """Returns the validation gain, which only rank 0 measures."""
    start, leads = time.perf_counter(), is_first_rank()
    callbacks = [build(f"callbacks.{name}", target) for name, target in config.callbacks.items() if target]
    # Only a new Tamiyo has anything to learn; any other controller goes straight to the summary.
    controller: Controller | None = build("controller", config.controller) if config.controller else None
    name = "controller" if controller else "Tamiyo"
    dashboards = [callback for callback in callbacks if isinstance(callback, WandbEmission) and leads]
    summary: dict[str, Any] = {}
    exit_code = 1
    try:
        for dashboard in dashboards:
            dashboard.open(config, job)
        with ExitStack() as stack:
            envs = [stack.enter_context(GrowthEnv(each)) for each in _mixture(config)]
            controller = controller or _train(config, job, envs, callbacks)
            if not leads:
                return 0.0
            summary = summarize(envs[0], controller, config.summary_instances)
        summary |= {"name": job.name, "seconds": time.perf_counter() - start}
        write_json(job.folder / "summary.json", summary)
        write_report([job.folder], job.folder / "report.html")
        exit_code = 0
    except Interrupted as interruption:
        exit_code = interruption.exit_code
        raise
    finally:
        for dashboard in dashboards:
            dashboard.close(exit_code, summary)
    console = Console(markup=False, highlight=False, emoji=False)
    print_summary(summary, name, console)
    console.print(f"Took {summary['seconds']:.0f} s. Files are in {job.folder}", soft_wrap=True)
    gain: float = summary["validation_gain"]
    return gain


def _mixture(config: RunConfig) -> list[RunConfig]:
    """An entry of `mix` sets the task, the slots and the env. All else is the run's."""
    inherited = [f"env.{key}={getattr(config.env, key)}" for key in ("workers", "device", "group_size")]
    inherited += [f"trainer.{key}={getattr(config.trainer, key)}" for key in ("devices", "num_nodes")]
    entries = [load_config(*inherited, *entry.split()) for entry in config.mix]
    return [config, *(config.model_copy(update={k: getattr(e, k) for k in ("task", "slots", "env")}) for e in entries)]


class _OwnSigterm(Callback):
    """Takes SIGTERM back from Lightning, which would finish the rollout and exit with status 0."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if signal.getsignal(signal.SIGTERM) != self._handler:  # only ever on the main thread
            signal.signal(signal.SIGTERM, self._handler)


def _first_module(config: RunConfig, envs: list[GrowthEnv]) -> TamiyoModule:
    fresh = PolicySpec.of(config.policy, [env.setup.catalog for env in envs])
    if not (source := config.resume or config.start_from):
        return TamiyoModule(config, fresh)
    # It keeps its own spec, as blueprints or features that have been added since would change its size.
    trained = load_policy(policy_file(source))
    module = TamiyoModule(
        config, trained.spec.model_copy(update={"roles": sorted({*trained.spec.roles, *fresh.roles})})
    )
    module.policy.load_state_dict(trained.state_dict())
    return module


def _train(config: RunConfig, job: Job, envs: list[GrowthEnv], callbacks: list[Any]) -> Controller:
    for library in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    module = _first_module(config, envs)
    files, ranks = RunFiles(job), config.trainer.ranks
    under_torchrun = TorchElasticEnvironment.detect()
    # Each callback reads what those before it have added to the row of metrics.
    dashboards = [callback.reading(files) for callback in callbacks if isinstance(callback, WandbEmission)]
    measuring = [callback for callback in callbacks if callback not in dashboards]
    try:
        trainer = Trainer(
            **config.trainer.model_dump(),
            strategy="ddp" if ranks > 1 else "auto",
            default_root_dir=job.folder,
            callbacks=[_OwnSigterm(), RolloutMetrics(), *measuring, files, TerminalView(files), *dashboards],
            # Named, or inside a Slurm job Lightning would take its ranks from there.
            plugins=[AtomicCheckpointIO(), TorchElasticEnvironment() if under_torchrun else LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (MisconfigurationException, ValueError) as error:
        raise EsperError(f"Bad config under trainer: {error}") from None
    trainer.fit(module, datamodule=RolloutDataModule(envs, module), ckpt_path=config.resume, weights_only=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()
    if is_first_rank() and (job.folder / CHECKPOINT).exists():
        extract_policy(job.folder / CHECKPOINT, job.folder / "policy.safetensors")
    return PolicyController(module.policy, greedy=config.policy.greedy)
