"""Esper grows a neural network while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from esper.cli.api import grow
    from esper.common.errors import EsperError
    from esper.config.loading import load_config
    from esper.env.vector import GrowthEnv
    from esper.growth.blueprints import register_blueprint
    from esper.growth.export import rebuild
    from esper.growth.layers import zeroed
    from esper.growth.sites import Kind, Mixing, Site
    from esper.user.result import Result

__all__ = [
    "EsperError",
    "GrowthEnv",
    "Kind",
    "Mixing",
    "Result",
    "Site",
    "grow",
    "load_config",
    "rebuild",
    "register_blueprint",
    "zeroed",
]

# Imported on first use: every command imports this package, and `--help` should not wait for torch.
_HOMES = {
    "cli.api": ["grow"],
    "config.loading": ["load_config"],
    "env.vector": ["GrowthEnv"],
    "common.errors": ["EsperError"],
    "growth.blueprints": ["register_blueprint"],
    "growth.export": ["rebuild"],
    "growth.layers": ["zeroed"],
    "growth.sites": ["Kind", "Mixing", "Site"],
    "user.result": ["Result"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"esper.{module}"), name)
    raise AttributeError(f"module 'esper' has no attribute {name!r}")
