"""Esper grows a neural network while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Imported on first use: every command imports this package, and `--help` should not wait for torch.
_HOMES = {
    "common.errors": ["EsperError"],
    "config.loading": ["load_config"],
    "controllers.base": ["Controller", "first_legal"],
    "env.rewards": ["Transition"],
    "env.vector": ["GrowthEnv"],
    "growth.blueprints": ["register_blueprint"],
    "growth.layers": ["zeroed"],
    "growth.observation": ["Observation"],
    "growth.saving": ["rebuild"],
    "growth.sites": ["Kind", "Mixing", "Site"],
    "lifecycle.actions": ["Op"],
    "lifecycle.state": ["Stage"],
    "user.callback": ["GrowthCallback"],
    "user.grow": ["GrowthInterrupted", "grow"],
    "user.grower": ["Grower"],
    "user.result": ["Result"],
}

if TYPE_CHECKING:
    from esper.common.errors import EsperError
    from esper.config.loading import load_config
    from esper.controllers.base import Controller, first_legal
    from esper.env.rewards import Transition
    from esper.env.vector import GrowthEnv
    from esper.growth.blueprints import register_blueprint
    from esper.growth.layers import zeroed
    from esper.growth.observation import Observation
    from esper.growth.saving import rebuild
    from esper.growth.sites import Kind, Mixing, Site
    from esper.lifecycle.actions import Op
    from esper.lifecycle.state import Stage
    from esper.user.callback import GrowthCallback
    from esper.user.grow import GrowthInterrupted, grow
    from esper.user.grower import Grower
    from esper.user.result import Result

__all__ = [
    "Controller",
    "EsperError",
    "Grower",
    "GrowthCallback",
    "GrowthEnv",
    "GrowthInterrupted",
    "Kind",
    "Mixing",
    "Observation",
    "Op",
    "Result",
    "Site",
    "Stage",
    "Transition",
    "first_legal",
    "grow",
    "load_config",
    "rebuild",
    "register_blueprint",
    "zeroed",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"esper.{module}"), name)
    raise AttributeError(f"module 'esper' has no attribute {name!r}")
