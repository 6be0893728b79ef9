"""How good the critic is, on its own values and targets."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


def _standardized(values: Tensor) -> Tensor:
    """Zero for constant values, whose mean may differ from them by a rounding error."""
    centred = values - values.mean()
    return torch.where(values.max() > values.min(), centred / centred.square().mean().sqrt(), 0)


class ValueDiagnostics(Metric):
    """Population moments; all zero without data."""

    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def update(self, value: Tensor, target: Tensor, td_error: Tensor) -> None:
        self.rows.append(torch.stack([value, target, td_error], -1).view(-1, 3).double())

    def compute(self) -> dict[str, Tensor]:
        rows = dim_zero_cat(self.rows) if len(self.rows) else torch.zeros(0, 3)
        value, target, td_error = (rows if len(rows) else rows.new_zeros(1, 3)).T
        return {
            "v_return_correlation": (_standardized(value) * _standardized(target)).mean(),
            "td_error_mean": td_error.mean(),
            "td_error_std": td_error.std(correction=0),
            "bellman_error": td_error.square().mean(),
            "return_p10": target.quantile(0.1),
            "return_p50": target.quantile(0.5),
            "return_p90": target.quantile(0.9),
            "return_variance": target.var(correction=0),
            "return_skewness": _standardized(target).pow(3).mean(),
        }


class ValueMetrics(Callback):
    def __init__(self) -> None:
        self.metric = ValueDiagnostics()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        estimates = outputs["estimates"]
        self.metric.reset()
        self.metric.update(estimates.value, estimates.target, estimates.td_error)
        module.metrics |= {f"value/{name}": value.item() for name, value in self.metric.compute().items()}
