"""Where the values of a lazy tensor come from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightlift import _frameworks
from weightlift._fill import Scan
from weightlift._lazy.boxes import Axis, Box, boxes, row_major


class Piece(NamedTuple):
    """A box of a stored tensor, in torch's elements, and its place in a destination's storage."""

    scan: Scan
    name: str
    box: Box


class Part(NamedTuple):
    """A box of a Recipe that is a copy of a strided view of another."""

    origin: tuple[int, ...]
    extent: tuple[int, ...]
    parent: Recipe
    offset: int
    strides: tuple[int, ...]


class Recipe(NamedTuple):
    """A row-major array that the engine can deliver: a stored tensor, or copies of such arrays."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it.
    exact: bool  # Whether no cast has rounded it, so that another cast can take that one's place.
    stored: tuple[Scan, str] | None
    parts: tuple[Part, ...] = ()

    def cast(self, seen_as: torch.dtype, wanted: torch.dtype) -> str | None:
        """The type to ask the engine for, if it can make `wanted` of a view of type `seen_as`."""
        if wanted == seen_as:
            return self.dtype
        if not self.exact or seen_as != _frameworks.torch_dtype(self.dtype):
            return None
        return _frameworks.cast_to(self.dtype, wanted, _frameworks.torch_dtype)

    def pieces(self, offset: int, axes: tuple[Axis, ...], to: int) -> list[Piece]:
        """For a copy from the view at `offset` to the one at `to`. Raises NotBoxesError."""
        found = boxes(self.shape, offset, axes)
        if self.stored is not None:
            scan, name = self.stored
            return [Piece(scan, name, Box(*box[:3], box.to + to)) for box in found]
        return [piece for box in found for part in self.parts for piece in _within(part, box, to)]

    def whole(self) -> list[Piece]:
        """For a copy into a row-major array. Raises NotBoxesError."""
        return self.pieces(0, ((math.prod(self.shape), 1, 1),), 0)


def of_stored(scan: Scan, name: str) -> Recipe:
    stored = scan.tensors[name]
    shape = _frameworks.torch_shape(stored.dtype, stored.shape)
    return Recipe(shape, stored.dtype, True, (scan, name))


def joined(
    views: Sequence[tuple[Recipe, torch.Tensor]], along: int, like: torch.Tensor, dtype: str
) -> Recipe:
    """The storage of `like`, which has no gaps, with these views copied into it end to end."""
    order = sorted(range(like.ndim), key=like.stride().__getitem__, reverse=True)
    parts, at = [], 0
    for parent, view in views:
        origin = tuple(at if dim == along else 0 for dim in order)
        extent, strides = (tuple(of[dim] for dim in order) for of in (view.shape, view.stride()))
        parts.append(Part(origin, extent, parent, view.storage_offset(), strides))
        at += view.shape[along] if like.ndim else 0
    exact = all(parent.exact and dtype in ("F32", parent.dtype) for parent, _ in views)
    return Recipe(tuple(like.shape[dim] for dim in order), dtype, exact, None, tuple(parts))


def is_row_major(box: Box) -> bool:
    steps = zip(box.extent, box.strides, row_major(box.extent), strict=True)
    return all(count == 1 or stride == wanted for count, stride, wanted in steps)


def _within(part: Part, box: Box, to: int) -> list[Piece]:
    offset, to, axes = part.offset, to + box.to, []
    for dim, (first, own) in enumerate(zip(box.origin, part.origin, strict=True)):
        start = max(first, own)
        count = min(first + box.extent[dim], own + part.extent[dim]) - start
        if count <= 0:
            return []
        offset += (start - own) * part.strides[dim]
        to += (start - first) * box.strides[dim]
        axes.append((count, part.strides[dim], box.strides[dim]))
    return part.parent.pieces(offset, tuple(axes), to)
