"""The types and limits of the settings that concern growth itself. The values live in `conf/`."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Share = Annotated[float, Field(ge=0, le=1)]
BlendName = Literal["add", "multiply", "gate"]
Dwell = Literal[1, 1.5, 2]  # type: ignore[valid-type]
SeedLr = Literal[0.5, 1, 2]  # type: ignore[valid-type]
AlphaTarget = Literal[0.5, 0.7, 1]  # type: ignore[valid-type]
Tempo = Literal[3, 5, 8]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LifecycleConfig(Section):
    min_stay: PositiveInt
    min_gradient_health: Share
    vanishing_norm: NonNegativeFloat
    exploding_norm: PositiveFloat
    unstable_fit: float
    fade_steps: PositiveInt
    embargo_steps: PositiveInt
    ramp: Literal["linear", "sigmoid", "cosine"]


class Heads(Section):
    """A head is open while its value is null; a value turns it off."""

    blend: BlendName | None
    dwell: Dwell | None
    seed_lr: SeedLr | None
    alpha_target: AlphaTarget | None
    tempo: Tempo | None


class ActionsConfig(Heads):
    blueprints: Annotated[list[str], Field(min_length=1)] | None


class PolicyConfig(Section):
    encoder_size: PositiveInt
    lstm_size: PositiveInt
    ignore_features: list[str]
    heads: Heads
    greedy: bool


class SeedRules(Section):
    seed_grad_clip: PositiveFloat
    isolation: Literal["full", "partial", "none"]
    output_penalty: PositiveFloat
    governor_factor: Annotated[float, Field(gt=1)]
    lifecycle: LifecycleConfig


class GrowthSettings(SeedRules):
    """All that growing needs to know, whoever runs the training."""

    steps: PositiveInt
    seed_lr: PositiveFloat
    rent: NonNegativeFloat
    gamma: float  # how fast the policy's features forget a measurement
    actions: ActionsConfig


def describe(error: ValidationError) -> str:
    """One line for each setting that is wrong."""
    lines = []
    for problem in error.errors():
        # pydantic also names the member of a union that it tried, which is no part of the key.
        key = ".".join(str(part) for part in problem["loc"] if str(part).replace("_", "").isalnum())
        if problem["type"] == "value_error":
            lines.append(str(problem["ctx"]["error"]))
        elif problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            lines.append(f"{key} is not a setting; check its spelling")
        elif problem["type"] == "missing":
            lines.append(f"{key} is missing")
        else:
            lines.append(f"{key}={problem['input']!r}: {problem['msg']}")
    return "\n".join(lines)


@cache
def read_conf(name: str) -> dict[str, Any]:
    """One of Esper's own files in `conf/`, over the siblings that it extends, for callers that do without Hydra."""
    path = CONF_DIR / f"{name}.yaml"
    own: dict[str, Any] = yaml.safe_load(path.read_bytes())
    bases = [read_conf(str(Path(name).with_name(base))) for base in own.pop("defaults", []) if base != "_self_"]
    return {key: value for values in (*bases, own) for key, value in values.items()}
