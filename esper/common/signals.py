"""Stopping a command cleanly."""

import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any


class Interrupted(BaseException):
    """SIGINT or SIGTERM. Lightning would turn KeyboardInterrupt into status 1, and SIGTERM into status 0."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


def stop_on_signals() -> None:
    def stop(number: int, frame: Any) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # one shutdown at a time; a second Ctrl-C still forces it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise Interrupted(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def stop_together(processes: Sequence[BaseProcess]) -> None:
    """All are told before any is waited for: one that outlived its peer untold would report the loss as a crash."""
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(20)
        process.kill()
