"""Imports frameworks on first use, in such a way that a fork waits for the import.

Python leaves a child the lock of a module that another thread was importing, for good.
"""

import importlib
import logging  # noqa: F401  Frameworks need its lock, which it must take after ours before a fork.
import os
import threading
from types import ModuleType

# A fork from within an import can hold a lock that the other thread's import needs.
_LONGEST_WAIT_SECONDS = 60
_EXTRAS = ("torch", "jax", "numpy")


class _Fork(threading.local):
    has_lock = False


_importing = threading.RLock()
_fork = _Fork()


def module(name: str) -> ModuleType:
    """ModuleNotFoundError says which extra to install."""
    try:
        with _importing:
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name or name not in _EXTRAS:
            raise
        cure = f"this needs {name}, which is not installed: pip install 'weightlift[{name}]'"
        raise ModuleNotFoundError(cure, name=name) from None


def _before_fork() -> None:
    _fork.has_lock = _importing.acquire(timeout=_LONGEST_WAIT_SECONDS)


def _after_fork_in_parent() -> None:
    if _fork.has_lock:
        _fork.has_lock = False
        _importing.release()


def _after_fork_in_child() -> None:
    global _importing  # noqa: PLW0603  After too long a wait, its owner is not in this process.
    _fork.has_lock = False
    _importing = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
