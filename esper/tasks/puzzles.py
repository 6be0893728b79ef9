"""Generated tables, in which the target is a few nonlinear terms of some columns.

A small host often sits at chance on one for many steps, and a seed pays only after that. The suite has few such starts.
"""

import itertools
import random
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn

from esper.common.randomness import derive_seed, generator
from esper.tasks.base import Arrays, Instance, Pool, Splits, VariedTask
from esper.tasks.objectives import Objective, Regression
from esper.tasks.suite.hosts import Shape

TRAIN_ROWS = (500, 1000, 4000)  # `Instance.variant` indexes them
HELD_OUT_ROWS = 512  # for validation, and as many for test
# A host with one output predicts a quantity.
SHAPES = [
    Shape("mlp", depth, width, (columns,), outputs)
    for depth, width, columns, outputs in itertools.product((2, 3), (4, 8, 16, 32), (2, 6, 16, 32), (1, 2, 3))
]
_TERMS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda a, b: a,
    lambda a, b: a.abs(),
    lambda a, b: (2.5 * a).sin(),
    lambda a, b: a * b,
    lambda a, b: a.hypot(b),
    lambda a, b: a.maximum(b),
    lambda a, b: a.tanh() * b.sign(),
)
# In standard deviations of the signal. The last leaves little to learn, so that waiting for a seed does not always pay.
_NOISE = (0.0, 0.1, 0.3, 1.0, 3.0)


def _standardized(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()


@lru_cache(256)
def _generated(instance: Instance, device: torch.device) -> Splits:
    shape, draw = SHAPES[instance.architecture], random.Random(derive_seed(instance.seed, "terms"))
    sizes, (columns,) = [TRAIN_ROWS[instance.variant], HELD_OUT_ROWS, HELD_OUT_ROWS], shape.inputs
    stream = generator(instance.seed, "puzzle")
    inputs, noise = torch.randn(sum(sizes), columns, generator=stream), torch.randn(sum(sizes), generator=stream)
    rotation = nn.init.orthogonal_(torch.empty(columns, columns), generator=stream)
    # Once rotated, no column means anything by itself.
    factors = inputs @ rotation if draw.random() < 1 / 3 else inputs
    terms = [draw.choice(_TERMS)(*factors.T[draw.sample(range(columns), 2)]) for _ in range(draw.choice((1, 1, 2, 4)))]
    signal = _standardized(torch.stack([*map(_standardized, terms)]).sum(0))
    targets = _standardized(signal + draw.choice(_NOISE) * noise)
    if shape.outputs > 1:
        targets = torch.bucketize(targets, targets.quantile(torch.arange(1, shape.outputs) / shape.outputs))
    return Splits(*map(Arrays, inputs.to(device).split(sizes), targets.to(device).split(sizes)))


class Puzzles(VariedTask):
    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        draw = random.Random(own_seed := derive_seed(seed, pool, index))
        return Instance(own_seed, draw.randrange(len(TRAIN_ROWS)), architecture=draw.randrange(len(SHAPES)))

    def objective_of(self, instance: Instance) -> Objective:
        return Regression() if SHAPES[instance.architecture].outputs == 1 else self.objective

    def new_host(self, instance: Instance) -> nn.Module:
        return SHAPES[instance.architecture].build()

    def splits(self, instance: Instance) -> Splits:
        return _generated(instance, self.device)

    def site_names(self, instance: Instance) -> list[str]:
        return super().site_names(instance) or SHAPES[instance.architecture].sites
