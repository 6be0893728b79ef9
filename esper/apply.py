"""Grow one model and export it: `python -m esper.apply task=custom task.data.path=FILE.npz`."""

import hydra
from omegaconf import DictConfig

from esper.cli.launching import launch, start
from esper.common.settings import CONF_DIR
from esper.config.schema import ApplyConfig


@hydra.main(str(CONF_DIR), "apply", version_base="1.3")
def main(raw: DictConfig) -> None:
    start(raw, ApplyConfig, "esper.cli.application:apply")


if __name__ == "__main__":
    launch(main)
