"""Loads whole tensors into memory from torch's own allocator.

To torch they are then like any others: CUDA IPC works on them, they reuse its cached blocks, and
freeing one waits for nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from weightlift import _engine, _frameworks

if TYPE_CHECKING:
    import torch

_Tensors = Sequence[tuple[str, str, tuple[int, ...]]]

# Ample for what the engine itself takes from the driver: streams, and a cast's kernel and scratch.
_ENGINE_BYTES = 256 << 20
_MOST_BATCHES_BEHIND = 4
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
    checkpoint: _engine.Checkpoint,
    tensors: _Tensors,
    device: str,
    staging_bytes: int | None,
    progress: Callable[[float], object] | None,
    wants_report: bool,
) -> tuple[dict[str, torch.Tensor], list[str], tuple[list[str], str]]:
    """As `Checkpoint.load`, with the tensors by name."""
    import torch

    loaded: dict[str, torch.Tensor] = {}
    try:
        with _beside_captures():
            _allocate(tensors, device, loaded)
            _make_room_for_engine(device)
            # Torch hands out a freed block at once, though work that uses it may still be queued
            # on the current stream. The engine's copies are on other streams.
            _await(torch.cuda.current_stream(device).record_event())
        addresses = [tensor.data_ptr() for tensor in loaded.values()]
        _, remarks, notes = checkpoint.fill(
            device, staging_bytes, addresses, progress, wants_report
        )
        return loaded, remarks, notes
    except BaseException as error:
        loaded.clear()  # The traceback would keep them.
        if isinstance(error, MemoryError):
            with _beside_captures():
                torch.cuda.empty_cache()  # The attempt may have taken all of the GPU.
        raise


class Stream:
    """An `_engine.Stream` that gives torch's own tensors in place of buffers.

    They are allocated on a side stream. Torch then reuses the memory of a dropped one only once the
    work that the caller had queued is done. So reading need not wait for that work, unless it is
    so far behind that dropped tensors would pile up.
    """

    def __init__(
        self,
        checkpoint: _engine.Checkpoint,
        tensors: _Tensors,
        devices: Sequence[str],
        staging_bytes: int | None,
        prefetch: int,
    ) -> None:
        self._tensors, self._provided = tensors, 0
        self._coming: deque[list[torch.Tensor]] = deque()
        # The caller's work that was queued before each of the last few allocations, by device.
        self._queued: deque[list[torch.cuda.Event]] = deque()
        with _beside_captures():
            self._sides = [(device, _side_stream(device)) for device in devices]
            for device in devices:
                _make_room_for_engine(device)
        self._source = checkpoint.stream(devices, staging_bytes, 1, prefetch, True)
        self.finish = self._source.finish
        self._provide(asking=False)

    def next(self) -> tuple[list[torch.Tensor], list[str]]:
        import torch

        self._provide(asking=True)
        _, remarks = self._source.next()
        replicas = self._coming.popleft()
        for replica, (device, _) in zip(replicas, self._sides, strict=True):
            replica.record_stream(torch.cuda.current_stream(device))
        return replicas, remarks

    def close(self) -> None:
        """The engine stops writing before the tensors go."""
        if hasattr(self, "_source"):
            self._source.close()
        self._coming.clear()

    __del__ = close

    def _provide(self, asking: bool) -> None:
        import torch

        required, wanted = self._source.due(asking)
        if not wanted:
            return
        due = self._tensors[self._provided : self._provided + wanted]
        by_device: list[dict[str, torch.Tensor]] = []
        with _beside_captures():
            self._await_old_work()
            for device, side in self._sides:
                by_device.append({})
                try:
                    with torch.cuda.device(device), torch.cuda.stream(side):
                        _allocate(due, device, by_device[-1])
                except MemoryError:
                    if len(by_device[-1]) < required:
                        by_device.clear()  # The traceback would keep them.
                        raise
                _await(side.record_event())  # Torch lends its streams to other code too.
        new = [list(one) for one in zip(*(own.values() for own in by_device), strict=False)]
        self._coming += new
        self._provided += len(new)
        self._source.provide([t.data_ptr() for one in new for t in one], len(new) < wanted)

    def _await_old_work(self) -> None:
        import torch

        # An event that is recorded within a graph's capture cannot be polled.
        if any(not suits(device) for device, _ in self._sides):
            return
        self._queued.append([torch.cuda.current_stream(d).record_event() for d, _ in self._sides])
        if len(self._queued) > _MOST_BATCHES_BEHIND:
            for event in self._queued.popleft():
                _await(event)


@functools.cache
def _side_stream(device: str) -> torch.cuda.Stream:
    """One for all streams of weights, since torch caches its free blocks by stream."""
    import torch

    return torch.cuda.Stream(device)


def _make_room_for_engine(device: str) -> None:
    import torch

    if _engine.free_bytes(device) < _ENGINE_BYTES:
        torch.cuda.empty_cache()


def _await(event: torch.cuda.Event) -> None:
    while not event.query():  # Unlike synchronize(), this ends on Ctrl-C.
        time.sleep(_POLL_SECONDS)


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
