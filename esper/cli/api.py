"""`esper.grow`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from rich.console import Console
from rich.progress import Progress
from torch import nn

from esper.common.errors import EsperError
from esper.common.randomness import seeded_everywhere
from esper.config.loading import compose, validate
from esper.config.schema import RunConfig
from esper.controllers.base import Controller
from esper.env.episodes import Moment, play
from esper.env.vector import GrowthEnv
from esper.growth.plan import growable_copy
from esper.tasks.user import UserTask
from esper.tasks.user_data import open_source
from esper.tasks.user_objective import Loss
from esper.user.result import Result


def grow(
    model: nn.Module,
    train: Any,
    val: Any,
    *,
    steps: int | None = None,
    batches_per_step: int | None = None,
    batch_size: int | None = None,
    loss: Loss | None = None,
    optimizer: Callable[[Sequence[nn.Parameter]], torch.optim.Optimizer] | None = None,
    seed_lr: float | None = None,
    device: str | torch.device | None = None,
    controller: str | Path | Controller | None = None,
    slots: int | str | Sequence[str] | None = None,
    blueprints: Sequence[str] | None = None,
    param_budget: int | None = None,
    freeze_host: bool = False,
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Train a copy of `model`, growing it where that pays. docs/your-own-model.md describes every option.

    `train` and `val` are Datasets, DataLoaders, or tensors as `(x, y)` or a dict. An option left at None takes
    its value from `conf/grow.yaml`; a step is then one pass over `train`.
    """
    if not isinstance(model, nn.Module):
        raise EsperError(f"`model` must be an nn.Module, not a {type(model).__name__}.")
    if isinstance(optimizer, torch.optim.Optimizer):
        raise EsperError(
            "Esper trains a copy, so pass a function: optimizer=lambda weights: torch.optim.SGD(weights, 0.1)."
        )
    home = next((parameter.device for parameter in model.parameters()), "cpu")
    settings = {
        "env.episode_length": steps,
        "env.batches_per_step": batches_per_step,
        "env.batch_size": batch_size,
        "env.device": str(home if device is None else device),
        "env.param_budget": param_budget,
        "env.freeze_host": freeze_host,
        "task.seed_lr": seed_lr,
        "slots.count": slots if isinstance(slots, int) else None,
        "slots.names": [slots] if isinstance(slots, str) else None if isinstance(slots, int | None) else list(slots),
        "actions.blueprints": None if blueprints is None else list(blueprints),
        "seed": seed,
    }
    raw: Any = OmegaConf.to_container(compose("grow"), resolve=True)
    for key, value in settings.items():
        *sections, name = key.split(".")
        if value is not None:
            (raw[sections[0]] if sections else raw)[name] = value
    config = validate(RunConfig, raw)

    with seeded_everywhere(config.seed, "grow"), torch.inference_mode(False):
        sources = {
            name: open_source(data, name, config.env.batch_size)
            for name, data in (("train", train), ("validation", val))
        }
        task = UserTask(config, lambda: growable_copy(model), sources, loss)
        task.make_optimizer = optimizer or task.make_optimizer
        with GrowthEnv(config, task) as env:
            chosen = env.controller(controller) if isinstance(controller, str | Path | None) else controller
            result = grow_one(env, chosen, progress)
    grown = dict(result.model.named_parameters())
    for name, parameter in model.named_parameters():  # freezing was only for the growing
        grown[name].requires_grad_(parameter.requires_grad)
    return result


def grow_one(env: GrowthEnv, controller: Controller, progress: bool) -> Result:
    """Afterwards `env.episodes` still holds the episode."""
    task = env.setup.task
    episodes = env.start(env.instances("train", [0]))
    entry, quality_before = episodes.measure_whole()
    with Progress(console=Console(stderr=True), disable=not progress, transient=True) as bar:
        row = bar.add_task("growing", total=episodes.length)

        def on_step() -> None:
            status = f"step {episodes.steps}/{episodes.length}  quality {episodes.now.quality[0]:.1f}"
            status += f"  seeds {episodes.state.active.sum()}"
            bar.update(row, advance=1, description=status)
            if progress and not bar.console.is_terminal:
                bar.console.print(status, highlight=False)

        play(episodes, controller, on_step)

    # Fossils were last probed long ago, so every contribution is measured afresh.
    blended, plan = episodes.state.blended[0], episodes.plan(0)
    contributions = torch.zeros(0)
    if plan:
        quality = episodes.measure_whole(probe=episodes.state.blended)[1][0]
        contributions = (quality[0] - quality[1:])[blended]
    costs = episodes.seed_parameters[0, blended]
    return Result(
        model=task.package(episodes.deliver(0)),
        plan=plan,
        seeds=[
            seed.model_dump() | {"contribution": gain, "parameters": cost}
            for seed, gain, cost in zip(plan, contributions.tolist(), costs.tolist(), strict=True)
        ],
        sites=env.setup.sites,
        metric="accuracy" if task.objective.has_accuracy else "fall in loss (%)",
        quality_before=quality_before[0, 0].item(),
        quality=episodes.now.quality[0].item(),
        loss_before=entry.loss[0, 0].item(),
        loss=episodes.now.loss[0].item(),
        host_params=int(episodes.host_parameters[0]),
        added_params=int(episodes.added_parameters[0]),
        rollbacks=int(Moment.stack(episodes.history, 1).rolled_back.sum()),
        example=task.example_call(),
        metadata=task.metadata(),
    )
