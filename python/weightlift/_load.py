"""Whole tensors into this process: all at once, or one by one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import os
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

from weightlift import _arguments, _engine, _frameworks, _jax_pool, _select, _torch_load
from weightlift._arguments import Device, DType, Path, Reading, Size
from weightlift._frameworks import Framework
from weightlift._progress import Meter, Progress
from weightlift._select import Select

_Tensors = list[tuple[str, str, tuple[int, ...]]]
_OnReport = Callable[[dict[str, Any]], object]
_Converter = Callable[[Any, str, Sequence[int]], Any]


def load(
    path: Path | None = None,
    device: Device = "cpu",
    framework: Framework = "torch",
    *,
    filename: Path | None = None,
    backend: str | None = None,
    select: Select | None = None,
    progress: Progress | None = None,
    report: _OnReport | None = None,
    dtype: DType | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    staging_bytes: Size | None = None,
) -> dict[str, Any]:
    """Every tensor of a checkpoint by name, in file order, as `safetensors.torch.load_file` has it.

    The tensors have been read, are writable, and no longer depend on the files. On a GPU, torch's
    come from its own allocator, one by one. Any others lie in one allocation, which is freed with
    the last of them.

    Args:
        path: A safetensors file, an index, or a folder that holds either.
        device: "cpu", "cuda", "cuda:N", a GPU's number, or a torch or JAX device.
        framework: "torch", "numpy" or "jax", or safetensors' "pt", "np" or "flax".
        filename, backend: As in `load_file`: another name for `path`, and one without effect.
        select: Loads only these tensors, and reads nothing of the rest: a regular expression that
            their whole names match, or a list of names.
        progress: A function that gets the number of bytes that are new since its last call, such
            as a tqdm's `update`. Or the tqdm itself, which is also given its total.
        report: A function that gets the load's report, as `weightlift load --json` prints it.
        dtype: Casts among F32, F16 and BF16 on the way, as torch would. Other types, the scales
            of quantised weights, and F32 tensors whose precision matters stay as stored.
        variant: Such as "fp16", for NAME.fp16.safetensors.
        allow_trailing_bytes: Accept files that go on after their last tensor.
        allow_unversioned: Accept a web server that gives no ETag or time for a file.
        allow_overflow: Accept a cast that makes finite values infinite, with a warning.
        files: How many weight files there are, where nothing else proves that none is missing.
        verify: Check the files that are read whole against their store's hashes, if it gives any.
        cache: Keep the remote files that are read whole in the local cache.
        staging_bytes: The most host memory for blocks in flight, 256 MiB by default.

    Raises:
        FileNotFoundError, PermissionError: A file is missing, or closed to this user.
        ValueError: The checkpoint or an argument is bad, the framework lacks one of the types, or
            a cast makes a finite value infinite.
        MemoryError: It would not fit. Nothing is left allocated.
        OSError: A file could not be read, or changed meanwhile.
        RuntimeError: The GPU is not there, or it failed.
    """
    if (path is None) == (filename is None):
        raise TypeError("load() takes either `path` or `filename`")
    path, framework = filename if path is None else path, _frameworks.named(framework)
    assert path is not None
    (target,), (convert,) = targets_of([device], framework)
    staging = _arguments.size(staging_bytes)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    checkpoint, tensors = _open(path, reading, dtype, framework, select)
    meter = None if progress is None else Meter(progress, _most_bytes(tensors, len(tensors)))
    watch = None if meter is None else meter.reach, report is not None
    if framework == "torch" and _torch_load.suits(target):
        loaded, remarks, notes = _torch_load.load(checkpoint, tensors, target, staging, *watch)
    else:
        with _explained(framework, [target], lambda: _most_bytes(tensors, len(tensors))):
            buffers, remarks, notes = checkpoint.load(
                target, staging, _alignment(framework), *watch
            )
        loaded = {
            name: convert(buffer, kind, shape)
            for (name, kind, shape), buffer in zip(tensors, buffers, strict=True)
        }
    if meter is not None:
        meter.reach(1)
    _conclude(notes, report)
    _warn(remarks, stacklevel=2)
    return loaded


def stream(
    path: Path,
    device: Device | Sequence[Device] = "cpu",
    framework: Framework = "torch",
    prefetch: int = 2,
    *,
    select: Select | None = None,
    progress: Progress | None = None,
    report: _OnReport | None = None,
    dtype: DType | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    staging_bytes: Size | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yields (name, tensor) in file order, while the next tensors are on their way.

    Those are the next `prefetch`, and as many more as fit a share of `staging_bytes`. With a
    `prefetch` of 0, nothing is read ahead. With a list of devices, all of a kind, it yields (name,
    [one replica for each]) from one read. A tensor is never overwritten, but its memory may be used
    again once it is dropped. Closing or dropping the generator frees all that it has not yielded.

    The other arguments and the errors are those of `load`; `report` is called after the last
    tensor. This call checks the checkpoint and starts to read. A file that changes later is an
    OSError in place of any tensor it could spoil.
    """
    if prefetch < 0:
        raise ValueError(f"prefetch cannot be {prefetch}")
    replicated = isinstance(device, Sequence) and not isinstance(device, str)
    devices: Any = device if replicated else [device]
    framework = _frameworks.named(framework)
    targets = targets_of(devices, framework)
    staging = _arguments.size(staging_bytes)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    checkpoint, tensors = _open(path, reading, dtype, framework, select)
    return stream_of(
        checkpoint, tensors, framework, targets, staging, prefetch, replicated, progress, report
    )


def stream_of(
    checkpoint: _engine.Checkpoint,
    tensors: _Tensors,
    framework: Framework,
    where: tuple[list[str], list[_Converter]],
    staging: int | None,
    prefetch: int,
    replicated: bool = False,
    progress: Progress | None = None,
    report: _OnReport | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """`stream`, of a checkpoint that has been scanned. `where` is from `targets_of`."""
    targets, converters = where
    meter = None if progress is None else Meter(progress, _most_bytes(tensors, len(tensors)))
    source: _engine.Stream | _torch_load.Stream
    if framework == "torch" and targets and all(map(_torch_load.suits, targets)):
        source = _torch_load.Stream(checkpoint, tensors, targets, staging, prefetch)
        converters = [lambda tensor, kind, shape: tensor] * len(targets)
    else:
        with _explained(framework, targets, lambda: _most_bytes(tensors, prefetch + 1)):
            source = checkpoint.stream(targets, staging, _alignment(framework), prefetch)

    def take(kind: str, shape: tuple[int, ...]) -> Any:
        try:
            buffers, remarks = source.next()
        except MemoryError:
            with _explained(framework, targets, lambda: _frameworks.nbytes(kind, shape)):
                raise
        if remarks:
            _warn(remarks, stacklevel=3)
        if meter is not None:
            meter.add(_frameworks.nbytes(kind, shape))
        if not replicated:
            return converters[0](buffers[0], kind, shape)
        return [convert(one, kind, shape) for convert, one in zip(converters, buffers, strict=True)]

    def generate() -> Generator[tuple[str, Any], None, None]:
        with contextlib.closing(source):
            for name, kind, shape in tensors:
                yield name, take(kind, shape)  # A variable here would keep the tensor alive.
            _conclude(source.finish(report is not None), report)

    return generate()


def targets_of(devices: Sequence[Device], framework: str) -> tuple[list[str], list[_Converter]]:
    """The engine's name of each device, and what makes the framework's tensors there."""
    convert = _frameworks.converter(framework)
    names = [_arguments.device_name(device, framework) for device in devices]
    if framework != "jax":
        return names, [convert] * len(names)
    places = map(_frameworks.jax_device, names)
    return names, [functools.partial(_frameworks.to_jax, device=place) for place in places]


def _open(
    path: Path, reading: Reading, dtype: DType | None, framework: str, select: Select | None
) -> tuple[_engine.Checkpoint, _Tensors]:
    checkpoint = reading.scan(os.fspath(path), _arguments.dtype_text(dtype))
    tensors, remarks = checkpoint.contents()
    _warn(remarks, stacklevel=3)
    if select is not None:
        chosen = _select.indexes(select, [name for name, _, _ in tensors])
        checkpoint, tensors = checkpoint.select(chosen), [tensors[index] for index in chosen]
    _frameworks.check(framework, tensors)
    return checkpoint, tensors


def _most_bytes(tensors: _Tensors, count: int) -> int:
    """Of any `count` tensors in a row."""
    sizes = (_frameworks.nbytes(kind, shape) for _, kind, shape in tensors)
    sums = list(itertools.accumulate(sizes, initial=0))
    return max(total - sums[max(0, end - count)] for end, total in enumerate(sums))


def _explained(
    framework: str, devices: Sequence[str], need: Callable[[], int]
) -> contextlib.AbstractContextManager[None]:
    """`need` gives the least that the step takes on each device."""
    if framework != "jax":
        return contextlib.nullcontext()
    return _jax_pool.explained(lambda: dict.fromkeys(devices, need()))


def _alignment(framework: str) -> int:
    return _frameworks.JAX_ALIGNMENT if framework == "jax" else 1


def _warn(remarks: Sequence[str], stacklevel: int) -> None:
    for remark in remarks:
        warnings.warn(remark, stacklevel=stacklevel + 1)


def _conclude(notes: tuple[list[str], str], report: _OnReport | None) -> None:
    fallbacks, text = notes
    for note in fallbacks:
        logging.getLogger("weightlift").info(note)
    if report is not None:
        report(json.loads(text))
