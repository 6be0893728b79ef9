"""Tune a control for `esper.evaluate`: `python -m esper.tune control=fixed`."""

import hydra
from omegaconf import DictConfig

from esper.cli import Job, launch
from esper.config import CONF_DIR, TuneConfig, validate


@hydra.main(str(CONF_DIR), "tune", version_base="1.3")
def main(raw: DictConfig) -> None:
    config, job = validate(TuneConfig, raw), Job.current()
    from esper.analysis.controls import tune

    tune(config, job)


if __name__ == "__main__":
    launch(main)
