"""Finding out, by perturbation, where a seed may mix positions.

Shapes do not show that a host is causal, or that it ignores padding, and a seed must break neither. Anything
that the probe cannot show to be safe is treated as unsafe.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.trees import tensors_in
from esper.growth.calls import LABEL_KEYS, Signature, parameters_of
from esper.growth.discovery import Trace
from esper.growth.hosts import undisturbed
from esper.growth.sites import Kind, Mixing, Role, Site, features_of
from esper.growth.wiring import splice

Forward = Callable[[Tensor], Any]  # runs the host on a replacement for its only input


def with_mixing(host: nn.Module, call: Signature | None, trace: Trace, sites: list[Site]) -> list[Site]:
    """The sites, with what a seed may read at each. The host is left as it was."""
    positional = [site for site in trace.usable() if math.prod(site.positions) > 1]
    # A second input may be a mask or a length, whose effect a few examples need not show.
    if call is None or len(tensors := tensors_in((call.args, call.kwargs))) != 1 or not positional:
        return sites

    def forward(replacement: Tensor) -> Any:
        return call.mapped(lambda _: replacement).on(host)

    # Nor can the probe see what an input does that this call leaves out, such as a cache or a mask.
    unused = [*parameters_of(host.get_submodule(call.module))][len(call.args) :]
    unused = [name for name in unused if name not in call.kwargs and name not in LABEL_KEYS]
    if any("mask" in name or "len" in name for name in unused) or (unused and not tensors[0].is_floating_point()):
        return sites
    probed = [site for site in sites if site.positions and site.role is not Role.WIDTH]
    with undisturbed(host), _without_zeroed_branches(host):
        verdicts = dict(zip(probed, _probe(host, forward, tensors[0], probed, positional[-1]), strict=True))
    safe = {site: verdict for site, verdict in verdicts.items() if not (unused and verdict is Mixing.CAUSAL)}
    return [replace(site, mixing=safe.get(site, site.mixing)) for site in sites]


@contextmanager
def _without_zeroed_branches(host: nn.Module) -> Iterator[None]:
    """A branch that starts at zero would hide how far the host reaches."""
    zeroed = [weights.detach() for weights in host.parameters() if weights.is_floating_point() and not weights.any()]
    try:
        for weights in zeroed:
            weights.normal_(std=0.1)
        yield
    finally:
        for weights in zeroed:
            weights.zero_()


def _probe(host: nn.Module, forward: Forward, inputs: Tensor, sites: Sequence[Site], deepest: Site) -> list[Mixing]:
    """`deepest` is the last module that still has several positions: if any of the host looks ahead, it does."""
    probe = _Probe(host.eval(), forward)
    axes = [axis for axis in range(1, inputs.ndim) if inputs.shape[axis] >= 4]
    try:
        with torch.no_grad():
            free = bool(axes) and all(probe.sees_ahead(inputs[:2], axis, deepest) for axis in axes)
            # Under a causal seed, padding at the end is harmless: nothing real comes after it.
            padded = {end: _padded(host, inputs, axes, end) for end in ((False, True) if free else (False,))}
            verdicts = []
            for site in sites:
                in_step = site.kind is Kind.TOKENS and site.positions == inputs.shape[1:2]
                verdict = Mixing.FREE if free else Mixing.CAUSAL if in_step else Mixing.NONE
                safe = verdict is not Mixing.NONE and all(probe.is_heard(x, site, end) for end, x in padded.items())
                verdicts.append(verdict if safe else Mixing.NONE)
            return verdicts
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):  # the host refuses the probe's inputs
        return [Mixing.NONE] * len(sites)


class _Probe:
    def __init__(self, host: nn.Module, forward: Forward) -> None:
        self.host, self.forward = host, forward

    def run(
        self, inputs: Tensor, site: Site, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> tuple[Tensor, Tensor]:
        """The site's features, and the host's output once they have been changed."""
        seen = []

        def grow(features: Tensor) -> Tensor:
            seen.append(features)
            return change(features)

        with ExitStack() as stack:
            for handle in splice(self.host, site, grow):
                stack.enter_context(handle)
            output = features_of(self.forward(inputs))
        if len(seen[0]) != len(inputs):
            raise ValueError("the site's first axis is not the batch")
        return seen[0], output

    def sees_ahead(self, inputs: Tensor, axis: int, site: Site) -> bool:
        """Whether changing the second half of the input changes the first half of the site."""
        length, altered = inputs.shape[axis], inputs.clone()
        future = altered.narrow(axis, length // 2, length - length // 2)
        future.copy_(_different(inputs).narrow(axis, length // 2, length - length // 2))
        (before, output), (after, _) = self.run(inputs, site), self.run(altered, site)
        changed = _changed(before, after)
        for own_axis in _position_axes(site):
            size = changed.shape[own_axis]
            # Unpadded convolutions shift the positions, which hides whether an output for each one looks ahead.
            shifted = (
                output.ndim > 2 and size < length and length % size and size != inputs.shape[own_axis % inputs.ndim]
            )
            if size > 1 and (shifted or not changed.narrow(own_axis, 0, max(length // 2 * size // length, 1)).any()):
                return False
        return True

    def is_heard(self, inputs: Tensor, site: Site, at_end: bool) -> bool:
        """Whether, in every example, the site's outer quarter reaches beyond itself. Masked padding does not."""
        _, plain = self.run(inputs, site)
        for axis in _position_axes(site):

            def shake(features: Tensor, axis: int = axis) -> Tensor:
                shaken = features.clone()
                part = _quarter(shaken, axis, at_end)
                part += 3 * (features.std() + 1) * torch.randn_like(part)
                return shaken

            changed = _changed(plain, self.run(inputs, site, shake)[1])
            if changed.ndim > 2:  # an output for each position, on whichever axis
                for output_axis in range(1, changed.ndim):
                    if changed.shape[output_axis] > 1:
                        _quarter(changed, output_axis, at_end).zero_()
            if not changed.reshape(len(inputs), -1).any(1).all():
                return False
        return bool(site.positions)


def _position_axes(site: Site) -> range:
    first = 2 if site.kind is Kind.FEATURE_MAP else 1
    return range(first, first + len(site.positions))


def _quarter(tensor: Tensor, axis: int, at_end: bool) -> Tensor:
    size = math.ceil(tensor.shape[axis] / 4)
    return tensor.narrow(axis, -size if at_end else 0, size)


def _changed(before: Tensor, after: Tensor) -> Tensor:
    gap = (after - before).abs().nan_to_num(0)
    return gap > 1e-5 * before.nan_to_num(0, 0, 0).abs().max()


def _different(inputs: Tensor) -> Tensor:
    if inputs.is_floating_point():
        return inputs + (inputs.std() + 1) * torch.randn_like(inputs)
    low, high = inputs.min(), inputs.max()  # other tokens, but none that the host may lack
    return torch.where(2 * inputs.long() > low.long() + high.long(), low, high)


def _padded(host: nn.Module, inputs: Tensor, axes: Sequence[int], at_end: bool) -> Tensor:
    """Copies of one example, each half overwritten with a value that the host might take for padding."""
    values = {0, inputs.min().item(), inputs.flatten().mode().values.item()}
    if not inputs.is_floating_point():
        values |= {1, inputs.max().item()}
        for table in (module for module in host.modules() if isinstance(module, nn.Embedding)):
            if table.num_embeddings > inputs.max():  # the first that could hold these tokens
                values |= {table.num_embeddings - 1, table.padding_idx or 0}
                break
    copies = []
    for value in values:
        for axis in axes:
            copies.append(inputs[:1].clone())
            half = math.ceil(inputs.shape[axis] / 2)
            copies[-1].narrow(axis, -half if at_end else 0, half).fill_(value)
    return torch.cat(copies or [inputs[:1]])
