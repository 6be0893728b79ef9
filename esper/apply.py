"""Grow one model and export it: `python -m esper.apply task=custom task.data.path=FILE.npz`."""

import hydra
from omegaconf import DictConfig

from esper.cli import Job, launch
from esper.config import CONF_DIR, ApplyConfig, validate


@hydra.main(str(CONF_DIR), "apply", version_base="1.3")
def main(raw: DictConfig) -> None:
    config, job = validate(ApplyConfig, raw), Job.current()
    from esper.application import apply

    apply(config, job)


if __name__ == "__main__":
    launch(main)
