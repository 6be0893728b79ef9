"""Named random streams. Each is a pure function of its keys, so there is no RNG state to save."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def generator(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


@contextmanager
def seeded(*keys: int | str, device: torch.device = CPU) -> Iterator[None]:
    """Run code that draws on torch's global RNGs on a stream of its own, and put their state back."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(derive_seed(*keys))
        if accelerators:
            state = torch.Generator(device).manual_seed(derive_seed(*keys)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
