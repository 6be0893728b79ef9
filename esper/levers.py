"""Test whether each action head is worth learning: `python -m esper.levers`."""

import hydra
from omegaconf import DictConfig

from esper.cli import Job, launch
from esper.config import CONF_DIR, LeversConfig, validate


@hydra.main(str(CONF_DIR), "levers", version_base="1.3")
def main(raw: DictConfig) -> None:
    config, job = validate(LeversConfig, raw), Job.current()
    from esper.analysis.lever_tests import levers

    levers(config, job)


if __name__ == "__main__":
    launch(main)
