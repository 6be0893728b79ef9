"""What passes between the env and an engine. All of it lives on the CPU."""

from dataclasses import dataclass

from torch import Tensor

from esper.common.records import Record


@dataclass
class Seeds(Record):
    """The seeds that an engine is to hold. Every field is `[env, slot]`."""

    blueprint: Tensor  # -1 for none
    blend: Tensor
    alpha: Tensor  # 0 keeps the seed isolated
    lr_scale: Tensor
    probe: Tensor  # whether to measure the seed's counterfactual


@dataclass
class Training(Record):
    losses: Tensor  # [env, minibatch]
    seed_norms: Tensor  # [env, slot, minibatch]: gradient norms before clipping
    movement: Tensor  # [env, slot]: the root mean square change of the seed's weights
    sensors: Tensor  # [env, slot, sensor], from the last minibatch
    examples: Tensor  # [env]
    accuracy: Tensor  # [env], in points, over the step's minibatches; NaN where nobody counted


@dataclass
class Validation(Record):
    """Column 0 is the model as it stands; column 1 + k has slot k muted, and repeats column 0 if unprobed."""

    loss: Tensor  # [env, 1 + slot]
    accuracy: Tensor  # [env, 1 + slot], in points
    examples: Tensor  # [env]


@dataclass
class Report(Record):
    training: Training
    validation: Validation
