"""`esper.grow` with its default slots and controller, against a tuned ungrown host and an equally large one.

python benchmarks/fashion.py

25 steps of 20 minibatches with cosine decay. Each side's learning rate is tuned on validation data, and the seeds share
the host's. Finished runs are kept in outputs/benchmarks.
"""

from functools import partial

import torch
from seed_cases import CASES, splits_of
from seeds import TUNING_RUNS, best_rate, kept, on_all_cores, row
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

import esper
from esper.analysis.setting import digest
from esper.analysis.statistics import paired_lead
from esper.controllers.loading import SHIPPED_POLICY

NAME = "Fashion-MNIST, CNN"
RUNS = 10  # the fewest that get an interval


@kept
def run(shipped: str, controller: str | None, width: int, rate: float, seed: int) -> dict[str, float]:
    """`shipped` is the policy's digest, so that the kept runs of an earlier policy are not taken for its own."""
    train, val, test = (part.take(torch.arange(len(part))) for part in vars(splits_of(NAME)).values())
    torch.manual_seed(seed)
    result = esper.grow(
        *(CASES[NAME].host(width), train, (val[0][:500], val[1][:500])),
        batches_per_step=CASES[NAME].batches_per_step,
        optimizer=partial(torch.optim.Adam, lr=rate, fused=True),
        scheduler=CosineAnnealingLR,
        seed_lr=rate,
        controller=controller,
        compare=False,  # the ungrown host is a side of its own here
        seed=seed,
        progress=False,
    )

    @torch.no_grad()
    def accuracy(x: Tensor, y: Tensor) -> float:
        return 100 * (torch.cat([*map(result.model, x.split(250))]).argmax(1) == y).double().mean().item()

    return {"validation": accuracy(*val), "test": accuracy(*test), "size": result.host_params + result.added_params}


def side(controller: str | None, width: int) -> tuple[float, dict[str, Tensor]]:
    def results(rate: float, seeds: range) -> dict[str, Tensor]:
        each = on_all_cores(partial(run, digest(SHIPPED_POLICY), controller, width, rate), seeds)
        return {
            key: torch.tensor([one[key] for one in each], dtype=torch.float64) for key in ("validation", "test", "size")
        }

    rate = best_rate(lambda rate: results(rate, range(100, 100 + TUNING_RUNS))["validation"].mean().item())
    return rate, results(rate, range(RUNS))


def main() -> None:
    case = CASES[NAME]
    sides = {"grown": side(None, case.width), "ungrown": side("none", case.width)}
    multiple = sides["grown"][1]["size"].mean() / sides["ungrown"][1]["size"].mean()
    sides["built as large"] = side("none", case.width_for(multiple.item()))
    sides['grown by `controller="heuristic"`'] = side("heuristic", case.width)
    row("Model", "Rate", "Parameters", "Validation accuracy", "Test accuracy", "Lead of the first, on test data")
    for label, (rate, each) in sides.items():
        means = [f"{each[key].mean():.1f}" for key in ("validation", "test")]
        row(
            label,
            str(rate),
            f"{each['size'].mean():,.0f}",
            *means,
            str(paired_lead(sides["grown"][1]["test"] - each["test"])),
        )


if __name__ == "__main__":
    import fashion  # by name, so that the workers import its functions

    fashion.main()
