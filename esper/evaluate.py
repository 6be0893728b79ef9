"""Compare a policy with the controls on held-out instances: `python -m esper.evaluate checkpoint=CKPT`."""

import hydra
from omegaconf import DictConfig

from esper.cli.launching import launch, start
from esper.common.settings import CONF_DIR
from esper.config.schema import EvaluateConfig


@hydra.main(str(CONF_DIR), "evaluate", version_base="1.3")
def main(raw: DictConfig) -> None:
    start(raw, EvaluateConfig, "esper.analysis.evaluation:evaluate")


if __name__ == "__main__":
    launch(main)
