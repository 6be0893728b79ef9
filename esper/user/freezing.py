"""Which parts of the model `grow` trains."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from esper.common.errors import unknown
from esper.growth.discovery import Trace
from esper.growth.grafts import own_modules


def head_of(model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> list[nn.Parameter]:
    """The layers that turn features into predictions. A language model's belong to its vocabulary, and are no head."""
    pretrained: list[Any] = [module for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    if pretrained:  # Hugging Face
        bodies = [module.base_model if module.get_output_embeddings() is None else module for module in pretrained]
        inside = {weight for body in bodies for weight in body.parameters()}
        return [weight for weight in model.parameters() if weight not in inside]
    last = [model.get_submodule(name) for name in Trace(model, loss).last_layers()]
    head = [weight for layer in last for part in own_modules(layer).values() for weight in part.parameters(False)]
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return [weight for weight in head if weight not in embeddings]


def named_parameters(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """The parameters that match a pattern, or lie in a module that does."""
    named, chosen = dict(model.named_parameters(remove_duplicate=False)), []
    for pattern in patterns:
        matches = [p for name, p in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            raise unknown("module or parameter", pattern, [*named, *dict(model.named_modules())])
        chosen += matches
    return chosen


def kept_in_eval(model: nn.Module, freeze_host: bool) -> list[str]:
    """Modules that stay in eval mode while the rest trains, so that a frozen BatchNorm keeps its statistics.

    They are those that the user put in eval mode in a training model, and those with statistics in a frozen part.
    """
    kept, frozen = [], dict[str, bool]()
    for name, module in model.named_modules():
        weights = list(module.parameters())
        # A module without weights goes with its parent, or with the host.
        without_weights = freeze_host or frozen.get(name.rpartition(".")[0], False)
        frozen[name] = not any(weight.requires_grad for weight in weights) if weights else without_weights
        has_statistics = getattr(module, "track_running_stats", False) or (weights and [*module.buffers(False)])
        if (model.training and not module.training) or (frozen[name] and (freeze_host or has_statistics)):
            kept.append(name)
    return kept


def start_training(model: nn.Module, kept: Sequence[str]) -> None:
    model.train()
    for name in filter(None, kept):  # the seeds follow the model's own mode
        model.get_submodule(name).training = False
