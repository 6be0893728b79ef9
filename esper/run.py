"""Train Tamiyo: `python -m esper.run slots=three reward=contribution`."""

import hydra
from omegaconf import DictConfig

from esper.cli import Job, launch
from esper.config import CONF_DIR, RunConfig, validate


@hydra.main(str(CONF_DIR), "run", version_base="1.3")
def main(raw: DictConfig) -> float:
    config = validate(RunConfig, raw)
    job = Job.current(config.resume)
    from esper.training.launch import run  # only now, since torch takes seconds to import

    return run(config, job)


if __name__ == "__main__":
    launch(main)
