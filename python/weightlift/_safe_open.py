"""safetensors' `safe_open`, on any checkpoint or address."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Generator, Sequence
from typing import Any

from weightlift import _engine, _fill, _frameworks, _load, _service
from weightlift._arguments import Device, Path, Reading, Size
from weightlift._frameworks import Framework
from weightlift._group import Alone

# How many tensors in a row show that they are being taken in order.
_RUN_BEFORE_READING_AHEAD = 2


class _Window:
    """Some tensors that are likely to be asked for next, on their way in file order."""

    def __init__(
        self, names: Sequence[str], stream: Generator[tuple[str, Any], None, None]
    ) -> None:
        self.left, self.last = set(names), names[-1]
        self._stream = stream
        self._arrived: dict[str, Any] = {}

    def take(self, name: str) -> Any:
        self.left.remove(name)
        while name not in self._arrived:
            self._arrived.update([next(self._stream)])
        return self._arrived.pop(name)


class safe_open:  # noqa: N801
    """Opens one version of a checkpoint, whose tensors are then read as they are asked for.

    `filename` is anything that `load` takes, and the other arguments are `load`'s too. Tensors that
    are taken in the order of `keys()` or `offset_keys()` are read ahead. Thread-safe.
    """

    def __init__(
        self,
        filename: Path,
        framework: Framework = "pt",
        device: Device = "cpu",
        *,
        backend: str | None = None,
        variant: str | None = None,
        allow_trailing_bytes: bool = False,
        allow_unversioned: bool = False,
        files: int | None = None,
        verify: bool = True,
        staging_bytes: Size | None = None,
    ) -> None:
        self._framework = _frameworks.named(framework)
        self._where = _load.targets_of([device], self._framework)
        reading = Reading(variant, allow_trailing_bytes, allow_unversioned, False, files, verify)
        self._scan = _fill.scan(
            Alone(), _fill.Source(filename, reading, staging_bytes=staging_bytes)
        )
        # Whoever names one file of many means just that one.
        if not os.fspath(filename).endswith(".safetensors"):
            self._scan.refuse_doubt()
        self._budget = self._scan.source.staging_budget
        orders = list(self._scan.tensors), sorted(self._scan.tensors)
        self._orders = [(names, {name: i for i, name in enumerate(names)}) for names in orders]
        self._runs = [0, 0]  # For each order, how many of the last tensors have followed it.
        self._last = ""
        self._windows: list[_Window] = []
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed, self._windows = True, []

    def keys(self) -> list[str]:
        """In alphabetical order."""
        return list(self._orders[1][0])

    def offset_keys(self) -> list[str]:
        """In file order."""
        return list(self._orders[0][0])

    def metadata(self) -> dict[str, str] | None:
        """The files' `__metadata__`. Where they differ, the first file's value counts."""
        source = self._scan.source
        options = source.reading._asdict()
        del options["allow_overflow"], options["verify"], options["cache"]
        files = _service.inspect(source.path, **options)["files"]
        self._scan.checkpoint.stream(["cpu:0"], None, 1, 0).close()  # Raises if one has changed.
        return {k: v for file in reversed(files) for k, v in file["metadata"].items()} or None

    def get_tensor(self, name: str) -> Any:
        self._check(name)
        with self._lock:
            self._read_ahead(name)
            for window in self._windows:
                if name in window.left:
                    try:
                        return window.take(name)
                    except BaseException:
                        self._windows = []
                        raise
        return next(self._stream([name], prefetch=0))[1]

    def get_tensors(self) -> dict[str, Any]:
        """All of them, in file order."""
        self._check(None)
        return dict(self._stream(self.offset_keys(), prefetch=2))

    def get_slice(self, name: str) -> Slice:
        self._check(name)
        return Slice(self, name)

    def _check(self, name: str | None) -> None:
        if self._closed:
            raise ValueError("the checkpoint has been closed")
        if name is not None and name not in self._scan.tensors:
            raise KeyError(f"the checkpoint has no tensor {name!r}")

    def _stream(
        self, names: Sequence[str], prefetch: int
    ) -> Generator[tuple[str, Any], None, None]:
        in_files, index_of = self._orders[0]
        indexes = sorted(index_of[name] for name in names)
        stored = ((in_files[i], self._scan.tensors[in_files[i]]) for i in indexes)
        tensors = [(name, one.dtype, one.shape) for name, one in stored]
        _frameworks.check(self._framework, tensors)
        checkpoint = self._scan.checkpoint.select(indexes)
        return _load.stream_of(
            checkpoint, tensors, self._framework, self._where, self._budget // 2, prefetch
        )

    def _read_ahead(self, name: str) -> None:
        """Keeps two windows open while the tensors come in one of the orders."""
        for which, (_, index_of) in enumerate(self._orders):
            follows = index_of.get(self._last, -1) + 1 == index_of[name]
            self._runs[which] = self._runs[which] + 1 if follows else 0
        self._last = name
        # A window is of no more use once the caller has gone on to the next.
        while any(name in later.left for later in self._windows[1:]):
            del self._windows[0]
        if max(self._runs) < _RUN_BEFORE_READING_AHEAD:
            return
        names, index_of = self._orders[self._runs.index(max(self._runs))]
        if not (self._windows and name in self._windows[0].left):
            self._windows = []
        while len(self._windows) < 2:
            start = index_of[self._windows[-1].last] + 1 if self._windows else index_of[name]
            stop, size = start, 0
            while stop < len(names) and size < self._budget // 2:
                stored = self._scan.tensors[names[stop]]
                stop, size = stop + 1, size + stored.nbytes
            if stop == start:
                return
            try:
                self._windows.append(_Window(names[start:stop], self._stream(names[start:stop], 1)))
            except (ValueError, MemoryError):
                return  # That may be about a tensor which is never asked for.

    def _box(self, name: str, origin: Sequence[int], extent: Sequence[int]) -> Any:
        self._check(name)
        dtype, ((device,), (convert,)) = self._scan.tensors[name].dtype, self._where
        [buffer] = _engine.allocate(device, [_frameworks.nbytes(dtype, extent)], 256)
        if buffer.nbytes:
            shard = _fill.Shard(tuple(origin), tuple(extent), dtype, buffer.address)
            _fill.fill(Alone(), self._scan, [device], {name: [shard]})
        values = convert(buffer, dtype, extent)
        # On a GPU, torch's tensors come from its own allocator.
        return values.clone() if self._framework == "torch" and values.is_cuda else values


class Slice:
    """A stored tensor, of which an index reads just the box around what it takes."""

    def __init__(self, file: safe_open, name: str) -> None:
        self._file, self._name = file, name
        self._stored = file._scan.tensors[name]

    def get_shape(self) -> list[int]:
        return list(self._stored.shape)

    def get_dtype(self) -> str:
        return self._stored.dtype

    def __getitem__(self, index: Any) -> Any:
        shape = self._stored.shape
        parts = list(index) if isinstance(index, tuple) else [index]
        origin, extent = [0] * len(shape), list(shape)
        counted = [one for one in parts if one is not None and one is not ...]
        is_basic = all(isinstance(one, slice) or type(one) is int for one in counted)
        if is_basic and len(counted) <= len(shape) and _frameworks.bits(self._stored.dtype) >= 8:
            dim = 0
            for at, one in enumerate(parts):
                if one is None or one is ...:
                    dim += len(shape) - len(counted) if one is ... else 0
                    continue
                if dim < len(shape):
                    origin[dim], extent[dim], parts[at] = _narrowed(one, shape[dim])
                dim += 1
        if tuple(extent) == shape:
            return self._file.get_tensor(self._name)[index]
        return self._file._box(self._name, origin, extent)[tuple(parts)]


def _narrowed(index: int | slice, size: int) -> tuple[int, int, int | slice]:
    """The start and length of the range that it reaches, and the same index within that range."""
    if isinstance(index, int):
        return (index % size, 1, 0) if -size <= index < size else (0, size, index)
    if index.step is not None and operator.index(index.step) <= 0:
        return 0, size, index  # The framework takes it or refuses it.
    taken = range(size)[index]
    return (
        (taken[0], taken[-1] + 1 - taken[0], slice(None, None, taken.step))
        if taken
        else (0, 0, slice(None))
    )
