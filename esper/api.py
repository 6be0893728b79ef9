"""`esper.grow`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from esper.config import RunConfig, compose, validate
from esper.controllers.base import Controller
from esper.controllers.loading import controller_named
from esper.env.vector import GrowthEnv
from esper.errors import EsperError
from esper.growth.plan import growable_copy
from esper.randomness import seeded_everywhere
from esper.result import Result, grow_one
from esper.tasks.user import UserTask
from esper.tasks.user_data import open_source
from esper.tasks.user_objective import Loss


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
            chosen = controller_named(controller, env) if isinstance(controller, str | Path | None) else controller
            result = grow_one(env, chosen, progress)
    grown = dict(result.model.named_parameters())
    for name, parameter in model.named_parameters():  # freezing was only for the growing
        grown[name].requires_grad_(parameter.requires_grad)
    return result
