"""From a name, a file or a config to a controller."""

from pathlib import Path

from esper.config import CONF_DIR, build, compose, load_config
from esper.controllers.base import Controller
from esper.controllers.policy_files import load_policy
from esper.controllers.tamiyo import PolicyController
from esper.env.vector import GrowthEnv
from esper.errors import EsperError, unknown


def controller_named(name: str | Path | None, env: GrowthEnv) -> Controller:
    """An option of the `controller` group, or the path of a policy. None picks the default for the env's sites."""
    names = [path.stem for path in (CONF_DIR / "controller").glob("*.yaml")]
    if name is None:
        name = "heuristic"
    if name not in names:
        if not Path(name).suffix:
            raise unknown("controller", str(name), names)
        return PolicyController(load_policy(name), env.config.policy.greedy)
    if name == "tamiyo":
        raise EsperError("Give the path of a checkpoint.")
    controller: Controller = build("controller", load_config(f"controller={name}").controller)
    return controller
