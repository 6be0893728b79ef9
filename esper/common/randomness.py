"""Named random streams. Each is a pure function of its keys, so there is no RNG state to save."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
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


@contextmanager
def seeded_everywhere(*keys: int | str, device: torch.device = CPU) -> Iterator[None]:
    """`seeded`, and the same for Python's and NumPy's global RNGs, around code that Esper did not write."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(derive_seed(*keys))
    np.random.seed(derive_seed(*keys) % 2**32)  # noqa: NPY002
    try:
        with seeded(*keys, device=device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
