"""Delivered seeds. A graft acts through a forward hook, so the host keeps its class and its state-dict keys."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.common.errors import EsperError, unknown
from esper.common.randomness import seeded
from esper.common.settings import BlendName, Section, describe
from esper.growth.blends import Seed, blended
from esper.growth.blueprints import find_blueprint
from esper.growth.hosts import avoid_nested_tensors
from esper.growth.sites import Site
from esper.growth.wiring import Branch, splice

FORMAT = 2
EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` returns
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Label(Section):
    """What a graft is. It travels in the state dict, so any checkpoint of a grown model says how to rebuild it."""

    format: int = FORMAT
    site: Site
    blueprint: str
    blend: BlendName
    alpha: Annotated[float, Field(ge=0, le=1)]
    home: str  # the graft's name, in the model that the site's names refer to

    @classmethod
    def read(cls, stored: Tensor) -> "Label":
        try:
            fields = json.loads(bytes(stored.byte().tolist()))
            if fields["format"] > FORMAT:
                raise EsperError(f"A seed has format {fields['format']}, from a newer Esper. Upgrade to read it.")
            return cls.model_validate(fields)
        except ValidationError as error:
            raise EsperError(f"A seed's description is impossible: {describe(error)}") from None
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise EsperError("A seed's description is damaged.") from None

    def at(self, name: str) -> "Label":
        """For the same graft under another name, as when its model has been wrapped or taken out of a larger one."""
        old, new = self.home.split("."), name.split(".")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        site = self.site.renamed(lambda module: ".".join([*new, *module.split(".")[len(old) :]]))
        return self.model_copy(update={"site": site, "home": name})


class Graft(nn.Module):
    def __init__(self, seed: Seed, label: Label) -> None:
        super().__init__()
        self.seed, self.label, self.alpha = seed, label, label.alpha
        self.handles: list[RemovableHandle] = []

    def forward(self, features: Tensor, branch: Branch | None = None) -> Tensor:
        if not self.alpha:
            return features
        return blended(features, self.seed(branch.source, branch.number) if branch else self.seed(features), self.alpha)

    def get_extra_state(self) -> Tensor:
        # As a tensor, which is all that safetensors holds.
        text = self.label.model_copy(update={"alpha": self.alpha}).model_dump_json()
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        label = Label.read(state)
        if (label.blueprint, label.blend) != (self.label.blueprint, self.label.blend):
            raise EsperError(f"These weights have another seed at {label.site.name!r}. Load them with esper.rebuild.")
        self.alpha = label.alpha


def grafts_of(host: nn.Module) -> dict[str, Graft]:
    """By name, oldest first."""
    found = [(name, module) for name, module in host.named_modules() if isinstance(module, Graft)]
    return dict(sorted(found, key=lambda pair: _number(pair[0])))


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """The host's modules by name, without those of its grafts."""
    foreign = {part for each in grafts_of(host).values() for part in each.modules()}
    return {name: module for name, module in host.named_modules() if module not in foreign}


def is_leaf(module: nn.Module) -> bool:
    return all(isinstance(child, Graft) for child in module.children())


def graft(host: nn.Module, site: Site, seed: Seed, alpha: float) -> Graft:
    _check_modules(host, site.modules)
    number = 1 + max(map(_number, grafts_of(host)), default=-1)
    home = f"{_keeper(host, site.modules[0])}.seed_{number}".lstrip(".")
    label = Label(
        site=replace(site, left_out=()), blueprint=seed.blueprint, blend=seed.blend_name, alpha=alpha, home=home
    )
    return _attach(host, seed, label)


def ungraft(host: nn.Module, keep: int = 0) -> None:
    """Remove all but the oldest `keep` grafts."""
    for name, each in list(grafts_of(host).items())[keep:]:
        for handle in each.handles:
            handle.remove()
        keeper, _, own_name = name.rpartition(".")
        delattr(host.get_submodule(keeper), own_name)
    guard_saving(host, bool(grafts_of(host)))


def regraft(host: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give the host those grafts, and only those, that a state dict describes. It does not load their weights."""
    names = [match[1] for key in weights if (match := re.fullmatch(rf"((.*\.)?seed_\d+)\.{EXTRA_STATE}", key))]
    ungraft(host)
    for name in sorted(names, key=_number):
        label, (keeper, _, own_name) = Label.read(weights[f"{name}.{EXTRA_STATE}"]), name.rpartition(".")
        label = label.at(name)
        _check_modules(host, [keeper, *label.site.modules])
        if not hasattr(host.get_submodule(keeper), own_name):  # a module with two names is in the state dict twice
            _attach(host, seed_for(label.site, label.blueprint, label.blend, weights, f"{name}.seed."), label)


def seed_for(site: Site, blueprint: str, blend: BlendName, weights: Mapping[str, Any], prefix: str = "") -> Seed:
    """A seed that can take the `weights` under `prefix`. A damaged plan is refused before it takes any memory."""
    recipe = find_blueprint(blueprint)
    possible = min(site.width, *site.positions, 1) > 0 and recipe.fits(site)
    largest = max((value.numel() for key, value in weights.items() if key.startswith(prefix)), default=0)
    if (
        possible and max(site.width, site.host_parameters) > 64 * largest
    ):  # so wide that building it on trial could exhaust the memory
        with torch.device("meta"):
            possible = _takes(Seed(site, recipe, blend), weights, prefix)
    with seeded("rebuild"):
        if possible and _takes(seed := Seed(site, recipe, blend), weights, prefix):
            return seed
    raise EsperError(f"The plan is impossible, or not that of these weights: no such {blueprint} fits {site.name!r}.")


def guard_saving(host: nn.Module, grown: bool) -> None:
    """Hugging Face's `from_pretrained` would drop the seeds and carry on, so `save_pretrained` must refuse."""
    for module in host.modules():
        if hasattr(type(module), "save_pretrained"):
            if grown:
                vars(module)["save_pretrained"] = _refuse_to_save
            elif vars(module).get("save_pretrained") is _refuse_to_save:
                del vars(module)["save_pretrained"]


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise EsperError(
        "`from_pretrained` would load this model without its seeds. Use `result.save(folder)` or "
        "`torch.save(model.state_dict(), path)`, and load either with `esper.rebuild`."
    )


def _check_modules(host: nn.Module, names: list[str]) -> None:
    modules = dict(host.named_modules(remove_duplicate=False))
    for name in (name for name in names if name not in modules):
        raise EsperError(f"The seeds are for another model: {unknown('module', name, modules)}")


def _takes(seed: Seed, weights: Mapping[str, Any], prefix: str) -> bool:
    shapes = {name: getattr(weights.get(prefix + name), "shape", None) for name, _ in seed.named_parameters()}
    return all(shapes[name] == parameter.shape for name, parameter in seed.named_parameters())


def _number(name: str) -> int:
    return int(name.rpartition("_")[2])


def _keeper(host: nn.Module, site: str) -> str:
    """A module in or near the site that cannot mistake a new child for one of its layers: one with no children."""
    names = Counter(module for _, module in host.named_modules(remove_duplicate=False))
    own = set(own_modules(host).values())
    leaves = [
        (name, module)
        for name, module in host.get_submodule(site).named_modules(prefix=site)
        if module in own and is_leaf(module) and not isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule))
    ]
    if not leaves and site:
        return _keeper(host, site.rpartition(".")[0])
    return min(leaves, key=lambda leaf: names[leaf[1]])[0]  # not one that other blocks share, if there is a choice


def _attach(host: nn.Module, seed: Seed, label: Label) -> Graft:
    attached = Graft(seed.match(host), label).train(host.training)
    keeper, _, own_name = label.home.rpartition(".")
    host.get_submodule(keeper).add_module(own_name, attached)
    attached.handles = splice(host, label.site, attached)
    avoid_nested_tensors(host)
    guard_saving(host, True)
    return attached
