"""A growth plan names the seeds of a grown model; `graft` attaches one to a host for good."""

import copy
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.settings import BlendName, Section, SeedLr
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


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """The host's modules by name, without those of any seeds that it has gained."""
    foreign = {part for module in host.modules() if isinstance(module, Graft) for part in module.modules()}
    return {name: module for name, module in host.named_modules() if module not in foreign}


def is_leaf(module: nn.Module) -> bool:
    return all(isinstance(child, Graft) for child in module.children())


def graft(host: nn.Module, site: str, seed: Seed, alpha: float) -> None:
    # A container would run the seed as one more layer, so it is kept in the first module that is none.
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    keeper = next(module for module in host.modules() if not isinstance(module, containers))
    attached = Graft(seed, alpha).train(host.training)
    taken = sum(isinstance(child, Graft) for child in keeper.children())
    keeper.add_module(f"seed_{taken}", attached)
    host.get_submodule(site).register_forward_hook(attached.hook)
