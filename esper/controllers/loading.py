"""From a name or a file to a controller."""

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
from esper.growth.catalog import Catalog
from esper.growth.sites import Kind, Role

SHIPPED_POLICY = Path(__file__).with_name("tamiyo.safetensors")
# The kinds of site where it beat the heuristic on a task that it never trained on; see docs/results.md.
_POLICY_WINS = {Kind.FEATURE_MAP}


def _suits_the_policy(catalog: Catalog) -> bool:
    """Not if a slot or a blueprint that it never met is on offer."""
    if not all(site.kind in _POLICY_WINS and site.role is Role.FEATURES for site in catalog.sites):
        return False
    known = _spec_of("tamiyo").blueprints
    offered = {name for name, fits in zip(catalog.names, catalog.fits.any(0), strict=True) if fits}
    return offered <= set(known)


def may_read_sensors(controller: Controller) -> bool:
    return type(controller) not in (NoGrowth, Random, Heuristics, FixedSchedules)  # a subclass may


def roles_known_to(controller: object) -> set[Role]:
    """A policy knows the slots that it was trained with, and any other controller knows all."""
    if controller != "tamiyo" and not (isinstance(controller, str | Path) and Path(controller).suffix):
        return set(Role)
    return set(map(Role, _spec_of(controller).roles))


def policy_file(name: str | Path) -> Path:
    return SHIPPED_POLICY if str(name) == "tamiyo" else Path(name).expanduser()


def _spec_of(name: str | Path) -> PolicySpec:
    return PolicySpec(**read_checkpoint(policy_file(name))["esper"]["policy"])


def controller_named(name: str | Path | None, catalog: Catalog, greedy: bool = True) -> Controller:
    """An option of the `controller` group, or the path of a policy. None picks by the kinds of site."""
    names = [path.stem for path in (CONF_DIR / "controller").glob("*.yaml")]
    if name is None:
        name = "tamiyo" if _suits_the_policy(catalog) else "heuristic"
    if name in names and name != "tamiyo":
        settings = dict(read_conf(f"controller/{name}"))
        controller: Controller = resolve_name(settings.pop("_target_"))(**settings)
        return controller
    if name != "tamiyo" and not Path(name).suffix:
        raise unknown("controller", str(name), names)
    return PolicyController(load_policy(policy_file(name)), greedy)
