"""All that `grow` works out before it trains: the model to copy, its batches, its loss and its optimizer."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import derive_seed, seeded_everywhere
from esper.growth.catalog import Catalog
from esper.growth.hosts import avoid_nested_tensors, copy_of, device_of, frozen_names, unwrapped, usable_device
from esper.user.averaging import size_of
from esper.user.batches import BatchReader, narrowed
from esper.user.data import Columns, Rows, examples_in, first_batch, open_source
from esper.user.feeds import TrainingFeed, ValidationFeed, checking
from esper.user.freezing import head_of, kept_in_eval, named_parameters, start_training
from esper.user.grower import Client, Grower
from esper.user.loaders import is_plain_loader, unsorted
from esper.user.metrics import targets_of
from esper.user.objective import understand
from esper.user.options import DEFAULTS, Names, Options
from esper.user.validation import Loss


class GrowOptions(Options):
    batches_per_step: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = DEFAULTS["batch_size"]
    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    scheduler: Callable[..., Any] | None = None
    device: Any = None
    engine: Literal["auto", "compiled", "loop"] = "auto"
    freeze_host: bool = False
    trainable: Names = []  # noqa: RUF012  # pydantic copies it
    compare: bool = True
    out: Path | None = None
    on_step: Callable[..., Any] | None = None
    progress: bool = True


def trains_itself(model: nn.Module) -> bool:
    """Whether it is a LightningModule with a `training_step`. Importing Lightning to ask would take seconds."""
    classes = type(model).__mro__
    base = next((each for each in classes if each.__name__ == "LightningModule"), None)
    if base is None or type(model).training_step is base.training_step:  # type: ignore[attr-defined]
        return False
    if not base.__module__.startswith("lightning."):
        raise EsperError("Esper runs on `lightning`. Import LightningModule from there, not from `pytorch_lightning`.")
    return True


class Recipe:
    def __init__(self, model: nn.Module, train: Any, val: Any, options: GrowOptions) -> None:
        self.options, self._original, self.random_seed = (
            options,
            unwrapped(model),
            derive_seed(options.seed, "train", 0),
        )
        self.device = device_of(model) if options.device is None else usable_device(options.device, "device")
        self.wrapped = copy_of(model).to(self.device)
        self.template = template = unwrapped(self.wrapped)  # never trained
        avoid_nested_tensors(template)
        self.uses_lightning = options.loss is None and trains_itself(template)
        if self.uses_lightning and options.engine == "compiled":
            raise EsperError('engine="compiled" cannot be used: a LightningModule is trained by its own steps.')
        self._sources = {
            name: open_source(data, name, options.batch_size) for name, data in (("train", train), ("val", val))
        }
        example, _ = (first_batch(source, name, options.batch_size) for name, source in self._sources.items())

        self._catalog: Catalog | None = None
        self.reader: BatchReader | None = None
        self._reads: dict[str, Callable[[Any], Any]]
        if self.uses_lightning:
            read = (lambda batch: batch) if next(template.parameters()).dtype == torch.float64 else narrowed
            self._reads = dict.fromkeys(self._sources, read)
        else:
            self.reader, self.objective = understand(template, example, options.loss, self._every_batch)
            self._reads = {name: checking(self.reader, source) for name, source in self._sources.items()}
        self.example = self._reads["train"](example)
        self._freeze()
        self._refuse_half_precision()
        self.kept_in_eval = kept_in_eval(template, options.freeze_host)
        # A LightningModule may thaw its weights as it goes.
        self.constant = set() if self.uses_lightning else frozen_names(template)
        self._sources["train"] = unsorted(self._sources["train"], self._labels_of)
        self.val, self.monitor = (
            ValidationFeed(self._sources["val"], self._reads["val"], options.batch_size, limit)
            for limit in (None, DEFAULTS["validation_examples"])
        )

    def new_model(self) -> nn.Module:
        model = copy_of(self.template, share=self.constant)
        start_training(model, self.kept_in_eval)
        return model

    def new_feed(self) -> TrainingFeed:
        sizes = self.options.batch_size, self.options.batches_per_step
        return TrainingFeed(self._sources["train"], self._reads["train"], *sizes, self.random_seed)

    def new_grower(self, model: nn.Module, loss: Loss, is_twin: bool, **training: Any) -> Grower:
        options: dict[str, Any] = {name: getattr(self.options, name) for name in Options.model_fields}
        if is_twin:
            options |= {"controller": "none", "blueprints": self._catalog.names if self._catalog else None}
        client = Client(
            use_accuracy=self.options.loss is None,
            owns_training=True,
            constant=self.constant,
            batch_size=size_of(self.example),
            catalog=self._catalog,
        )
        examples = examples_in(self._sources["train"])
        grower = Grower(model, loss, self.monitor, train_examples=examples, client=client, **training, **options)
        self._catalog = grower.course.catalog
        return grower

    def new_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        # With nothing to train, an optimizer still carries the schedule that the seeds follow.
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        given, offered = self.options.optimizer, weights or [nn.Parameter(torch.zeros(1, device=self.device))]
        if given is None and any(getattr(module, "sparse", False) is True for module in model.modules()):
            raise EsperError(
                "Adam cannot take the gradients of a sparse embedding. Pass an `optimizer` that can, such as SGD."
            )
        if given is None:
            return torch.optim.Adam(offered, DEFAULTS["lr"], fused=all(each.is_floating_point() for each in offered))
        optimizer = given(offered) if callable(given) else given
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise EsperError("`optimizer` must be a function such as lambda weights: torch.optim.SGD(weights, 0.1).")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise EsperError(
                f"{type(optimizer).__name__} runs the model many times in a step, which seeds cannot follow."
            )
        held = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
        ours = dict(model.named_parameters())
        copies = {id(weight): ours[name] for name, weight in self._original.named_parameters() if id(weight) in held}
        if held.keys() - copies.keys() - set(map(id, [*offered, *ours.values()])):
            raise EsperError(
                "The optimizer holds weights that are not the model's, and Esper trains a copy. Move them into the "
                "model, or pass a function: optimizer=lambda weights: torch.optim.SGD(weights, 0.1)."
            )
        # It may have been built on the user's own model, for its groups' settings say.
        return copy.deepcopy(optimizer, held | copies) if copies else optimizer

    def new_scheduler(self, optimizer: torch.optim.Optimizer, feed: TrainingFeed) -> Any:
        if self.options.scheduler is None:
            return None
        try:
            scheduler = self.options.scheduler(optimizer, self.options.steps * feed.count)
        except (TypeError, ValueError) as error:
            raise EsperError(
                f"`scheduler` must take the optimizer and the total number of minibatches: {error}"
            ) from error
        if not hasattr(scheduler, "step"):
            raise EsperError(f"`scheduler` must return a scheduler, not a {type(scheduler).__name__}.")
        return scheduler

    def rewrapped(self, model: nn.Module) -> nn.Module:
        """`model`, in the wrappers that the user's came in."""
        wrapped: nn.Module = copy.deepcopy(self.wrapped, {id(self.template): model})
        return wrapped.eval()

    def samples(self) -> dict[str, Any]:
        """Enough of the data to tell it from other data: all that is in memory, else the length and a batch."""
        samples = {}
        for name, source in self._sources.items():
            size = torch.tensor(len(source) if isinstance(source, Rows | list) or is_plain_loader(source) else 0)  # type: ignore[arg-type]
            with seeded_everywhere("sample"):
                samples[name] = source.tree if isinstance(source, Columns) else (size, first_batch(source, name, 64))
        return samples

    def describe_training(self) -> str:
        if self.uses_lightning:  # the module's own settings are its hyperparameters
            return json.dumps(dict(self.template.hparams), default=lambda value: type(value).__name__)  # type: ignore[arg-type]
        optimizer = self.new_optimizer(self.template)
        scheduler = self.new_scheduler(optimizer, self.new_feed())
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        described = [type(optimizer).__name__, groups, type(scheduler).__name__, scheduler and scheduler.state_dict()]
        return json.dumps(described, default=lambda value: type(value).__name__)

    def _every_batch(self) -> Iterator[Any]:
        for source in self._sources.values():
            yield from ValidationFeed(source, lambda batch: batch, self.options.batch_size)

    def _labels_of(self, batch: Any) -> Any:
        labels = targets_of(batch) if self.reader is None else self.reader.split(batch)[1]
        return getattr(labels, "targets", labels)

    def _freeze(self) -> None:
        model, options = self.template, self.options
        if options.trainable and not options.freeze_host:
            raise EsperError("`trainable` names what trains in a frozen host, so it needs freeze_host=True.")
        if options.freeze_host:
            head = [weight for weight in head_of(model, self._plain_loss) if weight.requires_grad]
            named = named_parameters(model, options.trainable)
            model.requires_grad_(False)
            for weight in (*head, *named):
                weight.requires_grad_(weight.is_floating_point())

    def _plain_loss(self, model: nn.Module) -> Tensor:
        if not self.uses_lightning:
            return self.objective(model, self.example)
        from esper.user.lightning_loop import loss_outside_fit

        return loss_outside_fit(model, self.example, self.device)

    def _refuse_half_precision(self) -> None:
        if any(weight.dtype == torch.float16 and weight.requires_grad for weight in self.template.parameters()):
            raise EsperError(
                "float16 weights cannot be trained, as their updates underflow. Call `.float()` on the model, or on "
                "the parts of it that train, or use bfloat16."
            )
