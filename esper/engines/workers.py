"""Sharing the envs out over single-threaded processes, which beat threads on tensors this small."""

import ctypes
import platform
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
from loky.backend import get_context
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.records import Record
from esper.common.threads import one_thread
from esper.engines.base import Engine
from esper.growth.reports import Report, Seeds, Validation
from esper.tasks.base import Instance, Split


def keep_freed_memory() -> None:
    """Stop glibc from handing each large activation back to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_max, 0)


def _send(pipe: Connection, message: Any) -> None:
    # By value: torch's own pickling for pipes would set up shared memory for every small tensor.
    pipe.send_bytes(cloudpickle.dumps(message))


def _receive(pipe: Connection) -> Any:
    return cloudpickle.loads(pipe.recv_bytes())  # only ever from a process of this same run


def _serve(pipe: Connection) -> None:
    # The parent decides how to stop. However it ends, the pipe closes and so does this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    keep_freed_memory()
    with suppress(EOFError, ConnectionError):
        engine = _receive(pipe)()
        while True:
            method, arguments = _receive(pipe)
            try:
                reply = getattr(engine, method)(*arguments)
            except EsperError as error:
                reply = error
            except Exception:  # raised again in the parent
                reply = RuntimeError(f"An env worker failed:\n{traceback.format_exc()}")
            _send(pipe, reply)


class WorkerPool:
    """An engine made of several. The calling process runs the first share of the envs itself."""

    def __init__(self, build: Callable[[], Engine], workers: int) -> None:
        context = get_context("loky")  # unlike "spawn", it does not run the user's script again
        self._pipes, self._processes = [], []
        for _ in range(workers - 1):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs,), daemon=True))
            self._processes[-1].start()
            theirs.close()
        self._local = build()
        for pipe in self._pipes:
            _send(pipe, build)
        self._shares: list[slice] = []

    def reset(self, instances: Sequence[Instance], seeds: Seeds) -> Report:
        # Runs of neighbours, since the envs of a group share their data and tend to share blueprints.
        workers = min(len(self._pipes) + 1, len(instances))
        bounds = [len(instances) * worker // workers for worker in range(workers + 1)]
        self._shares = [slice(*pair) for pair in pairwise(bounds)]
        return Report.cat(self._everywhere("reset", list(instances), seeds))

    def step(self, seeds: Seeds, step: int, split: Split) -> Report:
        return Report.cat(self._everywhere("step", seeds, step, split))

    def roll_back(self, seeds: Seeds, envs: Tensor, step: int, split: Split) -> Report:
        return Report.cat(self._everywhere("roll_back", seeds, envs, step, split))

    def evaluate(self, seeds: Seeds, split: Split) -> Validation:
        return Validation.cat(self._everywhere("evaluate", seeds, split))

    def deliver(self, seeds: Seeds, env: int) -> nn.Module:
        worker, share = next((n, share) for n, share in enumerate(self._shares) if env < share.stop)
        if worker == 0:
            return self._local.deliver(seeds[share], env)
        _send(self._pipes[worker - 1], ("deliver", (seeds[share], env - share.start)))
        host: nn.Module = self._replies([self._pipes[worker - 1]])[0]
        return host

    def close(self) -> None:
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            pipe.close()
            process.terminate()
            process.join()
        self._pipes, self._processes = [], []

    def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        def share_of(share: slice) -> list[Any]:
            return [value[share] if isinstance(value, Record | Tensor | list) else value for value in arguments]

        pipes = self._pipes[: len(self._shares) - 1]
        for pipe, share in zip(pipes, self._shares[1:], strict=True):
            with suppress(ConnectionError):  # a dead worker is reported when its reply is missed
                _send(pipe, (method, share_of(share)))
        with one_thread():
            ours = getattr(self._local, method)(*share_of(self._shares[0]))
        return [ours, *self._replies(pipes)]

    def _replies(self, pipes: Sequence[Connection]) -> list[Any]:
        try:
            replies = [_receive(pipe) for pipe in pipes]
        except (EOFError, ConnectionError):
            raise EsperError("An env worker died, perhaps for want of memory. Try env.workers=1.") from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies
