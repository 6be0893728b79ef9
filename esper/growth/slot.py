"""One slot of one host, and the seed that is learning in it."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.common.randomness import seeded
from esper.common.settings import GrowthSettings
from esper.growth.blends import Seed
from esper.growth.hosts import avoid_nested_tensors, let_gradients_through_rnns
from esper.growth.isolation import LEAK, grow_alone
from esper.growth.sensors import Tap
from esper.growth.sites import Role, Site
from esper.growth.widening import hidden_weights
from esper.growth.wiring import Branch, splice, uncompiled


@dataclass
class Pass:
    """What a host's slots know of the minibatch under way."""

    stream: tuple[int, ...] = ()  # keys for the random numbers of isolated seeds
    training: bool | None = None  # the seeds' mode; None follows the host's
    loss_is_summed: bool = False
    scaler: Any = None  # a GradScaler
    scale: float = 1.0  # the scaler's, as it was in the forward pass


class Slot:
    """It is wired into the host only while it holds a seed or a tap, so an empty one costs and changes nothing."""

    def __init__(self, host: nn.Module, site: Site, settings: GrowthSettings, current: Pass) -> None:
        self.host, self.site, self.settings, self.current = host, site, settings, current
        self.seed: Seed | None = None
        self.blueprint, self.alpha, self.lr_scale = -1, 0.0, 0.0
        self.parameters: list[nn.Parameter] = []
        self.tap: Tap | None = None
        self.accumulated = 1  # the most backward passes that one update has had
        self.backward_passes = 0  # since the last update
        self._handles: list[RemovableHandle] = []

    def plant(self, seed: Seed | None) -> None:
        self.seed, self.accumulated = seed, 1
        self.parameters = [] if seed is None else [weight for weight in seed.parameters() if weight.requires_grad]
        if seed is not None:
            seed.match(self.host)
            avoid_nested_tensors(self.host)
            self.optimizer = torch.optim.Adam(self.parameters, fused=True)
        self.wire()

    def set_alpha(self, alpha: float) -> None:
        if alpha and not self.alpha and self.site.role is Role.WIDTH:
            self.optimizer.state.clear()  # the moments from isolation are of another loss, and would hold it back
        self.alpha = alpha

    def wire(self, wanted: bool = True) -> None:
        if not wanted or (self.seed is None and self.tap is None):
            while self._handles:
                self._handles.pop().remove()
        elif not self._handles:
            self._handles = [*splice(self.host, self.site, self), *let_gradients_through_rnns(self.host)]

    def __call__(self, features: Tensor, branch: Branch | None = None) -> Tensor:
        grown: Tensor = uncompiled(self._run)(features, branch)  # alpha and the seed change all the time
        return grown

    def _run(self, features: Tensor, branch: Branch | None) -> Tensor:
        watched = branch is None or branch.number == self.site.watched_pair
        grow = partial(self._grow, branch=branch, watched=watched)
        return self.tap.around(features, grow) if self.tap and watched else grow(features)

    def _grow(self, features: Tensor, branch: Branch | None, watched: bool) -> Tensor:
        if self.seed is None or not (self.alpha or torch.is_grad_enabled()):  # an isolated seed runs only to learn
            return features
        current, settings = self.current, self.settings
        training = self.host.training if current.training is None else current.training
        if self.seed.training != training:
            self.seed.train(training)
        if current.scaler is not None:
            current.scale = current.scaler.get_scale()
        # The penalty must weigh as much as the task's loss, which is a mean over an update's examples, or a sum.
        examples = 1 if current.loss_is_summed else len(features) * self.accumulated
        penalty = current.scale * settings.output_penalty / examples
        # Until it is blended, a seed must not use up the host's random numbers.
        keys: list[int | str] = [*current.stream, self.site.name, *([branch.number] if branch else [])]
        with nullcontext() if self.alpha else seeded(*keys, device=features.device):
            source, seed = (
                (branch.source, partial(self.seed, branch=branch.number)) if branch else (features, self.seed)
            )
            grown, change = grow_alone(features, source, seed, self.alpha, LEAK[settings.isolation], penalty)
        if self.tap and watched:
            self.tap.keep("change", change)
        elif watched and not self.alpha and change.requires_grad:
            change.register_hook(self._count_backward_pass)
        return grown

    def _count_backward_pass(self, gradient: Tensor) -> None:
        self.backward_passes += 1

    def update(self, lr: float | None) -> Tensor:
        """Clip the seed's gradients, step unless `lr` is None, and clear them. Returns their norm."""
        self.accumulated, self.backward_passes = max(self.accumulated, self.backward_passes), 0
        if self.seed is not None and self.site.role is Role.WIDTH and not self.alpha:
            # Only the output layers learn in isolation. The penalty on the output would silence the new units.
            for weight in hidden_weights(self.seed.body):
                weight.grad = None
        if self.current.scale != 1:
            for weight in self.parameters:
                weight.grad = None if weight.grad is None else weight.grad / self.current.scale
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.seed_grad_clip, foreach=True)
        if lr is not None:
            self.optimizer.param_groups[0]["lr"] = lr * self.lr_scale
            # How a GradScaler tells a fused optimizer to skip a step, without waiting for the device.
            self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.float().to(self.parameters[0].device)

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.parameters).detach()

    def start_tap(self) -> None:
        self.tap = Tap(lambda features: self.site.canonical(features).permute(1, 2, 0)[None])
        self.wire()

    def read_tap(self) -> Tensor:
        assert self.tap is not None
        tap, self.tap = self.tap, None
        self.wire()
        return tap.read(self.settings.output_penalty)[0]
