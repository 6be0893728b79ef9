"""What comes back from growing a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.table import Table
from torch import nn

from esper.common.errors import EsperError
from esper.growth import export, saving
from esper.growth.calls import Signature
from esper.growth.course import Course
from esper.growth.plan import Plan
from esper.growth.sites import Site
from esper.reporting.run_folder import FORMAT, RunFolder
from esper.user.delivery import Verdict
from esper.user.history import Row
from esper.user.validation import FALL_IN_LOSS, Validator

_EXPORT_FORMAT = 1  # of the description inside an exported model
_SUMMARY = (
    *("metric", "quality_before", "quality", "ungrown", "loss_before", "loss", "ungrown_loss", "loss_average"),
    *("host_params", "added_params", "rollbacks", "step", "verdict", "seeds"),
)


@dataclass
class Result:
    """All figures are on validation data. `quality` is in the units of `metric`."""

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
    step: int  # that the model is from; 0 is the input
    example: Signature | None = field(repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    higher_is_better: bool = True
    loss_average: str = "mean per label"
    ungrown: float | None = None  # the quality of the twin's best step
    ungrown_loss: float | None = None
    rows: list[Row] = field(default_factory=list, repr=False)  # the history, after a row for the input

    @classmethod
    def of(
        cls, verdict: Verdict, validator: Validator, course: Course, rows: list[Row], call: Signature | None
    ) -> Self:
        reduction, costs = (
            validator.reduction,
            zip(verdict.plan, verdict.contributions, verdict.parameters, strict=True),
        )
        return cls(
            model=validator.model,
            plan=verdict.plan,
            seeds=[seed.model_dump() | {"contribution": gain, "parameters": size} for seed, gain, size in costs],
            sites=course.catalog.sites,
            metric=validator.name,
            quality_before=validator.quality(validator.entry),
            quality=validator.quality(verdict.figures),
            loss_before=validator.entry.loss,
            loss=verdict.figures.loss,
            host_params=int(course.facts.parameters),
            added_params=sum(verdict.parameters),
            rollbacks=sum(row["rolled_back"] for row in rows),
            step=verdict.candidate["step"],
            example=call,
            higher_is_better=validator.higher_is_better,
            loss_average=f"mean per {reduction.unit}",
            rows=[dict(row) for row in rows],
        )

    @property
    def history(self) -> list[Row]:
        return self.rows[1:]

    @property
    def labels(self) -> list[Any] | None:
        """The label that each class stands for, if Esper numbered them."""
        return self.metadata.get("labels")

    def export(self, path: str | Path) -> None:
        """Write a `.pt2` or `.onnx` file that runs without Esper, at any batch size."""
        if self.example is None:
            raise EsperError("The loss never called the whole model once, so its inputs are unknown. Use `save`.")
        metadata = {"format": _EXPORT_FORMAT, "seeds": self.seeds, **self.metadata}
        export.export(self.model, self.example, Path(path).expanduser(), metadata)

    def save(self, folder: str | Path) -> None:
        """Write `plan.json` and `weights.safetensors`, for `esper.rebuild`."""
        saving.save(self.model, self.plan, self.sites, Path(folder).expanduser(), self.labels)

    def report(self, path: str | Path) -> None:
        """Write one HTML file with the verdict, the seeds, the timeline and the learning curves."""
        from esper.reporting.page import write_page  # only now, as plotly is slow to import

        path = Path(path).expanduser()
        write_page([RunFolder(path.resolve().parent, {}, [], self.diagnostics(), self.summary(), {})], path)

    def summary(self) -> dict[str, Any]:
        return {"format": FORMAT, **{name: getattr(self, name) for name in _SUMMARY}, **self.metadata}

    def diagnostics(self) -> dict[str, Any]:
        def column(key: str) -> list[Any]:
            return [row.get(key) for row in self.rows]

        name, grown, twin = self._headline
        slots = [
            {"site": site.name} | {part: column(f"{part}/{site.name}") for part in ("stage", "alpha", "blueprint")}
            for site in self.sites
        ]
        timeline = {"metric": name, "quality": column(grown), "twin": column(twin), "slots": slots}
        losses = {key: column(key) for key in ("loss", "train_loss", "ungrown_loss", "ungrown_train_loss")}
        return {"format": FORMAT, "timeline": timeline, "losses": losses} if self.rows else {"format": FORMAT}

    @property
    def _headline(self) -> tuple[str, str, str]:
        """The figure that users judge by, and its keys for the grown model and the twin."""
        return ("loss", "loss", "ungrown_loss") if self.metric == FALL_IN_LOSS else (self.metric, "quality", "ungrown")

    def _shown(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.2f}" if self.metric == "accuracy" else f"{value:{sign}.4g}"

    @property
    def verdict(self) -> str:
        """One sentence on whether growth helped."""
        name, key, twin_key = self._headline
        direction = 1 if self.higher_is_better and key == "quality" else -1
        ours, twin = getattr(self, key), getattr(self, twin_key)
        reached = f"validation {name} {self._shown(ours)}"

        def against(grown: float, ungrown: float, added: int) -> str:
            return (
                f"validation {name} {self._shown(grown)} with {added / self.host_params:.1%} more parameters, against "
                f"{self._shown(ungrown)} for the same model trained without it ({self._shown(grown - ungrown, '+')})"
            )

        if self.seeds and twin is not None:
            helped = "helped" if direction * (ours - twin) > 0 else "did not help"
            return f"Growth {helped}: {against(ours, twin, self.added_params)}."
        if self.seeds:
            kept = "1 seed that pays its" if len(self.seeds) == 1 else f"{len(self.seeds)} seeds that pay their"
            return f"Growth kept {kept} rent, for {reached}; no ungrown twin was trained to compare it with."
        if not self.step:
            return f"Growth did not help, nor did training: your model comes back as it was, with {reached}."
        tried = [row for row in self.rows if row["seeds"]]
        if tried and twin is not None:
            best = max(tried, key=lambda row: row["score"])
            twins = direction * max(direction * row[twin_key] for row in self.rows)
            enough = " enough to pay its rent" if direction * (best[key] - twins) > 0 else ""
            figures = against(best[key], twins, best["added_params"])
            return f"Growth did not help{enough}, so the model comes back ungrown: at best, {figures}."
        reason = "no seed paid its rent" if tried else "no seed was blended in"
        return f"Growth did not help: {reason}, and the ungrown model has {reached}."

    def __str__(self) -> str:
        console = Console(markup=False, highlight=False, color_system=None, emoji=False, width=110)
        table = Table("site", "blueprint", "blend", "alpha", "contribution", "parameters", box=None)
        for seed in self.seeds:
            numbers = (f"{seed['alpha']:.2f}", f"{seed['contribution']:+.2f}", f"{seed['parameters']:,}")
            table.add_row(seed["site"], seed["blueprint"], seed["blend"], *numbers)
        with console.capture() as text:
            console.print(
                table if self.seeds else f"No seed was kept at {', '.join(site.name for site in self.sites)}."
            )
        lines = [self.verdict, text.get().strip("\n")]
        lines += [
            f"Parameters: {self.host_params:,} + {self.added_params:,} ({self.added_params / self.host_params:.1%})"
        ]
        if self.metric != FALL_IN_LOSS:
            before, after = self._shown(self.quality_before), self._shown(self.quality)
            lines += [f"Validation {self.metric}: {before} before, {after} after"]
        lines += [f"Validation loss ({self.loss_average}): {self.loss_before:.4g} before, {self.loss:.4g} after"]
        if self.step and self.rows:
            lines += [f"The model is from step {self.step} of {len(self.history)}."]
        if self.rollbacks:
            lines += [f"Training diverged and was rolled back {self.rollbacks} time(s); try a lower learning rate."]
        return "\n".join(lines)
