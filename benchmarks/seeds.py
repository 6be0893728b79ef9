"""What the seeds gain against building the host larger, what waiting costs them, and which blueprints win anywhere.

python benchmarks/seeds.py [targets] [timing] [blueprints] [pretrained]

Every run has a fixed schedule and cosine decay. Each side's learning rate is tuned on validation data, and the seeds
share the host's. Finished runs are kept in outputs/benchmarks; delete it to start anew.
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import loky
import torch
from seed_cases import CASES, CaseTask
from torch import Tensor, nn

import esper
from esper.analysis.statistics import paired_lead
from esper.common.files import write_json
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import play
from esper.growth.blueprints import BLUEPRINTS, Blueprint
from esper.growth.layers import activation
from esper.growth.plan import PlannedSeed
from esper.growth.sites import Role, Site
from esper.growth.widening import widening
from esper.lifecycle.actions import CHOICES

T = TypeVar("T")
KEPT = Path("outputs/benchmarks")
RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
TUNING_RUNS, RUNS, SURVEY_RUNS = 2, 5, 3


class Gated(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        hidden = min(max(site.width // 2, 4), 64)
        self.norm = nn.LayerNorm(site.width, elementwise_affine=False)
        self.both, self.out = nn.Linear(site.width, 2 * hidden), esper.zeroed(nn.Linear(hidden, site.width))

    def forward(self, features: Tensor) -> Tensor:
        gate, value = self.both(self.norm(features)).chunk(2, -1)
        return self.out(nn.functional.silu(gate) * value)


class PositionBias(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(site.shape))

    def forward(self, features: Tensor) -> Tensor:
        return self.bias.expand_as(features)


def dilated(site: Site) -> nn.Module:
    conv, hidden = getattr(nn, f"Conv{len(site.positions)}d"), max(site.width // 2, 2)
    return nn.Sequential(
        conv(site.width, hidden, 3, padding=2, dilation=2), activation(), esper.zeroed(conv(hidden, site.width, 1))
    )


def _on(*kinds: str) -> Callable[[Site], bool]:
    return lambda site: site.role is Role.FEATURES and site.kind in kinds


# Candidates that are not part of Esper, and the widening that triples a host.
EXTRA = [
    Blueprint("gated", Gated, _on("vector", "tokens")),
    Blueprint("position_bias", PositionBias, _on("feature_map")),
    Blueprint("dilated", dilated, _on("feature_map")),
    Blueprint("triple", partial(widening, share=2), lambda site: site.role is Role.WIDTH),
]


@dataclass(frozen=True)
class Side:
    case: str
    multiple: float = 1  # of the host's parameters, built in from the start
    blueprint: str | None = None
    sites: tuple[str, ...] = ()  # in the order in which Esper numbers them
    step: int = 0
    dwell: float = 1
    tempo: int | None = 3  # None: blended from the first minibatch on


def kept(function: Callable[..., T]) -> Callable[..., T]:
    """Each result is stored under its arguments, so that an interrupted benchmark goes on."""

    @wraps(function)
    def recalled(*arguments: Any) -> T:
        name = hashlib.sha256(repr(arguments).encode()).hexdigest()[:16]
        if not (path := KEPT / function.__module__ / f"{name}.json").exists():
            write_json(path, function(*arguments))
        return json.loads(path.read_text())

    return recalled


@kept
def run(side: Side, rate: float, pool: str, index: int) -> dict[str, float]:
    """Quality on test data for the held-out pool, and on validation data for the others."""
    case, sites = CASES[side.case], side.sites or (CASES[side.case].site,)
    overrides = (
        *("env.num_envs=1", "env.group_size=1", "env.workers=1", "env.engine=loop", "env.param_budget=1000000"),
        *("task.schedule=cosine", f"task.optimizer.lr={rate}", f"task.seed_lr={rate}", "env.validation_examples=64"),
        *(f"env.batches_per_step={case.batches_per_step}", f"env.batch_size={case.batch_size}"),
        *(f"slots.names=[{','.join(sites)}]", f"actions.blueprints=[{side.blueprint or 'norm'}]"),
    )
    config, slots = esper.load_config(*overrides), range(len(side.sites))
    options = {"blueprint": side.blueprint, "step": side.step, "dwell": side.dwell, "tempo": side.tempo}
    schedule = [Planting.model_construct(slot=slot, **options) for slot in slots if side.tempo]
    plan = [PlannedSeed(site=site, blueprint=side.blueprint) for site in side.sites if not side.tempo]
    tempos = (1, 5, 8) if side.tempo == 1 else CHOICES["tempo"]  # no controller has a tempo of 1: it is no ramp at all
    with (
        patch.dict(BLUEPRINTS, {blueprint.name: blueprint for blueprint in EXTRA}),
        patch.dict(CHOICES, tempo=tempos),
        esper.GrowthEnv(config, CaseTask(config, side.case, side.multiple)) as env,
    ):
        episodes = play(env.start(env.instances(pool, [index]), [plan]), FixedSchedules([schedule]))
        quality = episodes.measure_whole("test" if pool == "held_out" else "validation")[1][0, 0].item()
    host, added = int(episodes.facts.parameters), int(episodes.added_parameters)
    return {"quality": quality, "host": host, "added": added, "rent": episodes.rent(episodes.added_parameters).item()}


def runs(side: Side, rate: float, pool: str, count: int, field: str = "quality") -> Tensor:
    return torch.tensor([run(side, rate, pool, index)[field] for index in range(count)], dtype=torch.float64)


def best_rate(quality: Callable[[float], float]) -> float:
    """From 0.02, moves to a better neighbour on the grid until there is none."""
    place = RATES.index(0.02)
    while True:
        near = range(max(place - 1, 0), min(place + 2, len(RATES)))
        best = max(near, key=lambda each: quality(RATES[each]))
        if best == place:
            return RATES[place]
        place = best


def tuned(side: Side) -> float:
    return best_rate(lambda rate: runs(side, rate, "train", TUNING_RUNS).mean().item())


def tested(side: Side) -> dict[str, Any]:
    rate = tuned(side)
    sizes = run(side, rate, "held_out", 0)
    return {"rate": rate, "quality": runs(side, rate, "held_out", RUNS), "size": sizes["host"] + sizes["added"]}


def on_all_cores(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    return list(loky.get_reusable_executor(env={"OMP_NUM_THREADS": "1"}).map(function, *columns))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


WIDENED = [Side(case, 1, "triple", ("width",)) for case in list(CASES)[:4]]
ON_THE_INPUT = [Side("MNIST-1D, MLP", 1, name, ("input",)) for name in ("curve", "input_conv")]
SHORT_CONV = Side("text, transformer", 1, "short_conv", ("embedding", "blocks.0", "blocks.1"))


def targets() -> None:
    grown = [*WIDENED, *ON_THE_INPUT, SHORT_CONV]
    trios = [(Side(side.case), side, Side(side.case, 3 if side in WIDENED else 2)) for side in grown]
    sides = list(dict.fromkeys(side for trio in trios for side in trio))
    results, shares = dict(zip(sides, on_all_cores(tested, sides), strict=True)), []
    row(
        "Host",
        "Seed",
        "Ungrown (rate)",
        "Grown (rate, size)",
        "Built larger (rate, size)",
        "Gain",
        "Lead over built larger",
    )
    for trio in trios:
        plain, ours, larger = (results[side] for side in trio)
        cells = [
            f"{each['quality'].mean():.1f} ({each['rate']}, {each['size'] / plain['size']:.2f} ×)"
            for each in (ours, larger)
        ]
        leads = [paired_lead(ours["quality"] - other["quality"]) for other in (plain, larger)]
        row(
            trio[1].case,
            str(trio[1].blueprint),
            f"{plain['quality'].mean():.1f} ({plain['rate']})",
            *cells,
            *map(str, leads),
        )
        shares += [leads[0].mean / (leads[0].mean - leads[1].mean)] * (trio[1] in WIDENED)
    each = ", ".join(f"{share:.0%}" for share in shares)
    print(f"Widening gets {sum(shares) / len(shares):.0%} of the gain of the host built that wide ({each}).")


def _validated(side: Side, like: Side, count: int) -> Tensor:
    return runs(side, tuned(like), "validation", count)


def timing() -> None:
    """On validation data, at the rate that was tuned for the usual schedule."""
    variants: dict[str, dict[str, Any]] = {
        "blended from the start": {"tempo": None},
        "dwell 1, no ramp": {"tempo": 1},
        "dwell 1, tempo 3": {},
        "dwell 2, tempo 3": {"dwell": 2},
        "dwell 1, tempo 5": {"tempo": 5},
        "dwell 1, tempo 8": {"tempo": 8},
        "dwell 1, tempo 3, planted at step 6": {"step": 6},
    }
    usual = [*WIDENED[:3], ON_THE_INPUT[1]]
    plain = [_validated(Side(side.case), Side(side.case), RUNS) for side in usual]
    row("Gain with", *(side.case for side in usual), "Mean, less that of the first row")
    first = None
    for label, change in variants.items():
        sides = [replace(side, **change) for side in usual]
        gains = torch.stack(on_all_cores(_validated, sides, usual, [RUNS] * len(usual))) - torch.stack(plain)
        first = gains if first is None else first
        row(label, *(f"{gain:+.1f}" for gain in gains.mean(1)), str(paired_lead((gains - first).mean(0))))


def _score_gain(side: Side) -> float | None:
    plain = Side(side.case)
    try:
        gains = _validated(side, plain, SURVEY_RUNS) - _validated(plain, plain, SURVEY_RUNS)
    except esper.EsperError as error:
        if "None of the blueprints" not in str(error):
            raise
        return None
    return gains.mean().item() - run(side, tuned(plain), "validation", 0)["rent"]


def blueprints() -> None:
    """One seed at a time, on validation data, at the ungrown host's rate: the gain in quality, less the rent."""
    on_all_cores(_validated, *[[Side(case) for case in CASES]] * 2, [SURVEY_RUNS] * len(CASES))
    row("Blueprint", *CASES)
    for name in [*BLUEPRINTS, *(blueprint.name for blueprint in EXTRA[:-1])]:
        site = "width" if name.startswith("widen") else "input" if name in ("curve", "input_conv") else None
        sides = [
            Side(label, 1, name, (site or case.site,))
            for label, case in CASES.items()
            if not (site == "input" and "text" in label)
        ]
        gains = dict(zip((side.case for side in sides), on_all_cores(_score_gain, sides[::-1])[::-1], strict=True))
        row(name, *("" if gains.get(case) is None else f"{gains[case]:+.1f}" for case in CASES))


def pretrained() -> None:
    """A timm ResNet and a small BERT, built from their configs, widened and exported."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from helpers import grow
    from models import bert, resnet18

    for build in (resnet18, bert):
        torch.manual_seed(0)
        result = grow(*build(), "widen", slots="width")
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            result.export(path := Path(folder, "grown.pt2"))
            outputs = [result.example.on(each) for each in (result.model, torch.export.load(path).module())]
        gap = (getattr(outputs[0], "logits", outputs[0]) - outputs[1]).abs().max()
        sizes = f"{result.host_params:,} + {result.added_params:,}"
        row(build.__name__, f"{len(result.sites[0].pairs)} pairs", sizes, f"export differs by {gap:.1e}")


if __name__ == "__main__":
    import seeds  # by name, so that the workers import its functions and do not get copies of Esper's registry

    for name in sys.argv[1:] or ("targets", "timing", "blueprints", "pretrained"):
        getattr(seeds, name)()
