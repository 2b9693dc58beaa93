"""Stop signals. The handler only records them; the ranks act on them together, between two steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from types import FrameType


class StopReason(IntEnum):
    """Why a run should stop. If the ranks received different signals, the highest value applies."""

    NONE = 0
    TIME_LIMIT = 1
    INTERRUPT = 2
    TERMINATE = 3


STOP_SIGNALS = {
    signal.SIGUSR1: StopReason.TIME_LIMIT,
    signal.SIGINT: StopReason.INTERRUPT,
    signal.SIGTERM: StopReason.TERMINATE,
}

_received_reasons: set[StopReason] = set()


def get_stop_reason() -> StopReason:
    """Return the highest reason that this process has received inside `catch_stop_signals`."""
    return max(_received_reasons.copy(), default=StopReason.NONE)


@contextmanager
def catch_stop_signals() -> Iterator[None]:
    """Record stop signals while the block runs. A second SIGINT raises KeyboardInterrupt."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGUSR1) is _handle_signal:
        yield
        return
    previous_handlers = {signum: signal.signal(signum, _handle_signal) for signum in STOP_SIGNALS}
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
        _received_reasons.clear()


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block stop signals. A process started in the block keeps them blocked until `catch_stop_signals`."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _handle_signal(signum: int, _frame: FrameType | None) -> None:
    reason = STOP_SIGNALS[signal.Signals(signum)]
    if reason is StopReason.INTERRUPT:
        if reason in _received_reasons:
            raise KeyboardInterrupt
        if os.isatty(2):
            os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to quit at once.\n")
    _received_reasons.add(reason)
