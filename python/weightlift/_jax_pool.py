"""Tells when a GPU's memory ran out because JAX has set it aside and is not using it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping

from weightlift import _engine, _frameworks


@contextlib.contextmanager
def explained(needs: Callable[[], Mapping[str, int]]) -> Iterator[None]:
    """Adds the cause and its cure to a MemoryError that JAX's preallocated pool accounts for.

    After such an error, `needs` gives the bytes that are still to be allocated on each device.
    """
    try:
        yield
    except MemoryError as error:
        # The engine's errors name the GPU that ran out. Those of host memory name none.
        named = re.findall(r"\bcuda:[0-9]+", str(error))
        for device, need in needs().items():
            if device in named and (idle := _idle_bytes(device)) and _fits(device, need - idle):
                error.args = (f"{error}. {_advice(device, idle)}",)
                break
        raise


def _idle_bytes(device: str) -> int:
    """What JAX has preallocated and holds no array in."""
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return 0
    # An allocator with no pool has no statistics, and only the default one reports its pool's size.
    stats = _frameworks.jax_device(device).memory_stats() or {}
    pool = stats.get("pool_bytes", stats.get("bytes_limit", 0))
    return max(0, int(pool - stats.get("bytes_in_use", 0)))


def _fits(device: str, size: int) -> bool:
    try:
        return size <= 0 or size <= _engine.free_bytes(device)
    except (MemoryError, RuntimeError):  # It must not hide the error that is being explained.
        return False


def _advice(device: str, idle: int) -> str:
    # JAX refuses to start if the fraction is set under both of its names.
    newer = "XLA_CLIENT_MEM_FRACTION"
    fraction = newer if os.environ.get(newer) else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return (
        f"JAX has preallocated {idle / 2**20:,.0f} MiB of {device} that it is not using, and the "
        "weights must fit beside its pool. Before JAX starts, set "
        f"XLA_PYTHON_CLIENT_PREALLOCATE=false, or lower {fraction}"
    )
