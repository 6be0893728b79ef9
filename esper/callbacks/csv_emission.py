"""`metrics.csv`: a row for each rollout."""

import csv
import math
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from esper.errors import EsperError


class CsvEmission(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        try:
            with self.path.open("a", newline="") as file:
                writer = csv.writer(file)
                if file.tell() == 0:
                    writer.writerow(module.metrics)
                writer.writerow("" if math.isnan(value) else value for value in module.metrics.values())
        except OSError as error:
            raise EsperError(f"Could not write {self.path}: {error.strerror}.") from error
