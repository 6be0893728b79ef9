"""Time `grow` and a `Grower` on a GPU, against a plain loop that waits for the GPU only when it validates.

python benchmarks/gpu.py
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from interfaces import epochs, row, seconds
from torch import Tensor, nn

import esper
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn

STEPS, BATCHES, ROUNDS = 8, 64, 3
Data = tuple[Tensor, Tensor]


def cases() -> dict[str, tuple[nn.Module, int, Callable[[int], Data]]]:
    """Each model, its batch size, and a maker of so many rows."""

    def noise(*shape: int) -> Callable[[int], Data]:
        return lambda rows: (torch.randn(rows, *shape), torch.randint(10, (rows,)))

    return {
        "an MLP of 7,000 weights": (mlp(32, 10, 48), 64, noise(32)),
        "a 64 → 128 → 256 CNN on 3×64×64": (pooled_cnn(3, 10, (64, 128, 256)), 256, noise(3, 64, 64)),
        "a transformer of width 256, on 256 tokens": (
            CausalTransformer(128, 256, 256, 4),
            64,
            lambda rows: tuple(torch.randint(128, (2, rows, 256))),
        ),
    }


def batched(data: Data, size: int) -> list[Data]:
    return list(zip(*(part.split(size) for part in data), strict=True))


def main() -> None:
    for label, (model, size, make) in cases().items():
        train, val = (tuple(part.cuda() for part in make(batches * size)) for batches in (BATCHES, BATCHES // 8))
        model.cuda()
        loop = partial(epochs, model, batched(train, size), batched(val, size), STEPS)
        sides = {
            "plain": lambda loop=loop: list(loop(grows=False)),
            "a `Grower`": lambda loop=loop: list(loop(grows=True)),
            "`grow`": partial(
                esper.grow, model, train, val, steps=STEPS, batch_size=size, controller="none", progress=False
            ),
        }
        rounds = [{name: seconds(side) for name, side in sides.items()} for _ in range(1 + ROUNDS)][1:]
        for name in list(sides)[1:]:
            ratio = statistics.median(each[name] / each["plain"] for each in rounds)
            row(f"{name} with no seed: {label}", f"**{ratio:.2f} ×** a plain run of {rounds[-1]['plain']:.1f} s")


if __name__ == "__main__":
    main()
