"""The baseline: hosts trained one after another, as a careful PyTorch user would write it.

It borrows Esper's data, host and seed modules, so that both sides do the same arithmetic, and nothing else.
It takes no snapshots, and builds no observations or rewards.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.growth.catalog import Catalog
from esper.tasks.base import Instance, Task


def train_one_host(task: Task, catalog: Catalog, instance: Instance, steps: list[list[dict[str, Any]]]) -> float:
    """`steps[t][slot]` gives the seed there. Returns the final validation loss."""
    config = task.config
    host = task.build_host(instance).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    learners = {-1: (host, torch.optim.Adam(host.parameters(), config.task.optimizer["lr"], fused=True))}
    alpha: dict[int, float] = {}
    penalties: list[Tensor] = []

    def hook(slot: int, module: nn.Module, inputs: Any, features: Tensor) -> Tensor:
        if slot in alpha and alpha[slot] > 0:
            return features.add(learners[slot][0](features), alpha=alpha[slot])
        if slot in alpha and host.training:  # straight through, with the penalty on the output
            change = learners[slot][0](features.detach())
            penalties.append(config.env.output_penalty / len(change) * change.square().sum())
            return features + (change - change.detach())
        return features

    for slot, site in enumerate(catalog.sites):
        host.get_submodule(site.name).register_forward_hook(partial(hook, slot))

    for step, seeds in enumerate(steps):
        for slot, seed in enumerate(seeds):
            if seed["blueprint"] >= 0 and slot not in learners:
                module = catalog.build(slot, seed["blueprint"], seed["blend"], instance.seed).to(task.device)
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
                lr = config.task.seed_lr * seed["lr_scale"]
                learners[slot] = (module, torch.optim.Adam(module.parameters(), lr, fused=True))
            if seed["blueprint"] >= 0:
                alpha[slot] = seed["alpha"]

        host.train()
        parameters = {slot: list(module.parameters()) for slot, (module, _) in learners.items()}
        for inputs, targets in task.train_batches(instance, step):
            penalties.clear()
            loss = F.cross_entropy(host(inputs), targets)
            sum(penalties, loss).backward()
            for slot, (_, optimizer) in learners.items():
                nn.utils.clip_grad_norm_(parameters[slot], config.env.seed_grad_clip, foreach=True)
                optimizer.step()
                optimizer.zero_grad()

        host.eval()
        batches = list(task.eval_batches(instance, "validation" if step == len(steps) - 1 else "monitor"))
        result, _ = _validate(host, batches)
        for slot, seed in enumerate(seeds):
            if seed["probe"]:
                alpha[slot] = 0
                _validate(host, batches)
                alpha[slot] = seed["alpha"]
    return result


@torch.no_grad()
def _validate(host: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    logits, targets = torch.cat([host(inputs) for inputs, _ in batches]), torch.cat([y for _, y in batches])
    return F.cross_entropy(logits, targets).item(), (logits.argmax(1) == targets).float().mean().item()
