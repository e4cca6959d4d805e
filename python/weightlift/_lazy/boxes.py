"""Divides a copy between two strided views into boxes of its source. Sizes are in elements."""

import functools
import math
from typing import NamedTuple

# One dimension of a copy: its length, its stride in the source, and that in the destination.
Axis = tuple[int, int, int]

# Beyond these, it is quicker to read the tensor and let torch copy.
_MOST_BOXES = 4096
_FEWEST_ELEMENTS = 64


class NotBoxesError(Exception):
    """The view repeats elements, or its boxes would be too many or too small."""


class Box(NamedTuple):
    """A rectangular part of the source, with its strides and first element in the destination."""

    origin: tuple[int, ...]
    extent: tuple[int, ...]
    strides: tuple[int, ...]
    to: int


@functools.lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of an array with no gaps."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(maxsize=4096)  # Layers and experts repeat a few geometries.
def boxes(shape: tuple[int, ...], offset: int, axes: tuple[Axis, ...]) -> tuple[Box, ...]:
    """The source is row-major of `shape`, and the view, which is not empty, starts at `offset`."""
    merged: list[Axis] = []
    for count, step, to in sorted((axis for axis in axes if axis[0] > 1), key=lambda a: a[1]):
        if step == 0:
            raise NotBoxesError
        if merged and (step, to) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * count, *merged[-1][1:])
        else:
            merged.append((count, step, to))
    found: list[Box] = []
    _divide(shape, row_major(shape), offset, merged, 0, found)
    return tuple(found)


def _divide(
    shape: tuple[int, ...],
    steps: tuple[int, ...],
    offset: int,
    axes: list[Axis],
    start: int,
    found: list[Box],
) -> None:
    """`axes` are innermost first. Each takes a dimension of the source, or is cut until it can."""
    origin = tuple(offset // step % size for step, size in zip(steps, shape, strict=True))
    free = {step: dim for dim, step in enumerate(steps) if shape[dim] > 1}
    extent, strides = [1] * len(shape), [1] * len(shape)
    for index, (count, step, to) in enumerate(axes):
        if count == 1:
            continue
        before, after = axes[:index], axes[index + 1 :]
        dim = free.pop(step, None)
        if dim is None:
            if math.prod(extent) < _FEWEST_ELEMENTS or len(found) + count > _MOST_BOXES:
                raise NotBoxesError
            for i in range(count):
                _divide(shape, steps, offset + i * step, before + after, start + i * to, found)
            return
        size = shape[dim]
        if count <= size - origin[dim]:
            extent[dim], strides[dim] = count, to
            continue
        if origin[dim] == 0 and count % size == 0:
            folded = [(size, step, to), (count // size, step * size, to * size)]
            _divide(shape, steps, offset, before + folded + after, start, found)
            return
        cut = size - origin[dim] if origin[dim] else count - count % size
        for first, length in (0, cut), (cut, count - cut):
            part = [*before, (length, step, to), *after]
            _divide(shape, steps, offset + first * step, part, start + first * to, found)
        return
    found.append(Box(origin, tuple(extent), tuple(strides), start))
