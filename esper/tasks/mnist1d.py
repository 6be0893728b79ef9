"""A family of 40 small tasks on MNIST-1D (Greydanus and Kobak, 2024), so that no one recipe suits them all."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from esper.common.errors import EsperError
from esper.common.randomness import derive_seed, seeded_everywhere
from esper.config.schema import GrowthConfig
from esper.tasks.base import Arrays, IndexedTask, Instance, Pool, Splits
from esper.tasks.cache import cached
from esper.tasks.hosts import mlp, strided_cnn

DATA: dict[str, dict[str, Any]] = {
    "standard": {},
    "shuffled": {"shuffle_seq": True},
    "centred": {"max_translation": 4, "padding": [36, 40]},
    "noisy": {"iid_noise_scale": 0.12},
}
# Kernel widths, by which of them are cut to 1.
KERNELS = {"none": (5, 3, 3), "first": (1, 3, 3), "second": (5, 1, 3), "third": (5, 3, 1), "second_third": (5, 1, 1)}
TRAIN_SIZES = (4000, 500)
UNSEEN = {("standard", "second_third"), ("shuffled", "third"), ("centred", "second"), ("noisy", "first")}
# Generating a data set takes a second, so instances share a few. An interval needs more of them than training does.
DRAWS = {"train": 2, "validation": 4, "held_out": 7}


@dataclass(frozen=True)
class Variant:
    data: str
    cut: str
    train_size: int

    @property
    def unseen(self) -> bool:
        return (self.data, self.cut) in UNSEEN


VARIANTS = [Variant(*values) for values in itertools.product(DATA, KERNELS, TRAIN_SIZES)]


class Mnist1d(IndexedTask):
    eval_batch_size = 256

    def __init__(self, config: GrowthConfig) -> None:
        super().__init__(config)
        if config.task.data.path is not None:
            raise EsperError("mnist1d is generated and reads no task.data.path; use task=custom for your own data.")
        self._data: dict[tuple[str, int], Arrays] = {}
        self._splits: dict[tuple[str, int, int], Splits] = {}

    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        # Each run of consecutive indices covers every type once, in its own order.
        allowed = [number for number, variant in enumerate(VARIANTS) if pool == "held_out" or not variant.unseen]
        lap, place = divmod(index, len(allowed))
        random.Random(derive_seed(seed, pool, "types", lap)).shuffle(allowed)
        draw = derive_seed(pool, seed if pool == "held_out" else 0, lap % DRAWS[pool]) % 2**32
        cut = list(KERNELS).index(VARIANTS[allowed[place]].cut)
        return Instance(derive_seed(seed, pool, index), allowed[place], draw, cut)

    def architectures(self) -> list[Instance]:
        draw = self.instance(0, "train", 0).draw
        return [Instance(0, VARIANTS.index(Variant("standard", cut, 4000)), draw, n) for n, cut in enumerate(KERNELS)]

    def is_unseen(self, instance: Instance) -> bool:
        return VARIANTS[instance.variant].unseen

    def unit_of(self, instance: Instance) -> tuple[str, int]:
        return VARIANTS[instance.variant].data, instance.draw

    def new_host(self, instance: Instance) -> nn.Module:
        return strided_cnn(KERNELS[VARIANTS[instance.variant].cut])

    def splits(self, instance: Instance) -> Splits:
        variant = VARIANTS[instance.variant]
        key = self.unit_of(instance)
        if key not in self._data:
            path = cached(f"mnist1d/v1-{variant.data}-{instance.draw}.safetensors", lambda: generate(*key))
            try:
                self._data[key] = Arrays(**safetensors.torch.load_file(path, str(self.device)))
            except safetensors.SafetensorError:
                raise EsperError(f"{path} is damaged. Delete it, and it will be generated again.") from None
        if (sized := (*key, variant.train_size)) not in self._splits:
            data = self._data[key]
            self._splits[sized] = Splits(data[: variant.train_size], data[4000:5000], data[5000:])
        return self._splits[sized]


class Mnist1dVectors(Mnist1d):
    """The same data as vectors for an MLP, so that a policy can meet that kind of site."""

    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        return replace(super().instance(seed, pool, index), architecture=0)

    def architectures(self) -> list[Instance]:
        return super().architectures()[:1]

    def new_host(self, instance: Instance) -> nn.Module:
        return mlp(inputs=40, classes=10)

    def splits(self, instance: Instance) -> Splits:
        return Splits(*(Arrays(part.inputs[:, 0], part.targets) for part in vars(super().splits(instance)).values()))


def generate(data: str, draw: int) -> bytes:
    # Imported here because it pulls in matplotlib. Its `get_dataset` downloads a pickle: never call that.
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    # One call makes all three splits, so that they share one shuffle of the positions.
    vars(arguments).update(DATA[data], num_samples=6000, train_split=1.0, seed=draw)
    with seeded_everywhere("mnist1d"):  # it reseeds the global RNGs
        made = make_dataset(arguments)
    inputs = torch.tensor(made["x"], dtype=torch.float32)[:, None].contiguous()
    return safetensors.torch.save({"inputs": inputs, "targets": torch.tensor(made["y"]).long()})
