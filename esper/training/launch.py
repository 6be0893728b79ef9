"""Starting a run: taking up a checkpoint, claiming the folder, and spawning a process for each rank."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.elastic.utils.distributed import get_free_port
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from esper.common.errors import EsperError
from esper.common.imports import load
from esper.common.signals import Interrupted, stop_on_signals, stop_together
from esper.config.job import CHECKPOINT, Job
from esper.config.loading import load_config, validate
from esper.config.schema import RunConfig
from esper.config.stored import inherit
from esper.controllers.loading import policy_file
from esper.controllers.policy_files import read_checkpoint
from esper.engines.choice import usable_cores

# What may change when a run resumes: its length, and what affects learning by no more than rounding.
_FREE = (
    "trainer.max_epochs",
    "ppo.anneal_rollouts",
    "logger",
    "summary_instances",
    "env.workers",
    "env.engine",
    "env.device",
    "trainer.accelerator",
    "policy.greedy",
)


def run(config: RunConfig, job: Job) -> float:
    """Returns the validation gain."""
    if config.resume:
        config = _resumed(config, job)
    elif config.start_from:
        _check_start(config, config.start_from, job)
    under_torchrun = "LOCAL_RANK" in os.environ
    if config.trainer.num_nodes > 1 and not under_torchrun:
        raise EsperError("trainer.num_nodes above 1 needs a launcher on each machine: start them with torchrun.")
    ranks = config.trainer.ranks
    if under_torchrun and int(os.environ.get("WORLD_SIZE", ranks)) != ranks:
        raise EsperError(
            f"There are {os.environ['WORLD_SIZE']} ranks; set trainer.devices and trainer.num_nodes to match."
        )
    lock = job.folder / ".hydra" / f"rank-{os.environ.get('RANK', 0)}.lock"
    with job.resumable("run", job.folder / CHECKPOINT, lock):
        alone = under_torchrun or config.trainer.devices == 1
        return _run_rank(config, job) if alone else _spawn_ranks(config, job)


def _run_rank(config: RunConfig, job: Job) -> float:
    """Lightning takes seconds to import, which a process that only spawns the ranks is spared."""
    gain: float = load("esper.training.fit:run_rank")(config, job)
    return gain


def _check_start(config: RunConfig, source: Path, job: Job) -> None:
    if config.controller:
        raise EsperError("start_from trains a policy further, so it needs controller=tamiyo.")
    if ignored := [key for key in job.typed_keys if key.split(".")[0] == "policy" and key not in _FREE]:
        raise EsperError(f"The policy in start_from keeps its own size, heads and features. Leave out {ignored[0]}.")
    read_checkpoint(policy_file(source))


def _resumed(config: RunConfig, job: Job) -> RunConfig:
    assert config.resume is not None
    checkpoint = read_checkpoint(config.resume)
    if "optimizer_states" not in checkpoint:
        raise EsperError(f"{config.resume} holds only a policy. Resume from a run's {CHECKPOINT}.")
    present, defaults = (each.model_dump(mode="json") for each in (config, load_config()))
    merged, conflicts = inherit(
        checkpoint["esper"]["config"], present, defaults, job.typed_keys, keep=["resume", "start_from"]
    )
    if conflicts := [key for key in conflicts if not key.startswith(_FREE)]:
        raise EsperError(
            f"These settings differ from the checkpoint's: {', '.join(conflicts)}. Leave them out to resume."
        )
    return validate(RunConfig, merged)


def _spawn_ranks(config: RunConfig, job: Job) -> float:
    """Lightning's own launcher would replay the command line, and so start a sweep again in every rank."""
    ranks = config.trainer.devices
    arguments = (config, job, get_free_port(), max(usable_cores() // ranks, 1))
    context = start_processes(_rank, arguments, nprocs=ranks, join=False)
    try:
        while not context.join():
            pass
    except (ProcessExitedException, ProcessRaisedException) as error:
        raise EsperError(f"A rank failed, so the run has stopped: {str(error).strip()}") from None
    finally:
        stop_together(context.processes)
    gain: float = json.loads((job.folder / "summary.json").read_text())["validation_gain"]
    return gain


def _rank(rank: int, config: RunConfig, job: Job, port: int, cores: int) -> None:
    place = {"LOCAL_RANK": rank, "RANK": rank, "WORLD_SIZE": config.trainer.devices, "OMP_NUM_THREADS": cores}
    os.environ.update(
        {name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.set_num_threads(cores)
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.ERROR if rank else logging.INFO)
    stop_on_signals()
    try:
        _run_rank(config, job)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except EsperError as error:
        sys.exit(str(error))
    finally:
        # The rank is leaving already. If another has failed too, the signal that follows would cut its error short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
