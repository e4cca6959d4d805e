"""Keeps Ctrl-C for the steps after which a rank tells the others how it fared.

A rank that left in between would have them wait for it.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class _State(threading.local):
    allowed = False
    pending = False


_state = _State()


@contextlib.contextmanager
def deferred(ranks: int) -> Iterator[None]:
    """Holds back one Ctrl-C until `allowed`, or to the end. A second one comes through at once."""
    usual = signal.getsignal(signal.SIGINT)
    if ranks == 1 or not callable(usual) or threading.current_thread() != threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if _state.allowed or _state.pending:
            _state.pending = False
            usual(number, frame)
        else:
            _state.pending = True

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        _deliver()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    _state.allowed = True
    try:
        _deliver()
        yield
    finally:
        _state.allowed = False


def _deliver() -> None:
    if _state.pending:
        _state.pending = False
        signal.raise_signal(signal.SIGINT)
