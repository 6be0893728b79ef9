"""The types and limits of the commands' settings. The values live in `conf/`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from esper.common.settings import ActionsConfig, GrowthSettings, PolicyConfig, Section, SeedRules, Share

if TYPE_CHECKING:  # a config is checked before torch is imported
    from torch import Tensor

Target = dict[str, Any]  # `_target_` and its arguments


class DataConfig(Section):
    path: Annotated[Path, AfterValidator(Path.expanduser)] | None
    dataset: Target
    channels: Literal["first", "last", "none"] | None
    labels: Literal["classes", "quantity"] | None
    fold: Literal[0, 1, 2] | None


class TaskConfig(Section):
    name: str
    loader: str
    data: DataConfig
    host: Target
    sites: list[str] | None
    optimizer: Target
    seed_lr: PositiveFloat
    schedule: Literal["constant", "cosine"]
    warmup: Annotated[float, Field(ge=0, lt=1)]
    judged_by: Literal["accuracy", "loss"]

    @model_validator(mode="after")
    def _has_folds(self) -> Self:
        if self.data.fold is not None and self.name != "suite":
            raise ValueError(f"only task=suite has folds, so task.data.fold means nothing for {self.name}")
        return self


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
    settings: dict[str, Any]

    def rent_for(self, parameters: "Tensor", flops: "Tensor") -> "Tensor":
        """In points. Both are what was added, as a share of the ungrown host's."""
        return self.rent * parameters + self.flops_rent * flops


class EnvConfig(SeedRules):
    num_envs: PositiveInt
    group_size: PositiveInt
    episode_length: PositiveInt
    batches_per_step: PositiveInt | None
    batch_size: Annotated[int, Field(ge=2)]
    validation_examples: PositiveInt | None
    engine: Literal["auto", "compiled", "fused", "loop"]
    workers: PositiveInt | Literal["auto"]
    precision: Literal["auto", "float32", "bfloat16"]
    device: str
    param_budget: NonNegativeInt | None
    freeze_host: bool
    host_grad_clip: PositiveFloat | None

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_envs % self.group_size:
            raise ValueError(
                f"env.group_size ({self.group_size}) must divide env.num_envs ({self.num_envs}); change either"
            )
        return self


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
    early_entropy_coef: NonNegativeFloat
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

    @property
    def growth(self) -> GrowthSettings:
        return GrowthSettings(
            **self.env.model_dump(include=set(SeedRules.model_fields)),
            steps=self.env.episode_length,
            seed_lr=self.task.seed_lr,
            rent=self.reward.rent,
            gamma=self.ppo.gamma,
            actions=self.actions,
        )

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
    start_from: Path | None

    @model_validator(mode="after")
    def _whole_groups_for_each_rank(self) -> Self:
        ranks, groups = self.trainer.ranks, self.env.num_envs // self.env.group_size
        if groups % ranks:
            raise ValueError(f"{ranks} ranks cannot share {groups} groups of envs evenly; change env.num_envs")
        return self

    @model_validator(mode="after")
    def _learns_to_the_end(self) -> Self:
        if (annealed := self.ppo.anneal_rollouts) is not None and self.trainer.max_epochs > annealed:
            raise ValueError(
                f"the learning rate reaches 0 after ppo.anneal_rollouts={annealed}, so the rest of "
                f"trainer.max_epochs={self.trainer.max_epochs} would learn nothing; raise the first to match"
            )
        return self


class ApplyConfig(RunConfig):
    checkpoint: Path | None

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if (name := self.task.name) in ("suite", "puzzles"):
            raise ValueError(f"esper.apply grows one model, and task={name} has many; use esper.run or esper.evaluate")
        return self


class TuneConfig(RunConfig):
    episodes: Annotated[int, Field(ge=64)]
    control: Literal["fixed", "heuristic", "plateau"]


ControlName = Literal[
    "none", "random", "plateau", "heuristic", "fixed", "largest", "static", "search", "wider", "matched", "width_sweep"
]


class EvaluateConfig(RunConfig):
    checkpoint: Path | Annotated[list[Path], Field(min_length=1)] | None
    instances: Annotated[int, Field(ge=2)]
    pool: Literal["held_out", "validation"]
    controls: list[ControlName] | None
    tuned_dir: Path | None

    def without_fold(self, fold: int | None) -> Self:
        task = self.task.model_copy(update={"data": self.task.data.model_copy(update={"fold": fold})})
        return self.model_copy(update={"task": task})


class LeversConfig(RunConfig):
    instances: Annotated[int, Field(ge=20)]
