"""Compare a policy with the controls on held-out instances: `python -m esper.evaluate checkpoint=CKPT`."""

import hydra
from omegaconf import DictConfig

from esper.cli import Job, launch
from esper.config import CONF_DIR, EvaluateConfig, validate


@hydra.main(str(CONF_DIR), "evaluate", version_base="1.3")
def main(raw: DictConfig) -> None:
    config, job = validate(EvaluateConfig, raw), Job.current()
    from esper.analysis.evaluation import evaluate

    evaluate(config, job)


if __name__ == "__main__":
    launch(main)
