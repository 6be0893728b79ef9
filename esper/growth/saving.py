"""Saving a grown model as a plan and weights, and rebuilding it on the user's own class."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import ValidationError
from torch import Tensor, nn

from esper.common.archives import read_archive
from esper.common.errors import EsperError, unknown
from esper.common.files import write_atomically, write_json
from esper.common.settings import Section, describe
from esper.growth.grafts import EXTRA_STATE, FORMAT, graft, grafts_of, regraft, seed_for
from esper.growth.hosts import COMPILED_CHILD, avoid_nested_tensors, copy_of, unwrapped
from esper.growth.plan import Plan
from esper.growth.sites import Site

Weights = dict[str, Tensor]
_WRAPPER = re.compile(rf"^(?:(?:module|{COMPILED_CHILD})\.)*")


class _StoredPlan(Section):
    format: int
    sites: list[Site]
    seeds: Plan
    labels: list[Any] | None = None  # what each class stands for, if Esper numbered them
    sha256: str | None = None  # of the seeds and the weights' file; format 1 has none

    def checksum(self, weights: bytes) -> str:
        digest = hashlib.sha256(weights)
        for seed in self.seeds:
            digest.update(json.dumps([seed.site, seed.blueprint, seed.blend, seed.alpha]).encode())
        return digest.hexdigest()


def packed(model: nn.Module) -> bytes:
    """The state dict as a safetensors file."""
    state = unwrapped(model).state_dict()
    for name in (name for name, value in state.items() if not isinstance(value, Tensor)):
        raise EsperError(f"{name} in the model's state dict is not a tensor, so safetensors cannot hold it.")
    # Cloned, because safetensors refuses tied weights.
    return safetensors.torch.save({name: value.detach().cpu().contiguous().clone() for name, value in state.items()})


def save(model: nn.Module, plan: Plan, sites: Sequence[Site], folder: Path, labels: list[Any] | None) -> None:
    content, stored = packed(model), _StoredPlan(format=FORMAT, sites=list(sites), seeds=plan, labels=labels)
    write_atomically(folder / "weights.safetensors", content)
    write_json(folder / "plan.json", stored.model_dump(mode="json") | {"sha256": stored.checksum(content)})


def rebuild(model: nn.Module, path: str | Path) -> nn.Module:
    """A copy of `model`, of the class and size that was grown, with the seeds and weights saved at `path`.

    That is a folder from `Result.save`, a Lightning checkpoint, or a file that holds a grown model's state dict.
    """
    path, grown = Path(path).expanduser(), copy_of(model).eval()
    host = unwrapped(grown)
    avoid_nested_tensors(host)
    stored, weights = (None, _read_file(path)) if path.is_file() else _read_folder(path)
    wrapper = _wrapper_prefix(weights, host)
    weights = {name.removeprefix(wrapper): value for name, value in weights.items()}
    if stored is not None and stored.format == 1:
        weights = _from_format_1(host, stored, weights, wrapper)
    else:
        regraft(host, weights)
    try:
        host.load_state_dict(weights)
    except RuntimeError as error:
        raise EsperError(f"The weights in {path} are for another model: {error}") from None
    return grown


def _read_folder(folder: Path) -> tuple[_StoredPlan, Weights]:
    try:
        fields = json.loads((folder / "plan.json").read_bytes())
        if isinstance(fields, dict) and isinstance(version := fields.get("format"), int) and version > FORMAT:
            raise EsperError(f"{folder} has format {version}, from a newer Esper. Upgrade to read it.")
        stored, content = _StoredPlan.model_validate(fields), (folder / "weights.safetensors").read_bytes()
        weights = safetensors.torch.load(content)
    except ValidationError as error:
        raise EsperError(f"{folder / 'plan.json'} is not a growth plan: {describe(error)}") from None
    except (OSError, UnicodeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise EsperError(f"{folder} does not hold a whole plan.json and weights.safetensors: {error}") from None
    if stored.format > 1 and stored.sha256 != stored.checksum(content):
        raise EsperError(f"The plan and the weights in {folder} are from different saves, or one is damaged.")
    return stored, weights


def _read_file(path: Path) -> Weights:
    content: Any
    try:
        content = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_archive(path)
    except safetensors.SafetensorError:
        content = None
    weights = content.get("state_dict", content) if isinstance(content, dict) else None
    if not weights or not any(isinstance(value, Tensor) for value in weights.values()):
        raise EsperError(
            f"{path} is damaged, is not a checkpoint or a state dict, or holds pickled objects, which are never loaded."
        )
    return dict(weights)


def _wrapper_prefix(weights: Weights, host: nn.Module) -> str:
    """What DataParallel, DDP or `torch.compile` put before every key."""
    prefixes = ([_WRAPPER.findall(key)[0] for key in keys] for keys in (weights, host.state_dict()))
    saved, own = (max(each, key=len, default="") for each in prefixes)
    return str(saved.removesuffix(own))


def _from_format_1(host: nn.Module, stored: _StoredPlan, weights: Weights, wrapper: str) -> Weights:
    """There the seeds were numbered under one module, and a second growth's plan left the first's seeds to `host`."""
    homes = {int(match[2]): match[0] for key in weights if (match := re.match(r"(.*?\.)?seed_(\d+)\.(?=seed\.)", key))}
    earlier, sites = len(grafts_of(host)), {site.name: site for site in stored.sites}
    if sorted(homes) != list(range(earlier + len(stored.seeds))):
        raise EsperError(
            f"The weights have {len(homes)} seeds, the plan {len(stored.seeds)} and the model {earlier}. If it was "
            "grown twice, rebuild the first growth, and pass that model."
        )
    for number, planned in enumerate(stored.seeds, earlier):
        if planned.site not in sites:
            raise unknown("site", planned.site, sites)
        site = replace(sites[planned.site], name=planned.site.removeprefix(wrapper))
        seed = seed_for(site, planned.blueprint, planned.blend, weights, f"{homes[number]}seed.")
        graft(host, site, seed, planned.alpha)
    moved = {key: value for key, value in weights.items() if not key.startswith(tuple(homes.values()))}
    for number, (name, each) in enumerate(grafts_of(host).items()):
        own = {
            key.removeprefix(homes[number]): value for key, value in weights.items() if key.startswith(homes[number])
        }
        moved |= {f"{name}.{key}": value for key, value in (own | {EXTRA_STATE: each.get_extra_state()}).items()}
    return moved
