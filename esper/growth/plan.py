"""A growth plan names the seeds of a grown model; `graft` attaches one to a host for good."""

import copy
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from esper.config import BlendName, Section, SeedLr
from esper.errors import EsperError
from esper.growth.blends import Seed
from esper.growth.sites import features_of, with_features


class PlannedSeed(Section):
    site: str
    blueprint: str
    blend: BlendName = "add"
    alpha: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed_lr: SeedLr = 1


Plan = list[PlannedSeed]


class Graft(nn.Module):
    """A delivered seed. It acts through a forward hook, so the host keeps its class and its state-dict keys."""

    def __init__(self, seed: Seed, alpha: float) -> None:
        super().__init__()
        self.seed = seed
        self.alpha = alpha

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.seed(features), alpha=self.alpha)

    def hook(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return with_features(output, self(features_of(output)))


def growable_copy(model: nn.Module) -> nn.Module:
    try:
        host = copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise EsperError(f"Esper works on a copy, and copy.deepcopy fails on this model: {error}") from error
    for module in host.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # or with a padding mask it hands nested tensors to the seeds
    return host


def graft(host: nn.Module, site: str, seed: Seed, alpha: float) -> None:
    # A container would run the seed as one more layer, so it is kept in the first module that is none.
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    keeper = next(module for module in host.modules() if not isinstance(module, containers))
    attached = Graft(seed, alpha).train(host.training)
    taken = sum(isinstance(child, Graft) for child in keeper.children())
    keeper.add_module(f"seed_{taken}", attached)
    host.get_submodule(site).register_forward_hook(attached.hook)
