"""Handing a grown model back: as a file that needs no Esper, or as a plan and weights for the user's own class."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from esper.common.errors import EsperError, missing_extra, unknown
from esper.common.files import write_atomically, write_json
from esper.common.randomness import seeded
from esper.common.settings import Section, describe
from esper.common.trees import tree_leaves, tree_map_only
from esper.growth.blends import Seed
from esper.growth.blueprints import find_blueprint
from esper.growth.plan import Plan, graft, growable_copy
from esper.growth.sites import Site, features_of

PLAN_FORMAT = 1


@dataclass
class Signature:
    """An example of how a model is called."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


def export(model: nn.Module, example: Signature, path: Path, metadata: Mapping[str, Any]) -> None:
    if path.suffix not in (".pt2", ".onnx"):
        raise EsperError(f"Cannot export to {path.name}: the name must end in .pt2 or .onnx.")
    if path.suffix == ".onnx" and not find_spec("onnxscript"):
        raise missing_extra("onnx")
    with seeded("export"), warnings.catch_warnings(action="ignore"):
        program = _program(model, example)
        if path.suffix == ".pt2":
            buffer = io.BytesIO()
            torch.export.save(program, buffer, extra_files={"esper.json": json.dumps(metadata)})
            write_atomically(path, buffer.getvalue())
        else:
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            converted = torch.onnx.export(program, verbose=False)
            assert converted is not None
            converted.model.metadata_props["esper"] = json.dumps(metadata)
            write_atomically(path, converted.model_proto.SerializeToString())


def _program(model: nn.Module, example: Signature) -> ExportedProgram:
    model = copy.deepcopy(model).cpu().eval()
    model.register_forward_hook(_plain_output)
    # Two examples, since a size of one would be baked in.
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.cpu()[[0, -1]] if t.ndim else t.cpu(), (example.args, example.kwargs)
    )
    shapes = ShapesCollection()
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, Tensor) and tensor.ndim:
            # Token sequences may vary in length too, where the model allows it.
            is_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
            shapes[tensor] = {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if is_tokens else {})
    try:
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes.dynamic_shapes(model, args, kwargs))
    except Exception as error:  # tracing runs the user's code, which may raise anything
        raise EsperError(
            f"torch.export cannot trace this model with a free batch size: {str(error).strip().splitlines()[0]} "
            "`result.save` works for any model."
        ) from error
    # The file would otherwise carry two of the user's validation examples.
    program.example_inputs = tree_map_only(Tensor, torch.zeros_like, program.example_inputs)
    return program


def _plain_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Loading a library's own output class would need that library, so only its first tensor is kept."""
    return output if type(output) in (Tensor, tuple, list, dict) else features_of(output)


class _StoredPlan(Section):
    format: int
    sites: list[Site]
    seeds: Plan


def save(model: nn.Module, plan: Plan, sites: Sequence[Site], folder: Path) -> None:
    # Cloned, because safetensors refuses tied weights.
    weights = {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}
    write_atomically(folder / "weights.safetensors", safetensors.torch.save(weights))
    stored = _StoredPlan(format=PLAN_FORMAT, sites=list(sites), seeds=plan)
    write_json(folder / "plan.json", stored.model_dump(mode="json"))


def rebuild(model: nn.Module, folder: str | Path) -> nn.Module:
    """A copy of `model`, of the class and size that was grown, with the seeds and weights saved in `folder`."""
    folder = Path(folder)
    try:
        stored = _StoredPlan.model_validate_json((folder / "plan.json").read_text("utf-8-sig"))
        weights = safetensors.torch.load_file(folder / "weights.safetensors")
    except ValidationError as error:
        raise EsperError(f"{folder / 'plan.json'} is not a growth plan: {describe(error)}") from None
    except (OSError, UnicodeError, safetensors.SafetensorError) as error:
        raise EsperError(f"{folder} does not hold a whole plan.json and weights.safetensors: {error}") from None
    if stored.format > PLAN_FORMAT:
        raise EsperError(f"{folder} has format {stored.format}, from a newer Esper. Upgrade to read it.")
    grown, sites = growable_copy(model).eval(), {site.name: site for site in stored.sites}
    modules = dict(grown.named_modules())
    with seeded("rebuild"):
        for seed in stored.seeds:
            if seed.site not in modules.keys() & sites.keys():
                raise unknown("module", seed.site, modules)
            graft(
                grown,
                seed.site,
                Seed(sites[seed.site], find_blueprint(seed.blueprint), seed.blend).match(grown),
                seed.alpha,
            )
    try:
        grown.load_state_dict(weights)
    except RuntimeError as error:
        raise EsperError(f"The weights in {folder} are for another model: {error}") from None
    return grown
