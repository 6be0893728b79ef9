"""What became of the seeds in some episodes: outcome counts, and one episode's timeline."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from esper.env.episodes import Moment
from esper.growth.catalog import Catalog
from esper.lifecycle.actions import CHOICES
from esper.lifecycle.state import Stage

# "lever|value|context" to [germinated, fossilized, pruned, measured, summed contribution]
Tally = dict[str, list[float]]


def _lives(history: Moment, catalogs: Sequence[Catalog]) -> Iterator[tuple[str, list[float]]]:
    """`history` is `[env, step]`. A seed is judged at its last moment before any pruning."""
    wanted = history.state.active & ~history.state.fading
    last = wanted & ~F.pad(wanted[:, 1:], (0, 0, 0, 1))
    envs, step, slots = last.nonzero().T
    seed = history.state[last]
    pruned, contribution = step < wanted.shape[1] - 1, history.standing.contribution[last]
    counts = torch.stack(
        [torch.ones_like(pruned), seed.stage == Stage.FOSSILIZED, pruned, seed.measured, contribution], 1
    )
    columns = (envs, slots, seed.blueprint, seed.blend, seed.dwell, seed.seed_lr, seed.tempo, counts)
    for env, slot, blueprint, blend, dwell, seed_lr, tempo, row in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        name = catalogs[env].names[blueprint]
        keys = [f"blueprint|{name}|{catalogs[env].sites[slot].name}", f"blend|{CHOICES['blend'][blend]}|"]
        keys += [f"dwell|{dwell:g}|", f"seed_lr|{seed_lr:g}|", *([f"tempo|{tempo:g}|{name}"] if tempo else [])]
        yield from ((key, row) for key in keys)


def add_counts(tally: Tally, counts: Sequence[tuple[str, list[float]]]) -> None:
    for key, row in counts:
        tally[key] = [old + new for old, new in zip(tally.get(key, [0] * len(row)), row, strict=True)]


def count_outcomes(history: Moment, catalogs: Sequence[Catalog]) -> Tally:
    tally: Tally = {}
    add_counts(tally, list(_lives(history, catalogs)))
    return tally


def outcome_table(tally: Tally) -> list[dict[str, Any]]:
    return [
        dict(zip(("lever", "value", "context"), key.split("|", 2), strict=True))
        | {"germinated": int(born), "fossilized": int(kept), "pruned": int(pruned)}
        | {"contribution": total / measured if measured else None}
        for key, (born, kept, pruned, measured, total) in sorted(tally.items())
    ]


def timeline(episode: Moment, twin: Moment, catalog: Catalog) -> dict[str, Any]:
    """Both are one env's `[step]` history."""
    return {
        "quality": episode.standing.quality.tolist(),
        "twin": twin.standing.quality.tolist(),
        "slots": [
            {
                "site": site.name,
                "stage": [Stage(stage).name for stage in episode.state.stage[:, slot].tolist()],
                "alpha": episode.state.alpha[:, slot].tolist(),
                "blueprint": [catalog.names[i] if i >= 0 else None for i in episode.state.blueprint[:, slot].tolist()],
            }
            for slot, site in enumerate(catalog.sites)
        ],
    }
