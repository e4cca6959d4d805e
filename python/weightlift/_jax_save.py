"""Turns the leaves of a tree into the memory that a save reads."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from weightlift import _frameworks, _jax_leaves, _save


def contents_of(entries: Sequence[tuple[Any, Any]], names: _jax_leaves.Names) -> _save.Contents:
    """`entries` are a tree's leaves with their key paths. Waits for the arrays to be computed."""
    tensors: dict[str, _save.Tensor] = {}
    owners: list[object] = []
    for (path, name), (_, value) in zip(_jax_leaves.named(entries, names), entries, strict=True):
        if name in tensors:
            raise ValueError(f"two leaves would both be saved as {name!r}")
        try:
            tensors[name] = _describe(name, value, owners)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot save {path!r}: {error}") from None
    return _save.Contents("flax", list(tensors.values()), owners)


def _describe(name: str, value: Any, owners: list[object]) -> _save.Tensor:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | bool | int | float):
        raise TypeError(f"expected an array or a number, not {type(value).__name__}")
    if isinstance(value, bool | int | float):
        value = np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError("it is a typed key; save jax.random.key_data of it")
    if (dtype := _frameworks.name_of(value.dtype)) is None or _frameworks.bits(dtype) < 8:
        raise TypeError(f"an array of {value.dtype} cannot be saved")
    shape, whole = tuple(value.shape), (0,) * value.ndim
    if not isinstance(value, jax.Array):
        owners.append(array := np.asarray(value, order="C"))
        strides = _strides(shape, range(len(shape)))
        return _save.Tensor(
            name, dtype, shape, [_save.Box(whole, shape, strides, array.ctypes.data)]
        )
    owners.append(shards := value.block_until_ready().addressable_shards)
    where = _jax_leaves.boxes_of(value.sharding, shape)
    mesh = 0 if value.is_fully_addressable else _save.FIRST_COUNTS
    boxes = []
    for shard in shards:
        origin, extent = where[shard.device]
        layout = shard.data.format.layout
        if layout and layout.tiling:
            raise ValueError(f"its layout, {layout}, is tiled")
        strides = _strides(extent, layout.major_to_minor if layout else range(len(shape)))
        device = _jax_leaves.engine_device(shard.device)
        on_gpu = device.startswith("cuda") and "host" not in (value.sharding.memory_kind or "")
        address = shard.data.unsafe_buffer_pointer() if math.prod(extent) else 0
        boxes.append(_save.Box(origin, extent, strides, address, device if on_gpu else "", mesh))
    return _save.Tensor(name, dtype, shape, boxes)


def _strides(shape: Sequence[int], major_to_minor: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(major_to_minor):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
