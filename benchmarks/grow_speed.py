"""`esper.grow` with its twin, against one plain ungrown loop over the same rows."""

import copy
import time

import torch
import torch.nn.functional as F

import esper
from esper.tasks.hosts import mlp

ROWS, EPOCHS, BATCH = 20_000, 25, 64


def _case() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
    """An MLP of 7,000 weights, on labels that a wider one made up."""
    torch.manual_seed(0)
    x = torch.randn(ROWS + ROWS // 8, 32)
    y = mlp(32, 10, 64, 1)(3 * x).argmax(1)
    return mlp(32, 10, 48), (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])


def time_plain(threads: int) -> float:
    """On tensors, with fused Adam: a DataLoader would double the time."""
    torch.set_num_threads(threads)
    model, (x, y), val = _case()
    start = time.perf_counter()
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(EPOCHS):
        order = torch.randperm(ROWS)
        for inputs, labels in zip(x[order].split(BATCH), y[order].split(BATCH), strict=True):
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            F.cross_entropy(model(val[0]), val[1]).item()
    return time.perf_counter() - start


def time_grow() -> float:
    model, train, val = _case()
    start = time.perf_counter()
    result = esper.grow(model, train, val, progress=False)
    took = time.perf_counter() - start
    if sum(row["seeds"] > 0 for row in result.history) < EPOCHS * 0.8:
        raise SystemExit("Too little grew for the timing to count.")
    return took
