"""How each call to torch is made of primitive ops. A rule has the arguments of the functions that it stands for."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from esper.common.trees import tensors_in
from esper.compiled.calls import Call, Positions, Traced, WeightView
from esper.compiled.format import ABSENT, Function
from esper.compiled.ops import Index, Unsupported, Value
from esper.compiled.windows import OUTSIDE, Sizes, adaptive, per_axis, sliding

Rule = Callable[..., Traced | list[Traced]]
RULES: dict[Any, Rule] = {}
_MAX_TOKENS = 2**24  # the kernels hold them as floats
_MAX_ATTENDED = 2**20  # products for one example, each of which is an entry in a table


def rule(names: str, spaces: Sequence[Any] = (F, torch, Tensor)) -> Callable[[Rule], Rule]:
    """For the functions of these names, and their in-place forms. A `?` in a name stands for 1, 2 and 3."""

    def register(lowering: Rule) -> Rule:
        spellings = {name.replace("?", rank) + end for name in names.split() for rank in "123" for end in ("", "_")}
        RULES.update({getattr(space, name): lowering for space in spaces for name in spellings if hasattr(space, name)})
        return lowering

    return register


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Unsupported(f"it has {otherwise}")


# Views


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim moveaxis swapaxes")
@rule("expand expand_as repeat narrow select split chunk unbind flip roll __getitem__")
def _view(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> list[Traced]:
    if call.function is Tensor.__getitem__:
        parts = args[0] if isinstance(args[0], tuple) else args
        _require(not any(isinstance(part, Tensor) for part in parts), "a tensor as an index")
    _require(not any(isinstance(each, torch.dtype) for each in args), "a view as another type")
    return call.rearranged(input, *args, **kwargs)


@rule("to float long type_as contiguous clone")
def _same(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Traced:
    return call.examples(input)


@rule("arange", [torch])
def _arange(call: Call, *args: Any, **kwargs: Any) -> Traced:
    _require(not tensors_in((args, kwargs)), "an `arange` that depends on a tensor")
    return Positions()


@rule("pad", [F])
def _pad(call: Call, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    _require(not value, "padding with a value other than zero")
    return call.rearranged(input, pad, mode)


@rule("cat concat")
def _cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    """The sum of the parts, each padded to the whole."""
    values, axis, start, padded = [call.value(each) for each in tensors], dim % call.result.ndim - 1, 0, []
    _require(axis >= 0, "a `cat` along the examples")
    for value in values:
        widths, end = [(0, 0)] * value.index.ndim, start + value.index.shape[axis]
        widths[axis], start = (start, call.result.shape[1 + axis] - end), end
        padded.append(Value(value.buffer, np.pad(value.index, widths)))
    return reduce(call.add, padded)


@rule("dropout dropout?d", [F])
def _dropout(call: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    _require(not (p and training), "dropout")
    return call.value(input)


# Layers with weights


@rule("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
    x, out = call.value(input), Value.new(call.result.shape[1:])
    _require(input.ndim > 1 and weight.ndim == 2, "a linear layer across the examples")
    return call.product(x, x.index.reshape(1, -1, input.shape[-1]), out, call.weight(weight), call.weight(bias))


@rule("embedding", [F])
def _embedding(call: Call, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Traced:
    is_plain = options["max_norm"] is None and not options["scale_grad_by_freq"] and not options["sparse"]
    _require(is_plain, "an embedding that is sparse, or rescales its weights or their gradients")
    _require(len(weight) <= _MAX_TOKENS, f"an embedding of more than {_MAX_TOKENS:,} tokens")
    offset, (vocabulary, width) = call.weight(weight), weight.shape
    if isinstance(call.behind(input), Positions) and padding_idx is None:
        return WeightView(offset, np.add.outer(width * input.numpy(), np.arange(1, 1 + width)))
    padding = ABSENT if padding_idx is None else padding_idx % vocabulary
    return call.embed(call.value(input), offset, vocabulary, width, padding)


@rule("conv?d")
def _conv(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    x, kernel, shape = call.value(input), weight.shape[2:], call.result.shape[1:]
    _require(input.ndim == weight.ndim, "a convolution across the examples")
    if isinstance(padding, str):
        gaps = per_axis(dilation, len(kernel))
        padding = [(size - 1) * gap // 2 * (padding == "same") for size, gap in zip(kernel, gaps, strict=True)]
    windows = sliding(x.index, shape[1:], kernel, stride, padding, dilation).clip(min=0)
    positions = math.prod(shape[1:])
    windows = windows.reshape(groups, weight.shape[1], positions, -1).swapaxes(1, 2).reshape(groups, positions, -1)
    return call.product(x, windows, Value.new(shape, channels_last=True), call.weight(weight), call.weight(bias))


@rule("batch_norm", [F])
def _batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    weights = [call.weight(each) for each in (weight, bias, running_mean, running_var)]
    return call.batch_norm(call.value(input), weights, training, momentum, eps)


@rule("layer_norm", [F])
def _layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    centres: bool = True,
) -> Value:
    x, shape = call.value(input), tuple(normalized_shape)
    _require(len(shape) < input.ndim, "a norm across the examples")
    normal = call.standardize(x, x.index.size // math.prod(shape), eps, centres)
    return call.affine(normal, call.weight(weight), call.weight(bias), shape)


@rule("rms_norm", [F])
def _rms_norm(
    call: Call, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _layer_norm(call, input, normalized_shape, weight, None, eps, centres=False)


@rule("group_norm", [F])
def _group_norm(
    call: Call,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Value:
    normal, by_channel = call.standardize(call.value(input), num_groups, eps), (input.shape[1], *[1] * (input.ndim - 2))
    return call.affine(normal, call.weight(weight), call.weight(bias), by_channel)


@rule("instance_norm", [F])
def _instance_norm(call: Call, input: Tensor, *, weight: Any = None, bias: Any = None, eps: float, **more: Any) -> Any:
    _require(more["running_mean"] is None, "an InstanceNorm with running statistics")
    return _group_norm(call, input, input.shape[1], weight, bias, eps)


@rule("scaled_dot_product_attention", [F])
def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    _require(attn_mask is None, "attention with a mask other than `is_causal`")
    _require(not dropout_p, "dropout")
    _require(query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2], "attention that broadcasts")
    q, k, v = map(call.value, (query, key, value))
    products = max(q.index.size, call.result[0].numel()) * key.shape[-2]
    _require(products <= _MAX_ATTENDED, "attention over too many tokens")
    pairs = query.shape[-2], key.shape[-2]
    asks, answers = np.nonzero(np.tri(*pairs) if is_causal else np.ones(pairs))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = call.dot(Value(q.buffer, q.index[..., asks, :]), Value(k.buffer, k.index[..., answers, :]), scale)
    square = np.zeros((*query.shape[1:-2], *pairs), np.int32)
    square[..., asks, answers] = scores.index
    weights = call.softmax(Value(scores.buffer, square))
    by_feature = v.index.swapaxes(-1, -2)[..., None, :, :]
    return call.dot(Value(weights.buffer, square[..., None, :]), Value(v.buffer, by_feature))


# Pools


def _pooled(call: Call, input: Tensor) -> tuple[Value, Sequence[int]]:
    """The input and the output's positions. A vector's entries count as the positions of one channel."""
    rank = int(call.function.__name__[-2])
    _require(input.ndim == rank + 2, "a pool without a channel axis")
    return call.value(input), call.result.shape[2:]


def _maxima(call: Call, x: Value, windows: Index) -> Value:
    return call.pool(x, np.where(windows == OUTSIDE, windows.max(-1, keepdims=True), windows), None)


@rule("max_pool?d", [F])
def _max_pool(
    call: Call, input: Tensor, kernel_size: Sizes, stride: Any = None, padding: Sizes = 0, dilation: Sizes = 1, **_: Any
) -> Value:
    x, positions = _pooled(call, input)
    return _maxima(call, x, sliding(x.index, positions, kernel_size, stride or kernel_size, padding, dilation))


@rule("avg_pool?d", [F])
def _avg_pool(
    call: Call, input: Tensor, kernel_size: Sizes, stride: Any = None, padding: Sizes = 0, *more: Any, **options: Any
) -> Value:
    x, positions = _pooled(call, input)
    windows = sliding(x.index, positions, kernel_size, stride or kernel_size, padding, 1)
    # Several options decide the divisor at the edges, and pooling ones shows it.
    of_ones = call.function(torch.ones_like(input[:1]), kernel_size, stride or kernel_size, padding, *more, **options)
    return call.pool(x, windows.clip(min=0), of_ones[0].numpy() / (windows != OUTSIDE).sum(-1))


@rule("adaptive_avg_pool?d", [F])
def _adaptive_avg_pool(call: Call, input: Tensor, output_size: Any) -> Value:
    x, positions = _pooled(call, input)
    windows = adaptive(x.index, positions)
    return call.pool(x, windows.clip(min=0), 1 / (windows != OUTSIDE).sum(-1))


@rule("adaptive_max_pool?d", [F])
def _adaptive_max_pool(call: Call, input: Tensor, output_size: Any, **_: Any) -> Value:
    x, positions = _pooled(call, input)
    return _maxima(call, x, adaptive(x.index, positions))


@rule("sum mean amax")
def _reduce(call: Call, input: Tensor, dim: Sizes, keepdim: bool = False) -> Value:
    x, axes = call.value(input), [axis % input.ndim - 1 for axis in per_axis(() if dim is None else dim, 1)]
    _require(min(axes, default=-1) >= 0, "a sum, mean or maximum across the examples")
    windows = np.moveaxis(x.index, axes, range(-len(axes), 0)).reshape(*call.result.shape[1:], -1)
    return call.pool(x, windows, {"sum": 1, "mean": 1 / windows.shape[-1], "amax": None}[call.function.__name__])


# Arithmetic


@rule("add __add__ __radd__ __iadd__")
def _add(call: Call, input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Value:
    if isinstance(other, Tensor):
        return call.add(call.operand(input), call.operand(other), alpha)
    return call.map(call.value(input), q=alpha * other)


@rule("sub __sub__ __isub__")
def _subtract(call: Call, input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Any:
    return _add(call, input, other, alpha=-alpha)


@rule("__rsub__")
def _subtract_from(call: Call, input: Tensor, other: float) -> Value:
    return call.map(call.value(input), p=-1, q=other)


@rule("mul __mul__ __rmul__ __imul__")
def _multiply(call: Call, input: Tensor, other: Tensor | float) -> Value:
    if isinstance(other, Tensor):
        return call.multiply(call.operand(input), call.operand(other))
    return call.map(call.value(input), p=other)


@rule("div __truediv__ __itruediv__")
def _divide(call: Call, input: Tensor, other: Tensor | float) -> Value:
    if isinstance(other, Tensor):
        return call.multiply(call.operand(input), call.map(call.operand(other), Function.RECIPROCAL))
    return call.map(call.value(input), p=1 / other)


@rule("addcmul")
def _add_product(call: Call, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Value:
    return call.add(call.operand(input), call.multiply(call.operand(tensor1), call.operand(tensor2)), value)


@rule("pow __pow__ square")
def _power(call: Call, input: Tensor, exponent: Any = 2) -> Value:
    _require(not isinstance(exponent, Tensor) and exponent in (2, 3), "a power other than a square or a cube")
    return reduce(call.multiply, [call.value(input)] * int(exponent))


# Activations


def _mapped(function: Function, p: float, q: float, call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.map(call.value(input), function, p, q)


for _names, *_settings in (
    ("neg __neg__", Function.LINEAR, -1, 0),
    ("relu6", Function.CLAMP, 0, 6),
    ("sigmoid", Function.SIGMOID, 0, 0),
    ("tanh", Function.TANH, 0, 0),
    ("sin", Function.SIN, 0, 0),
    ("cos", Function.SIN, 0.5, 0),
    ("exp", Function.EXP, 0, 0),
    ("sqrt", Function.SQRT, 0, 0),
):
    rule(_names)(partial(_mapped, *_settings))


@rule("relu")
def _relu(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.map(call.value(input), slope=0)


@rule("leaky_relu")
def _leaky_relu(call: Call, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    _require(negative_slope >= 0, "a leaky ReLU with a slope below zero")
    return call.map(call.value(input), slope=negative_slope)


@rule("hardtanh")
def _hardtanh(call: Call, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    return call.map(call.value(input), Function.CLAMP, min_val, max_val)


@rule("elu")
def _elu(call: Call, input: Tensor, alpha: float = 1, inplace: bool = False) -> Value:
    return call.map(call.value(input), Function.ELU, alpha)


@rule("selu")
def _selu(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.map(call.map(call.value(input), Function.ELU, 1.6732632423543772), p=1.0507009873554805)


@rule("softplus")
def _softplus(call: Call, input: Tensor, beta: float = 1, threshold: float = 20) -> Value:
    _require(threshold == 20, "a softplus with a threshold of its own")
    return call.map(call.map(call.map(call.value(input), p=beta), Function.SOFTPLUS), p=1 / beta)


@rule("gelu")
def _gelu(call: Call, input: Tensor, approximate: str = "none") -> Value:
    x = call.value(input)
    if approximate == "none":
        return call.map(x, Function.GELU)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is the sigmoid of 2u
    inner = call.multiply(x, call.map(call.multiply(x, x), p=0.044715 * scale, q=scale))
    return call.multiply(x, call.map(inner, Function.SIGMOID))


@rule("silu")
def _silu(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.multiply(x := call.value(input), call.map(x, Function.SIGMOID))


@rule("mish")
def _mish(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.multiply(x := call.value(input), call.map(call.map(x, Function.SOFTPLUS), Function.TANH))


@rule("hardswish")
def _hardswish(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return call.multiply(x := call.value(input), call.map(call.map(x, p=1 / 6, q=0.5), Function.CLAMP, 0, 1))
