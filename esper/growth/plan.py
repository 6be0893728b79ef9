"""A growth plan names the seeds of a grown model."""

from typing import Annotated

from pydantic import Field

from esper.common.settings import BlendName, Section, SeedLr


class PlannedSeed(Section):
    site: str
    blueprint: str
    blend: BlendName = "add"
    alpha: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed_lr: SeedLr = 1


Plan = list[PlannedSeed]
