"""The loop in which `grow` trains a LightningModule: a real Trainer, with the module's own steps and optimizers."""

import copy
import logging
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from esper.common.errors import EsperError
from esper.common.randomness import seeded_everywhere
from esper.growth.core import State
from esper.user.callback import SeedUpdates
from esper.user.recipe import Recipe
from esper.user.step_loss import StepLoss


class _InMemory(CheckpointIO):
    content: State

    def save_checkpoint(self, checkpoint: State, path: Any, storage_options: Any = None) -> None:
        self.content = checkpoint

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> State:
        return copy.deepcopy(self.content)

    def remove_checkpoint(self, path: Any) -> None:
        del self.content


@contextmanager
def _quietly() -> Iterator[None]:
    logs = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric", "pytorch.utilities.rank_zero")]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


def _trainer(device: torch.device, *plugins: Any, **settings: Any) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        # Named, or inside a Slurm job Lightning would take its ranks from there.
        plugins=[LightningEnvironment(), *plugins],
        logger=DummyLogger(),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **settings,
    )


def loss_outside_fit(module: Any, batch: Any, device: torch.device) -> Tensor:
    with _quietly():
        module.trainer = _trainer(device)
        return StepLoss(module.trainer, None)(module, batch)


class LightningLoop(SeedUpdates):
    """It is also the Trainer's training data: an epoch is one step's batches."""

    def __init__(self, recipe: Recipe, is_twin: bool) -> None:
        super().__init__()
        self.recipe, self.is_twin, self._io = recipe, is_twin, _InMemory()
        self.model: Any = recipe.new_model()
        self.feed = recipe.new_feed()
        if recipe.options.scheduler is not None and recipe.options.optimizer is None:
            raise EsperError(
                "A LightningModule's scheduler comes from its `configure_optimizers`, or with `optimizer`."
            )
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise EsperError("Lightning needs a weight to train. Name one with `trainable`, or pass `loss`.")

    def __len__(self) -> int:
        return self.feed.count

    def __iter__(self) -> Iterator[Any]:
        yield from self.feed.batches(self.grower.course.steps)  # a generator, since Lightning calls this early

    def run(self, state: State | None, between_steps: Callable[[], None]) -> None:
        """From `state`, or the start. `between_steps` is also called before the first step and after the last."""
        self._start, self._between_steps, interrupt = state, between_steps, signal.getsignal(signal.SIGINT)
        if state is not None:
            self._io.content, self.feed.position = state["trainer"], state["position"]
        own_optimizer = self.recipe.options.optimizer is None and is_overridden("configure_optimizers", self.model)
        if not own_optimizer:
            vars(self.model)["configure_optimizers"] = self._configure_optimizers
        val = self.recipe.monitor if is_overridden("validation_step", self.model) else None
        self._streams = ExitStack()
        try:
            with _quietly(), self._streams:
                self.trainer = _trainer(
                    self.recipe.device, self._io, max_epochs=self.recipe.options.steps, callbacks=[self]
                )
                self.trainer.fit(self.model, self, val, ckpt_path="memory" if state else None, weights_only=True)
        except SystemExit as stop:  # how Lightning passes on a Ctrl-C, after switching the signal off
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, interrupt)
            raise KeyboardInterrupt from None
        finally:
            vars(self.model).pop("configure_optimizers", None)
            self.model.to(self.recipe.device)  # the Trainer has moved it to the CPU
            self.feed.close()
        between_steps()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.grower = self.recipe.new_grower(
            module, StepLoss(trainer, None), self.is_twin, optimizer=trainer.optimizers
        )
        if self._start is not None:
            self.grower.load_state_dict(self._start["grower"])

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        # Not at the end of the epoch before, when a plateau scheduler has yet to step.
        self._streams.close()
        self._between_steps()
        keys = self.recipe.random_seed, "train", self.grower.course.steps
        self._streams.enter_context(seeded_everywhere(*keys, device=self.recipe.device))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.grower.validate()

    def state(self) -> State:
        self.trainer.save_checkpoint("memory", weights_only=False)
        checkpoint = self._io.content
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]
        for counts in epochs.values():  # as if the coming epoch had not been announced
            counts["ready"] = counts["started"]
        for key in ("hyper_parameters", "hparams_name", "hparams_type"):  # they may be objects, and the module has them
            checkpoint.pop(key, None)
        return {"trainer": checkpoint, "position": self.feed.position, "grower": self.grower.state_dict()}

    def _configure_optimizers(self) -> Any:
        optimizer = self.recipe.new_optimizer(self.model)
        scheduler = self.recipe.new_scheduler(optimizer, self.feed)
        if isinstance(scheduler, ReduceLROnPlateau):
            raise EsperError("Return a ReduceLROnPlateau, with its monitor, from the module's `configure_optimizers`.")
        return {"optimizer": optimizer} | (
            {"lr_scheduler": {"scheduler": scheduler, "interval": "step"}} if scheduler else {}
        )
