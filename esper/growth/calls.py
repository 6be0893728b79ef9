"""How a model is called on a batch, as seen from outside."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from esper.common.trees import tree_map_only

LABEL_KEYS = ("labels", "label", "y", "targets", "target")


@dataclass
class Signature:
    """An example of how a model is called, without its labels."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: str = ""  # the part of the model that gets this call, such as a LightningModule's network

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Signature":
        args, kwargs = tree_map_only(Tensor, function, (self.args, self.kwargs))
        return Signature(args, kwargs, self.module)

    def on(self, model: nn.Module) -> Any:
        return model.get_submodule(self.module)(*self.args, **self.kwargs)


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def logits_of(output: Any) -> Any:
    """What the output calls its logits; failing that, all of it."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def wholes(model: nn.Module) -> list[str]:
    """The model, and the parts of it that hold every one of its parameters, outermost first."""
    count, names = len(list(model.parameters())), [""]
    while inner := [name for name, part in model.named_children() if len(list(part.parameters())) == count]:
        names.append(f"{names[-1]}.{inner[0]}".lstrip("."))
        model = model.get_submodule(inner[0])
    return names


@contextmanager
def watching_calls(model: nn.Module, names: list[str]) -> Iterator[list[tuple[Signature, Any]]]:
    """Yields a list that gathers each call of the named modules, and its output, as the calls end."""
    calls = []

    def note(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append((Signature(args, kwargs, name), output))

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name), with_kwargs=True))
        yield calls


def only_call(calls: list[tuple[Signature, Any]]) -> tuple[Signature, Any] | None:
    """The outermost call, unless there were several or none."""
    outermost = [each for each in calls if each[0].module == calls[-1][0].module]
    return outermost[0] if len(outermost) == 1 else None


def without_labels(model: nn.Module, call: Signature) -> Signature:
    """The call that makes predictions, from the one that made a loss."""
    module = model.get_submodule(call.module)
    names = list(parameters_of(module))
    end = next((index for index, name in enumerate(names) if index and name in LABEL_KEYS), len(call.args))
    kwargs = {name: value for name, value in call.kwargs.items() if name not in LABEL_KEYS}
    # An encoder-decoder makes its decoder's input from the labels.
    prepare = getattr(module, "prepare_decoder_input_ids_from_labels", None)
    if prepare and "labels" in call.kwargs and "decoder_input_ids" not in kwargs:
        kwargs["decoder_input_ids"] = prepare(call.kwargs["labels"])
    return Signature(call.args[:end], kwargs, call.module)
