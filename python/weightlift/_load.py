"""Whole tensors into this process: all at once, or one by one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

from weightlift import _arguments, _engine, _frameworks, _jax_pool, _torch_load
from weightlift._arguments import Device, DType, Path, Reading, Size
from weightlift._frameworks import Framework

_Tensors = list[tuple[str, str, tuple[int, ...]]]
_Converter = Callable[[_engine.Buffer, str, Sequence[int]], Any]


def load(
    path: Path,
    device: Device = "cpu",
    framework: Framework = "torch",
    *,
    dtype: DType | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    staging_bytes: Size | None = None,
) -> dict[str, Any]:
    """Every tensor of a checkpoint by name, in file order, as `safetensors.torch.load_file` has it.

    The tensors have been read, are writable, and no longer depend on the files. On a GPU, torch's
    come from its own allocator, one by one. Any others lie in one allocation, which is freed with
    the last of them.

    Args:
        path: A safetensors file, an index, or a folder that holds either.
        device: "cpu", "cuda", "cuda:N", a GPU's number, or a torch or JAX device.
        framework: "torch", "numpy" or "jax".
        dtype: Casts among F32, F16 and BF16 on the way, as torch would. Other types, the scales
            of quantised weights, and F32 tensors whose precision matters stay as stored.
        variant: Such as "fp16", for NAME.fp16.safetensors.
        allow_trailing_bytes: Accept files that go on after their last tensor.
        allow_unversioned: Accept a web server that gives no ETag or time for a file.
        allow_overflow: Accept a cast that makes finite values infinite, with a warning.
        files: How many weight files there are, where nothing else proves that none is missing.
        staging_bytes: The most host memory for blocks in flight, 256 MiB by default.

    Raises:
        FileNotFoundError, PermissionError: A file is missing, or closed to this user.
        ValueError: The checkpoint or an argument is bad, the framework lacks one of the types, or
            a cast makes a finite value infinite.
        MemoryError: It would not fit. Nothing is left allocated.
        OSError: A file could not be read, or changed meanwhile.
        RuntimeError: The GPU is not there, or it failed.
    """
    (target,), (convert,) = _targets([device], framework)
    staging = _arguments.size(staging_bytes)
    reading = Reading(variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files)
    checkpoint, tensors = _open(path, reading, dtype, framework)
    if framework == "torch" and _torch_load.suits(target):
        loaded, remarks, fallbacks = _torch_load.load(checkpoint, tensors, target, staging)
    else:
        with _explained(framework, [target], lambda: _most_bytes(tensors, len(tensors))):
            buffers, remarks, fallbacks = checkpoint.load(target, staging, _alignment(framework))
        loaded = {
            name: convert(buffer, kind, shape)
            for (name, kind, shape), buffer in zip(tensors, buffers, strict=True)
        }
    _log(fallbacks)
    _warn(remarks, stacklevel=2)
    return loaded


def stream(
    path: Path,
    device: Device | Sequence[Device] = "cpu",
    framework: Framework = "torch",
    prefetch: int = 2,
    *,
    dtype: DType | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    staging_bytes: Size | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yields (name, tensor) in file order, while the next `prefetch` tensors are on their way.

    With a list of devices, all of a kind, it yields (name, [one replica for each]) from one read.
    Each tensor has memory of its own, which is never overwritten and is freed when the tensor is
    dropped. Closing or dropping the generator frees all that it has not yielded.

    The other arguments and the errors are those of `load`. This call checks the checkpoint and
    starts to read. A file that changes later is an OSError in place of any tensor it could spoil.
    """
    if prefetch < 0:
        raise ValueError(f"prefetch cannot be {prefetch}")
    replicated = isinstance(device, Sequence) and not isinstance(device, str)
    devices: Any = device if replicated else [device]
    targets, converters = _targets(devices, framework)
    staging = _arguments.size(staging_bytes)
    reading = Reading(variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files)
    checkpoint, tensors = _open(path, reading, dtype, framework)
    with _explained(framework, targets, lambda: _most_bytes(tensors, prefetch + 1)):
        source = checkpoint.stream(targets, staging, _alignment(framework), prefetch)

    def take(kind: str, shape: tuple[int, ...]) -> Any:
        with _explained(framework, targets, lambda: _frameworks.nbytes(kind, shape)):
            buffers, remarks = source.next()
        _warn(remarks, stacklevel=3)
        pairs = zip(converters, buffers, strict=True)
        replicas = [convert(buffer, kind, shape) for convert, buffer in pairs]
        return replicas if replicated else replicas[0]

    def generate() -> Generator[tuple[str, Any], None, None]:
        try:
            for name, kind, shape in tensors:
                yield name, take(kind, shape)  # A variable here would keep the tensor alive.
        finally:
            _log(source.close())

    return generate()


def _targets(devices: Sequence[Device], framework: str) -> tuple[list[str], list[_Converter]]:
    convert = _frameworks.converter(framework)
    names = [_arguments.device_name(device, framework) for device in devices]
    if framework != "jax":
        return names, [convert] * len(names)
    places = map(_frameworks.jax_device, names)
    return names, [functools.partial(_frameworks.to_jax, device=place) for place in places]


def _open(
    path: Path, reading: Reading, dtype: DType | None, framework: str
) -> tuple[_engine.Checkpoint, _Tensors]:
    checkpoint = reading.scan(os.fspath(path), _arguments.dtype_text(dtype))
    tensors, remarks = checkpoint.contents()
    _warn(remarks, stacklevel=3)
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


def _log(fallbacks: Sequence[str]) -> None:
    for note in fallbacks:
        logging.getLogger("weightlift").info(note)
