"""Loads whole tensors into memory from torch's own allocator.

To torch they are then like any others: CUDA IPC works on them, they reuse its cached blocks, and
freeing one waits for nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from weightlift import _engine, _frameworks

if TYPE_CHECKING:
    import torch

_Tensors = Sequence[tuple[str, str, tuple[int, ...]]]

# Ample for what the engine itself takes from the driver: streams, and a cast's kernel and scratch.
_ENGINE_BYTES = 256 << 20
_POLL_SECONDS = 0.0005
_CU_STREAM_CAPTURE_MODE_RELAXED = 2


def suits(device: str) -> bool:
    """Whether tensors on `device` should be torch's own. RuntimeError if it is a missing GPU.

    In host memory the engine's is quicker to fill. While the current stream captures a graph,
    torch would hand out the graph's memory, and nothing may wait for that stream.
    """
    import torch

    kind, number = device.split(":")
    if kind != "cuda":
        return False
    if int(number) >= (count := torch.cuda.device_count()):
        raise RuntimeError(f"cannot use device {device!r}: torch's last GPU is cuda:{count - 1}")
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def load(
    checkpoint: _engine.Checkpoint, tensors: _Tensors, device: str, staging_bytes: int | None
) -> tuple[dict[str, torch.Tensor], list[str], list[str]]:
    """The tensors by name, the warnings, and the fast paths that the system refused."""
    import torch

    loaded: dict[str, torch.Tensor] = {}
    try:
        with _beside_captures():
            _allocate(tensors, device, loaded)
            if _engine.free_bytes(device) < _ENGINE_BYTES:
                torch.cuda.empty_cache()
            # Torch hands out a freed block at once, though work that uses it may still be queued
            # on the current stream. The engine's copies are on other streams.
            queued = torch.cuda.current_stream(device).record_event()
            while not queued.query():  # Unlike synchronize(), this ends on Ctrl-C.
                time.sleep(_POLL_SECONDS)
        addresses = [tensor.data_ptr() for tensor in loaded.values()]
        return loaded, *checkpoint.fill(device, staging_bytes, addresses)
    except BaseException as error:
        loaded.clear()  # The traceback would keep them.
        if isinstance(error, MemoryError):
            with _beside_captures():
                torch.cuda.empty_cache()  # The attempt may have taken all of the GPU.
        raise


def _allocate(tensors: _Tensors, device: str, into: dict[str, torch.Tensor]) -> None:
    """Only torch knows what fits, since it reuses or frees its cached blocks as it needs to."""
    import torch

    try:
        for name, dtype, shape in tensors:
            sizes, wanted = _frameworks.torch_shape(dtype, shape), _frameworks.torch_dtype(dtype)
            if dtype == "F4":  # With deterministic algorithms, torch cannot make an empty one.
                into[name] = torch.empty(sizes, dtype=torch.uint8, device=device).view(wanted)
            else:
                into[name] = torch.empty(sizes, dtype=wanted, device=device)
    except RuntimeError as error:
        # The driver's own refusal, as when a context does not fit, is no OutOfMemoryError.
        if "out of memory" not in str(error) and not isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        needs = [_frameworks.nbytes(dtype, shape) for _, dtype, shape in tensors]
        raise MemoryError(
            f"the load does not fit in memory of {device}: it needs {sum(needs) / 2**20:,.0f} MiB, "
            f"and torch ran out after {sum(needs[: len(into)]) / 2**20:,.0f} MiB ({error})"
        ) from None


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Lets this thread allocate and poll without spoiling a graph that another is capturing."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)
    exchanged = exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchanged:
            exchange(ctypes.byref(mode))
