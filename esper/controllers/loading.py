"""From a name or a file to a controller."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from esper.common.errors import unknown
from esper.common.settings import CONF_DIR, read_conf
from esper.controllers.base import Controller
from esper.controllers.heuristic import Heuristics
from esper.controllers.policy_files import load_policy, read_checkpoint
from esper.controllers.schedule import FixedSchedules
from esper.controllers.simple import NoGrowth, Random
from esper.controllers.tamiyo import PolicyController, PolicySpec
from esper.growth.sites import Role

SHIPPED_POLICY = Path(__file__).with_name("tamiyo.safetensors")


def default_controller(blueprints: Iterable[str], is_frozen: bool) -> str:
    """The policy beats the heuristic on every kind of host, but never met a frozen one or a blueprint of the user's."""
    return "tamiyo" if not is_frozen and set(blueprints) <= set(_shipped_spec().blueprints) else "heuristic"


def may_read_sensors(controller: Controller) -> bool:
    return type(controller) not in (NoGrowth, Random, Heuristics, FixedSchedules)  # a subclass may


def roles_known_to(controller: object) -> set[Role]:
    """A policy knows the slots that it was trained with, and any other controller knows all."""
    if controller == "tamiyo":
        return set(map(Role, _shipped_spec().roles))
    if isinstance(controller, str | Path) and Path(controller).suffix:
        return set(map(Role, _spec_of(controller).roles))
    return set(Role)


def policy_file(name: str | Path) -> Path:
    return SHIPPED_POLICY if str(name) == "tamiyo" else Path(name).expanduser()


def _spec_of(name: str | Path) -> PolicySpec:
    return PolicySpec(**read_checkpoint(policy_file(name))["esper"]["policy"])


@cache
def _shipped_spec() -> PolicySpec:
    return _spec_of("tamiyo")


def controller_named(name: str | Path, greedy: bool = True) -> Controller:
    """An option of the `controller` group, or the path of a policy."""
    names = [path.stem for path in (CONF_DIR / "controller").glob("*.yaml")]
    if name in names and name != "tamiyo":
        settings = dict(read_conf(f"controller/{name}"))
        controller: Controller = resolve_name(settings.pop("_target_"))(**settings)
        return controller
    if name != "tamiyo" and not Path(name).suffix:
        raise unknown("controller", str(name), names)
    return PolicyController(load_policy(policy_file(name)), greedy)
