"""The types and limits of every setting. The values live in `conf/`.

Nothing here imports torch, so `--help` and a bad config answer at once.
"""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from esper.errors import EsperError

_PACKAGE = Path(__file__).resolve().parent
# Inside the package in a wheel, beside it in a checkout.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Share = Annotated[float, Field(ge=0, le=1)]
Target = dict[str, Any]  # `_target_` and its arguments
BlendName = Literal["add", "multiply", "gate"]
Dwell = Literal[1, 1.5, 2]  # type: ignore[valid-type]
SeedLr = Literal[0.5, 1, 2]  # type: ignore[valid-type]
AlphaTarget = Literal[0.5, 0.7, 1]  # type: ignore[valid-type]
Tempo = Literal[3, 5, 8]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    path: Annotated[Path, AfterValidator(Path.expanduser)] | None
    dataset: Target
    channels: Literal["first", "last", "none"] | None


class TaskConfig(Section):
    name: str
    loader: str
    data: DataConfig
    host: Target
    sites: list[str] | None
    optimizer: Target
    seed_lr: PositiveFloat


class SlotsConfig(Section):
    count: Annotated[int, Field(ge=1, le=64)]
    names: Annotated[list[str], Field(min_length=1)] | None
    at_most: bool


class RewardConfig(Section):
    function: str
    shaping: NonNegativeFloat
    rent: NonNegativeFloat
    flops_rent: NonNegativeFloat
    rollback_penalty: NonNegativeFloat


class LifecycleConfig(Section):
    min_stay: PositiveInt
    min_gradient_health: Share
    vanishing_norm: NonNegativeFloat
    exploding_norm: PositiveFloat
    unstable_fit: float
    fade_steps: PositiveInt
    embargo_steps: PositiveInt
    ramp: Literal["linear", "sigmoid", "cosine"]


class EnvConfig(Section):
    num_envs: PositiveInt
    group_size: PositiveInt
    episode_length: PositiveInt
    batches_per_step: PositiveInt | None
    batch_size: Annotated[int, Field(ge=2)]
    validation_examples: PositiveInt | None
    engine: Literal["auto", "fused", "loop"]
    workers: PositiveInt | Literal["auto"]
    precision: Literal["auto", "float32", "bfloat16"]
    device: str
    param_budget: NonNegativeInt | None
    freeze_host: bool
    host_grad_clip: PositiveFloat | None
    seed_grad_clip: PositiveFloat
    isolation: Literal["full", "partial", "none"]
    output_penalty: PositiveFloat
    governor_factor: Annotated[float, Field(gt=1)]
    lifecycle: LifecycleConfig

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_envs % self.group_size:
            raise ValueError(
                f"env.group_size ({self.group_size}) must divide env.num_envs ({self.num_envs}); change either"
            )
        return self


class ActionsConfig(Section):
    """A head is learned while its value is null; a value turns it off."""

    blueprints: Annotated[list[str], Field(min_length=1)] | None
    blend: BlendName | None
    dwell: Dwell | None
    seed_lr: SeedLr | None
    alpha_target: AlphaTarget | None
    tempo: Tempo | None


class PolicyConfig(Section):
    encoder_size: PositiveInt
    lstm_size: PositiveInt
    ignore_features: list[str]
    greedy: bool


class PPOConfig(Section):
    gamma: Annotated[float, Field(gt=0, le=1)]
    gae_lambda: Share
    clip: PositiveFloat
    lr: PositiveFloat
    anneal_rollouts: PositiveInt | None
    epochs: PositiveInt
    minibatches: PositiveInt
    target_kl: PositiveFloat
    value_coef: NonNegativeFloat
    entropy_coef: NonNegativeFloat
    max_grad_norm: PositiveFloat


class TrainerConfig(Section):
    max_epochs: PositiveInt
    accelerator: str
    devices: PositiveInt
    num_nodes: PositiveInt

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


class LoggerConfig(Section):
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    save_checkpoint: bool


class GrowthConfig(Section):
    """All that an env needs; every command extends it."""

    seed: NonNegativeInt
    imports: list[str]
    task: TaskConfig
    slots: SlotsConfig
    reward: RewardConfig
    env: EnvConfig
    actions: ActionsConfig
    ppo: PPOConfig  # the env's shaping discounts by ppo.gamma
    policy: PolicyConfig
    trainer: TrainerConfig

    @model_validator(mode="after")
    def _enough_sites(self) -> Self:
        if self.task.sites is not None and self.slots.names is None and self.slots.count > len(self.task.sites):
            raise ValueError(
                f"slots.count is {self.slots.count}, but the {self.task.name} host has "
                f"{len(self.task.sites)} sites; lower it, or name modules in slots.names"
            )
        return self


class RunConfig(GrowthConfig):
    controller: Target  # empty for a new Tamiyo
    callbacks: dict[str, Target | None]
    logger: LoggerConfig
    summary_instances: Annotated[int, Field(ge=2)]
    mix: list[str]
    resume: Path | None

    @model_validator(mode="after")
    def _whole_groups_for_each_rank(self) -> Self:
        ranks, groups = self.trainer.ranks, self.env.num_envs // self.env.group_size
        if groups % ranks:
            raise ValueError(f"{ranks} ranks cannot share {groups} groups of envs evenly; change env.num_envs")
        return self


class ApplyConfig(RunConfig):
    checkpoint: Path | None


class TuneConfig(RunConfig):
    episodes: Annotated[int, Field(ge=64)]
    control: Literal["fixed", "heuristic"]


ControlName = Literal["none", "random", "plateau", "heuristic", "fixed", "largest", "static", "search"]


class EvaluateConfig(RunConfig):
    checkpoint: Path | Annotated[list[Path], Field(min_length=1)] | None
    instances: Annotated[int, Field(ge=2)]
    pool: Literal["held_out", "validation"]
    controls: list[ControlName]
    tuned_dir: Path | None


class LeversConfig(RunConfig):
    instances: Annotated[int, Field(ge=20)]


S = TypeVar("S", bound=BaseModel)


def describe(error: ValidationError) -> str:
    """One line for each setting that is wrong."""
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "value_error":
            lines.append(str(problem["ctx"]["error"]))
        elif problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            lines.append(f"{key} is not a setting; check its spelling")
        elif problem["type"] == "missing":
            lines.append(f"{key} is missing")
        else:
            lines.append(f"{key}={problem['input']!r}: {problem['msg']}")
    return "\n".join(lines)


def validate(schema: type[S], raw: DictConfig | dict[str, Any]) -> S:
    try:
        plain = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True) if isinstance(raw, DictConfig) else raw
        return schema.model_validate(plain)
    except OmegaConfBaseException as error:
        raise EsperError(f"Bad config: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        raise EsperError(f"Bad config: {describe(error)}") from None


@lru_cache  # composing takes a tenth of a second, which a short `grow` would notice
def compose(name: str, *overrides: str) -> DictConfig:
    # `hydra.compose` needs Hydra's global instance, which a caller's own Hydra app may hold.
    loader = ConfigLoaderImpl(create_config_search_path(str(CONF_DIR)))
    raw = loader.load_configuration(name, list(overrides), RunMode.RUN, from_shell=False)
    OmegaConf.set_struct(raw, False)
    del raw["hydra"]
    OmegaConf.set_readonly(raw, True)
    return raw


def load_config(*overrides: str) -> RunConfig:
    """The config that `python -m esper.run` would use with these overrides."""
    return validate(RunConfig, compose("run", *overrides))


def build(key: str, target: Target, **arguments: Any) -> Any:
    """Instantiate the `_target_` found under `key`."""
    if "_target_" not in target:
        raise EsperError(f"Bad config: {key} needs a _target_.")
    try:
        return instantiate(target, _convert_="all", **arguments)
    except InstantiationException as error:
        cause = error.__cause__ or error
        detail = describe(cause) if isinstance(cause, ValidationError) else str(cause).splitlines()[0]
        raise EsperError(f"Bad config under {key}: {detail}") from error
