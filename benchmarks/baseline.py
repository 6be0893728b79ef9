"""The baseline: hosts trained one after another, as a careful PyTorch user would write it.

It borrows Esper's data, host and seed modules, so that both sides do the same arithmetic, and nothing else.
It takes no snapshots, reads no sensors, and builds no observations or rewards.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.growth.catalog import Catalog
from esper.tasks.base import Instance, Task

HOST = -1


def train_one_host(
    task: Task, catalog: Catalog, instance: Instance, steps: list[list[dict[str, Any]]], dtype: torch.dtype
) -> list[float]:
    """`steps[t][slot]` gives the seed there. Returns the validation loss after each step."""
    config = task.config
    host = task.build_host(instance).to(memory_format=torch.channels_last)
    learners = {HOST: (host, torch.optim.Adam(host.parameters(), config.task.optimizer["lr"], fused=True))}
    autocast = partial(torch.autocast, task.device.type, dtype, enabled=dtype != torch.float32)
    alpha: dict[int, float] = {}
    sources: dict[int, Tensor] = {}
    penalties: list[Tensor] = []

    def join(slot: int, branch: int | None, module: nn.Module, inputs: Any, features: Tensor) -> Tensor:
        source, seed = features if branch is None else sources.pop(branch), learners[slot][0]
        if alpha[slot] > 0:
            return features.add(seed(source, branch), alpha=alpha[slot])
        if host.training:  # straight through, with the penalty on the output
            change = seed(source.detach(), branch)
            penalties.append(config.env.output_penalty / len(change) * change.square().sum())
            return features + (change - change.detach())
        return features

    def plant(slot: int, seed: dict[str, Any]) -> None:
        module, site = catalog.build(slot, seed["blueprint"], seed["blend"], instance.seed), catalog.sites[slot]
        module.to(task.device, memory_format=torch.channels_last)
        lr = config.task.seed_lr * seed["lr_scale"]
        learners[slot] = module, torch.optim.Adam(module.parameters(), lr, fused=True)
        if not site.pairs:
            host.get_submodule(site.name).register_forward_hook(partial(join, slot, None))
        for branch, pair in enumerate(site.pairs):
            host.get_submodule(pair.first.name).register_forward_pre_hook(
                lambda _, x, n=branch: sources.update({n: x[0]})
            )
            host.get_submodule(pair.second.name).register_forward_hook(partial(join, slot, branch), prepend=True)

    losses = []
    for step, seeds in enumerate(steps):
        for slot, seed in enumerate(seeds):
            if seed["blueprint"] >= 0:
                if slot not in learners:
                    plant(slot, seed)
                if catalog.sites[slot].pairs:  # in isolation only a widening's output layers learn
                    for name, weight in learners[slot][0].named_parameters():
                        weight.requires_grad_(seed["alpha"] > 0 or ".second." in name)
                    if not alpha.get(slot) and seed["alpha"]:
                        learners[slot][1].state.clear()
                alpha[slot] = seed["alpha"]

        parameters = {slot: list(module.train().parameters()) for slot, (module, _) in learners.items()}
        for inputs, targets in task.train_batches(instance, step):
            penalties.clear()
            with autocast():
                loss = F.cross_entropy(*_by_answer(host(inputs), targets))
            sum(penalties, loss).backward()
            for slot, (_, optimizer) in learners.items():
                clip = config.env.host_grad_clip if slot == HOST else config.env.seed_grad_clip
                nn.utils.clip_grad_norm_(parameters[slot], clip, foreach=True)
                optimizer.step()
                optimizer.zero_grad()

        for module, _ in learners.values():
            module.eval()
        batches = list(task.eval_batches(instance, "validation" if step == len(steps) - 1 else "monitor"))
        with autocast():
            losses.append(_validate(host, batches)[0])
            for slot, seed in enumerate(seeds):
                if seed["probe"]:
                    alpha[slot] = 0
                    _validate(host, batches)
                    alpha[slot] = seed["alpha"]
    return losses


def _by_answer(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return (logits, targets) if targets.ndim == 1 else (logits.flatten(0, -2), targets.flatten())


@torch.no_grad()
def _validate(host: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    logits, targets = torch.cat([host(inputs) for inputs, _ in batches]), torch.cat([y for _, y in batches])
    logits, targets = _by_answer(logits, targets)
    return F.cross_entropy(logits, targets).item(), (logits.argmax(1) == targets).float().mean().item()
