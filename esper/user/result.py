"""Growing one model, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from torch import nn

from esper.growth import export
from esper.growth.plan import Plan
from esper.growth.sites import Site
from esper.reporting.run_folder import FORMAT


@dataclass
class Result:
    """`quality` is accuracy in points, or with a loss of your own its fall in percent. All on validation data."""

    model: nn.Module = field(repr=False)
    plan: Plan
    seeds: list[dict[str, Any]]  # the plan, with each seed's contribution and parameters
    sites: list[Site]
    metric: str
    quality_before: float
    quality: float
    loss_before: float
    loss: float
    host_params: int
    added_params: int
    rollbacks: int
    example: export.Signature = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)

    def export(self, path: str | Path) -> None:
        """Write a `.pt2` or `.onnx` file that runs without Esper, at any batch size."""
        export.export(self.model, self.example, Path(path), {"format": FORMAT, "seeds": self.seeds, **self.metadata})

    def save(self, folder: str | Path) -> None:
        """Write `plan.json` and `weights.safetensors`, for `esper.rebuild`."""
        export.save(self.model, self.plan, self.sites, Path(folder))

    def summary(self) -> dict[str, Any]:
        names = (
            "metric",
            "quality_before",
            "quality",
            "loss_before",
            "loss",
            "host_params",
            "added_params",
            "rollbacks",
        )
        return {"format": FORMAT, **{name: getattr(self, name) for name in names}, "seeds": self.seeds, **self.metadata}

    def __str__(self) -> str:
        console = Console(markup=False, highlight=False, color_system=None, emoji=False, width=110)
        table = Table("site", "blueprint", "blend", "alpha", "contribution", "parameters", box=None)
        for seed in self.seeds:
            numbers = (f"{seed['alpha']:.2f}", f"{seed['contribution']:+.2f}", f"{seed['parameters']:,}")
            table.add_row(seed["site"], seed["blueprint"], seed["blend"], *numbers)
        with console.capture() as text:
            console.print(table if self.seeds else f"Nothing grew at {', '.join(site.name for site in self.sites)}.")
            console.print(
                f"Parameters: {self.host_params:,} + {self.added_params:,} ({self.added_params / self.host_params:.1%})"
            )
            console.print(f"Validation {self.metric}: {self.quality_before:.2f} before, {self.quality:.2f} after")
            console.print(f"Validation loss: {self.loss_before:.4f} before, {self.loss:.4f} after")
            if self.rollbacks:
                console.print(
                    f"Training diverged and was rolled back {self.rollbacks} time(s); try a lower learning rate."
                )
        return text.get().rstrip()
