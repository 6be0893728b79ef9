"""Tune a control for `esper.evaluate`: `python -m esper.tune control=fixed`."""

import hydra
from omegaconf import DictConfig

from esper.cli.launching import launch, start
from esper.common.settings import CONF_DIR
from esper.config.schema import TuneConfig


@hydra.main(str(CONF_DIR), "tune", version_base="1.3")
def main(raw: DictConfig) -> None:
    start(raw, TuneConfig, "esper.analysis.controls:tune")


if __name__ == "__main__":
    launch(main)
