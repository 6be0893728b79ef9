"""The options that concern growth, which `Grower`, `GrowthCallback` and `grow` all take."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    field_validator,
)

from esper.common.errors import EsperError
from esper.common.settings import GrowthSettings, Section, SeedRules, describe, read_conf
from esper.controllers.base import Controller

DEFAULTS = read_conf("grow")
MAX_STEPS = 100_000
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
M = TypeVar("M", bound=BaseModel)


class Options(Section):
    steps: Steps = DEFAULTS["steps"]
    controller: Any = None
    slots: Annotated[int, Field(ge=1, le=64)] | Annotated[Names, Field(min_length=1)] | None = None
    blueprints: Annotated[Names, Field(min_length=1)] | None = None
    param_budget: NonNegativeInt | None = None
    seed_lr: PositiveFloat = DEFAULTS["seed_lr"]
    rent: NonNegativeFloat = read_conf("reward/contribution")["rent"]
    metric: Any = None
    seed: NonNegativeInt = 0

    @field_validator("controller")
    @classmethod
    def _is_a_controller(cls, value: Any) -> Any:
        if isinstance(value, type) or not isinstance(value, str | Path | Controller):
            raise ValueError(f"controller={value!r}: give a name, a path, or an object with `reset` and `act`")
        return value

    @property
    def settings(self) -> GrowthSettings:
        rules = {name: read_conf("env/default")[name] for name in SeedRules.model_fields}
        own = self.model_dump(include={"steps", "seed_lr", "rent"})
        gamma, actions = read_conf("ppo/default")["gamma"], read_conf("actions/all")
        return GrowthSettings.model_validate(rules | own | {"gamma": gamma, "actions": actions})


def parsed(schema: type[M], given: dict[str, Any]) -> M:
    """An option left at None takes its default."""
    try:
        return schema.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise EsperError(f"Bad option: {describe(error)}") from None
