"""Test whether each action head is worth learning: `python -m esper.levers`."""

import hydra
from omegaconf import DictConfig

from esper.cli.launching import launch, start
from esper.common.settings import CONF_DIR
from esper.config.schema import LeversConfig


@hydra.main(str(CONF_DIR), "levers", version_base="1.3")
def main(raw: DictConfig) -> None:
    start(raw, LeversConfig, "esper.analysis.lever_tests:levers")


if __name__ == "__main__":
    launch(main)
