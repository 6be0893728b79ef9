"""Exporting a grown model as a file that runs without Esper."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from esper.common.errors import EsperError, missing_extra
from esper.common.files import write_atomically
from esper.common.randomness import seeded
from esper.common.trees import tensors_in, tree_leaves, tree_map_only
from esper.growth.calls import Signature, logits_of
from esper.growth.hosts import copy_of, unwrapped
from esper.growth.sites import features_of


def export(model: nn.Module, example: Signature, path: Path, metadata: Mapping[str, Any]) -> None:
    if path.suffix not in _FORMATS:
        raise EsperError(f"Cannot export to {path.name}: the name must end in .pt2 or .onnx.")
    if path.suffix == ".onnx" and not find_spec("onnxscript"):
        raise missing_extra("onnx")
    host = copy_of(unwrapped(model).get_submodule(example.module)).cpu().eval()
    host.register_forward_hook(_plain_output)
    # Two examples, since a size of one would be baked in.
    call = example.mapped(lambda tensor: (tensor[[0, -1]] if tensor.ndim else tensor).cpu())
    with seeded("export"), warnings.catch_warnings(action="ignore"):
        for is_free in _FREE_SIZES:
            try:
                content = _FORMATS[path.suffix](_program(host, call.args, call.kwargs, is_free), json.dumps(metadata))
            except Exception as error:  # tracing runs the user's code, which may raise anything
                failure = error
            else:
                return write_atomically(path, content)
    raise EsperError(
        f"torch.export cannot trace this model with a free batch size: {str(failure).strip().splitlines()[0]} "
        "`result.save` works for any model."
    ) from failure


# Which inputs may vary in more than their batch size, from the most generous export to the least.
_FREE_SIZES: tuple[Callable[[Tensor], bool], ...] = (
    lambda tensor: True,
    lambda tensor: tensor.ndim == 2 and not tensor.is_floating_point(),
    lambda tensor: False,
)


def _program(host: nn.Module, args: Any, kwargs: Any, is_free: Callable[[Tensor], bool]) -> ExportedProgram:
    shapes = ShapesCollection()
    for tensor in tensors_in((args, kwargs)):
        if tensor.ndim:  # an AUTO size is fixed if the model needs it to be
            shapes[tensor] = {0: Dim.DYNAMIC} | dict.fromkeys(
                range(1, tensor.ndim) if is_free(tensor) else (), Dim.AUTO
            )
    program = torch.export.export(host, args, kwargs, dynamic_shapes=shapes.dynamic_shapes(host, args, kwargs))
    _allow_other_strides(program)
    # The file would otherwise carry two of the user's validation examples.
    program.example_inputs = tree_map_only(Tensor, torch.zeros_like, program.example_inputs)
    return program


def _allow_other_strides(program: ExportedProgram) -> None:
    """Tracing drops a `contiguous()` that did nothing on the CPU, but a view after it needs one on other devices."""
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
                node.target = torch.ops.aten.reshape.default
            module.recompile()


def _as_pt2(program: ExportedProgram, metadata: str) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"esper.json": metadata})
    return buffer.getvalue()


def _as_onnx(program: ExportedProgram, metadata: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(program, verbose=False)
    assert converted is not None
    converted.model.metadata_props["esper"] = metadata
    content: bytes = converted.model_proto.SerializeToString()
    return content


_FORMATS = {".pt2": _as_pt2, ".onnx": _as_onnx}


def _plain_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Loading a library's own output class would need that library, so only its logits or first tensor are kept."""
    if type(output) in (tuple, list, dict) and all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(output)):
        return output
    return features_of(logits_of(output))
