"""`esper.GrowthCallback`: a `Grower` for a LightningModule, in which a step is an epoch."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from esper.common.errors import EsperError
from esper.growth.core import State
from esper.growth.grafts import regraft, ungraft
from esper.user.data import examples_in
from esper.user.grower import Client, Grower
from esper.user.loaders import one_pass
from esper.user.options import Options, parsed
from esper.user.result import Result
from esper.user.step_loss import StepLoss
from esper.user.validation import Loss


class SeedUpdates(Callback):
    """Calls `grower.update` whenever the Trainer has stepped an optimizer."""

    grower: Grower

    def __init__(self) -> None:
        self._loss: Tensor | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.grower.decide()  # only now, so that a checkpoint at an epoch's end holds the model that was validated
        self._optimizer_steps = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Lightning has divided each loss by the number of accumulated batches.
        if isinstance(loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs, Tensor):
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        if trainer.global_step != self._optimizer_steps:
            self.grower.update(self._loss)
            self._loss = None


class GrowthCallback(SeedUpdates):
    """Grows the module while the Trainer fits it. docs/your-own-loop.md describes every option.

    Afterwards `result.model` is a copy at its best epoch. The module itself keeps its last weights and seeds.
    """

    def __init__(
        self, *, loss: Loss | None = None, val: Iterable[Any] | None = None, steps: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        parsed(Options, options | {"steps": steps})
        self._given_loss, self._val, self._steps, self._options = loss, val, steps, options
        self._state: State | None = None  # of the Grower, while none is attached
        self._resumed: dict[str, Any] | None = None  # a checkpoint's weights, until training starts
        self._attached = False
        self._result: Result | None = None
        self._loading_hook: RemovableHandle | None = None

    @property
    def result(self) -> Result:
        if self._result is None:
            raise EsperError("There is no result until `trainer.fit` has trained with this callback.")
        return self._result

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        spawns = "Multiprocessing" in type(strategy.launcher).__name__
        if stage == "fit" and (spawns or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy)):
            raise EsperError(
                'GrowthCallback needs one device or strategy="ddp". A spawned or forked run would hand its weights '
                "back without the seeds, and a sharded one has no whole model to grow."
            )
        self._stage, self._resumed = stage, None
        # Whichever checkpoint the Trainer loads, the module must first get that checkpoint's seeds.
        self._loading_hook = module.register_load_state_dict_pre_hook(_take_seeds_of)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._stop_loading()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_loading()

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._stage == "fit":
            self._state, self._resumed = state, checkpoint["state_dict"]
            ungraft(module, keep=state["inherited"])  # the Grower takes the others up again

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.grower = Grower(
            module,
            StepLoss(trainer, self._given_loss),
            self._validation_batches(trainer) if self._val is None else self._val,
            steps=self._steps or _epochs(trainer),
            optimizer=trainer.optimizers,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            train_examples=examples_in(trainer.train_dataloader),
            client=Client(use_accuracy=self._given_loss is None),
            **self._options,
        )
        if self._resumed is not None and self._state is not None:
            self.grower.load_state_dict(self._state)
        self._attached, self._state, self._resumed, self._result = True, None, None, None

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.grower.updates:  # a resumed Trainer may end an epoch that it has not trained in
            row = self.grower.validate()
            numbers = {f"growth/{name}": float(value) for name, value in row.items() if isinstance(value, int | float)}
            module.log_dict(numbers, sync_dist=trainer.world_size > 1)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._result = self.grower.best_copy()

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Only now do the seeds join the module's parameters, which weight averaging copies by position."""
        if self._attached:
            self._state, self._attached = self.grower.state_dict(), False
            self.grower.detach().install(self.grower.as_it_stands())
        elif self._resumed is not None:  # the checkpoint had no epoch left to train
            regraft(module, self._resumed)
            module.load_state_dict(self._resumed, strict=module.strict_loading)
            self._resumed = None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._stop_loading()
        if self._attached and isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1:
            self.on_train_end(trainer, module)
        self.on_fit_end(trainer, module)

    def state_dict(self) -> State:
        return self.grower.state_dict() if self._attached else self._state or {}

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Without its blended seeds the module is another model, so they go into the state dict."""
        if self._attached:
            checkpoint["state_dict"].update(self.grower.grafted_state())

    def _stop_loading(self) -> None:
        if self._loading_hook is not None:
            self._loading_hook.remove()

    @staticmethod
    def _validation_batches(trainer: Trainer) -> Iterable[Any]:
        # Lightning sets the loaders up only for a module that validates in the first epoch.
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        loaders, limits = trainer.val_dataloaders, trainer.num_val_batches
        if loaders is None and source.is_defined():
            loaders, limits = source.dataloader(), []
        if loaders is None:
            raise EsperError(
                "Growth is judged on validation data. Give `trainer.fit` some, or pass `val` to the callback."
            )
        several = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
        first = several[0] if isinstance(several, list | tuple) and isinstance(several[0], DataLoader) else loaders
        return _Limited(first, int(limits[0])) if limits and math.isfinite(limits[0]) else first


@dataclass
class _Limited:
    loader: Iterable[Any]
    batches: int

    def __iter__(self) -> Iterator[Any]:
        with one_pass(self.loader, "validation") as batches:
            yield from islice(batches, self.batches)


def _take_seeds_of(module: LightningModule, state_dict: dict[str, Any], *arguments: Any) -> None:
    regraft(module, state_dict)


def _epochs(trainer: Trainer) -> int:
    limits = [trainer.max_epochs or -1]
    if trainer.max_steps > 0 and math.isfinite(trainer.num_training_batches):
        limits.append(
            math.ceil(trainer.max_steps / math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        )
    if max(limits) < 1:
        raise EsperError(
            "Growth is planned over a known number of epochs. Set `max_epochs`, or the callback's `steps`."
        )
    return min(limit for limit in limits if limit > 0)
