"""A LightningModule's own loss, as a function of the module and a batch."""

import inspect
import re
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
        # Under manual optimization, `training_step` would step the optimizers.
        for step in ("validation_step", "training_step")[: 1 + module.automatic_optimization]:
            if is_overridden(step, module):
                # A loss has a gradient, and an accuracy has none.
                with torch.enable_grad(), requiring_grad(list(module.parameters()), True):
                    values = self._values(module, step, batch)
                found = {
                    id(v): k for k, v in values.items() if isinstance(v, Tensor) and v.requires_grad and v.numel() == 1
                }
                names = list(found.values())
                plain = [name for name in names if re.fullmatch(rf"(val\w*?[_/.-])?loss|{_RETURNED}", name)]
                if len(plain) == 1 or len(names) == 1 or _RETURNED in names:
                    return step, _RETURNED if _RETURNED in names else (plain or names)[0]
        raise EsperError(
            "Return the loss from `validation_step`, or pass `loss`, a function of the module and a batch."
        )

    def _values(self, module: LightningModule, step: str, batch: Any) -> dict[str, Any]:
        function = getattr(module, step)
        values: dict[str, Any] = {}
        places = [0 for name in list(inspect.signature(function).parameters)[1:3] if name not in ("args", "kwargs")]
        with self._muted(module, values):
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
