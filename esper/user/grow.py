"""`esper.grow`."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from esper.common.randomness import seeded_everywhere
from esper.controllers.base import Controller
from esper.user.checks import check_model
from esper.user.growing import Growing
from esper.user.history import Row
from esper.user.options import parsed
from esper.user.out_folder import OutFolder
from esper.user.recipe import GrowOptions, Recipe
from esper.user.result import Result


class GrowthInterrupted(KeyboardInterrupt):
    """Ctrl-C during `grow`. `result` holds the best model so far, which is also saved in `folder`."""

    def __init__(self, result: Result, folder: Path) -> None:
        super().__init__(
            f"The best model so far is this exception's `result`, and esper.rebuild(model, {str(folder)!r})"
        )
        self.result, self.folder = result, folder


def grow(
    model: nn.Module,
    train: Any,
    val: Any,
    *,
    steps: int | None = None,
    batches_per_step: int | None = None,
    batch_size: int | None = None,
    loss: Callable[..., Tensor] | None = None,
    metric: Any = None,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | torch.optim.Optimizer | None = None,
    scheduler: Callable[[torch.optim.Optimizer, int], Any] | None = None,
    seed_lr: float | None = None,
    device: str | torch.device | None = None,
    engine: Literal["auto", "compiled", "loop"] = "auto",
    controller: str | Path | Controller | None = None,
    slots: int | str | Sequence[str] | None = None,
    blueprints: str | Sequence[str] | None = None,
    param_budget: int | None = None,
    rent: float | None = None,
    freeze_host: bool = False,
    trainable: str | Sequence[str] | None = None,
    compare: bool = True,
    out: str | Path | None = None,
    on_step: Callable[[Row], object] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Result:
    """Train a copy of `model`, growing it where that pays. docs/your-own-model.md describes every option.

    `train` and `val` are Datasets, DataLoaders, or tensors as `(x, y)` or a dict. An option left at None takes
    its value from `conf/grow.yaml`; a step is then one pass over `train`.
    """
    options = parsed(GrowOptions, {name: value for name, value in locals().items() if name in GrowOptions.model_fields})
    check_model(model)
    with seeded_everywhere(options.seed, "grow"), torch.inference_mode(False), torch.enable_grad():
        recipe = Recipe(model, train, val, options)
        folder = OutFolder(options.out, recipe) if options.out else None
        with folder.opened() if folder else nullcontext() as resumed, _progress(options) as show:
            growing = Growing(recipe, folder, show)
            try:
                growing.run(resumed)
            except KeyboardInterrupt:
                if not growing.has_begun:
                    raise
                result = growing.result()
                result.save(kept := folder.path / "interrupted" if folder else Path(tempfile.mkdtemp(prefix="esper-")))
                raise GrowthInterrupted(result, kept) from None
            result = growing.result()
            if folder:
                folder.write_reports(result)
    return result


@contextmanager
def _progress(options: GrowOptions) -> Iterator[Callable[[str, Row], None]]:
    with Progress(console=Console(stderr=True), disable=not options.progress, transient=True) as bar:
        task = bar.add_task("growing", total=options.steps)

        def show(title: str, row: Row) -> None:
            figures = f"loss {row['loss']:.4g}  quality {row['quality']:.4g}  seeds {row['seeds']}"
            bar.update(
                task, completed=row["step"], description=(status := f"{title} {row['step']}/{options.steps}  {figures}")
            )
            if options.progress and not bar.console.is_terminal:
                bar.console.print(status, highlight=False)

        yield show
