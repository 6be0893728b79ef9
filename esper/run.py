"""Train Tamiyo: `python -m esper.run slots=three reward=contribution`."""

import hydra
from omegaconf import DictConfig

from esper.cli.launching import launch, start
from esper.common.settings import CONF_DIR
from esper.config.schema import RunConfig


@hydra.main(str(CONF_DIR), "run", version_base="1.3")
def main(raw: DictConfig) -> float:
    return start(raw, RunConfig, "esper.training.launch:run")


if __name__ == "__main__":
    launch(main)
