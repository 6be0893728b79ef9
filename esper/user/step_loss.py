"""A LightningModule's own loss, as a function of the module and a batch."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from esper.common.errors import EsperError
from esper.growth.calls import watching_calls
from esper.growth.hosts import requiring_grad
from esper.user.validation import Loss

_RETURNED = "the returned value"


class StepLoss:
    """Call it inside `inspecting`. Nothing that the module logs gets out."""

    def __init__(self, trainer: Trainer, loss: Loss | None) -> None:
        """With no `loss`: the loss that `validation_step` returns or logs, or failing that `training_step`'s."""
        self._trainer, self._loss = trainer, loss
        self._source: tuple[str, str] | None = None  # the step, and which of its values

    def __call__(self, module: LightningModule, batch: Any) -> Tensor:
        batch = self._transferred(module, batch)
        if self._loss is not None:
            with self._muted(module, {}):
                return self._loss(module, batch)
        self._source = self._source or self._find(module, batch)
        value: Tensor = self._values(module, self._source[0], batch)[self._source[1]]
        return value

    def _transferred(self, module: LightningModule, batch: Any) -> Any:
        """As the Trainer would for validation: a data module's hooks come before the module's."""
        trainer = self._trainer

        def hook(name: str) -> Any:
            data = getattr(trainer, "datamodule", None)
            return getattr(data if data is not None and is_overridden(name, data) else module, name)

        stage, trainer.state.stage = trainer.state.stage, RunningStage.VALIDATING
        try:
            batch = hook("on_before_batch_transfer")(trainer.precision_plugin.convert_input(batch), 0)
            return hook("on_after_batch_transfer")(hook("transfer_batch_to_device")(batch, module.device, 0), 0)
        finally:
            trainer.state.stage = stage

    def _find(self, module: LightningModule, batch: Any) -> tuple[str, str]:
        sources = []
        # Under manual optimization, `training_step` would step the optimizers.
        for step in ("validation_step", "training_step")[: 1 + module.automatic_optimization]:
            if is_overridden(step, module):
                layers = [name for name, part in module.named_modules() if [*part.parameters(False)]]
                with (
                    torch.enable_grad(),
                    requiring_grad(list(module.parameters()), True),
                    watching_calls(module, layers) as calls,
                ):
                    name = _name_of_the_loss(self._values(module, step, batch))
                # A step that runs the model a second time, for its accuracy say, would leave it no site.
                if name and 1 in Counter(call.module for call, _ in calls).values():
                    return step, name
                sources += [(step, name)] if name else []
        if not sources:
            raise EsperError(
                "Return the loss from `validation_step`, or pass `loss`, a function of the module and a batch."
            )
        return sources[0]

    def _values(self, module: LightningModule, step: str, batch: Any) -> dict[str, Any]:
        function = getattr(module, step)
        values: dict[str, Any] = {}
        places = [0 for name in list(inspect.signature(function).parameters)[1:3] if name not in ("args", "kwargs")]
        with self._muted(module, values):
            try:
                returned = function(batch, *places)
            except AttributeError:  # the step needs what these hooks set up; they are not run unless it does
                stage = "validation" if step == "validation_step" else "train"
                getattr(module, f"on_{stage}_start")()
                getattr(module, f"on_{stage}_epoch_start")()
                returned = function(batch, *places)
        return values | {_RETURNED: returned.get("loss") if isinstance(returned, Mapping) else returned}

    @contextmanager
    def _muted(self, module: LightningModule, logged: dict[str, Any]) -> Iterator[None]:
        loggers, self._trainer.loggers = self._trainer.loggers, [DummyLogger()]
        vars(module)["log"] = lambda name, value, *args, **options: logged.__setitem__(name, value)
        try:
            with self._trainer.precision_plugin.val_step_context():
                yield
        finally:
            del vars(module)["log"]
            self._trainer.loggers = loggers


def _name_of_the_loss(values: dict[str, Any]) -> str | None:
    """It must have a gradient, and be returned or called a loss: a Dice score has a gradient too."""
    scalars = {name: v for name, v in values.items() if isinstance(v, Tensor) and v.requires_grad and v.numel() == 1}
    if _RETURNED in scalars:
        return _RETURNED
    named = list({id(value): name for name, value in scalars.items() if "loss" in name.lower()}.values())
    plain = [name for name in named if re.fullmatch(r"(val\w*?[_/.-])?loss", name.lower())]
    return next((names[0] for names in (plain, named) if len(names) == 1), None)
