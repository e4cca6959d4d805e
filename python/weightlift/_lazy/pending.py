"""The copies that have been recorded and not yet made, by the memory that they go to."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightlift._lazy.locks import Locks, StorageRef
from weightlift._lazy.recipe import Piece


class Region(NamedTuple):
    """The bytes of a strided view, by address. Host and GPU memory share one address space."""

    start: int
    stop: int
    width: int  # Of an element.
    axes: tuple[tuple[int, int], ...]  # Length and stride.

    @staticmethod
    def of(tensor: torch.Tensor, base: int) -> Region:
        """Of a tensor that is not empty, whose storage is at `base`."""
        width = tensor.element_size()
        start = base + tensor.storage_offset() * width
        if tensor.is_contiguous():
            return Region.of_bytes(start, tensor.nbytes)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        axes = tuple((count, stride * width) for count, stride in steps if count > 1)
        return Region(start, start + _reach(axes) + width, width, axes)

    @staticmethod
    def of_bytes(start: int, size: int) -> Region:
        return Region(start, start + size, size, ())

    def repeats_itself(self) -> bool:
        """Whether two of its elements may be the same bytes."""
        reach = self.width
        for count, stride in sorted(self.axes, key=lambda axis: axis[1]):
            if stride < reach:
                return True
            reach += (count - 1) * stride
        return False

    def may_overlap(self, other: Region) -> bool:
        if self.start >= other.stop or other.start >= self.stop:
            return False
        # Two ranges of columns interleave, but lie apart within each row.
        for pitch in {stride for _, stride in self.axes + other.axes if stride}:
            ahead = (other.start - self.start) % pitch
            if self._width_within(pitch) <= ahead <= pitch - other._width_within(pitch):
                return False
        return True

    def _width_within(self, pitch: int) -> int:
        return _reach([axis for axis in self.axes if axis[1] % pitch]) + self.width


class Write(NamedTuple):
    """A copy of stored bytes into a view. It lapses if the view's storage is freed."""

    region: Region
    storage: StorageRef
    dtype: torch.dtype
    delivered: str  # The type that the engine is to deliver, which is as wide as `dtype`.
    pieces: list[Piece]


class Pending:
    """Writes of which no two overlap, so that their order does not matter."""

    def __init__(self, locks: Locks) -> None:
        self._locks = locks
        # Stretches of memory that do not touch, in rising order, and the writes within each.
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._writes: list[list[Write]] = []

    def __bool__(self) -> bool:
        return bool(self._starts)

    def add(self, write: Write) -> None:
        """After `take` of its region."""
        self._locks.change(write.storage, writes=1)
        start, stop = write.region[:2]
        near = self._near(write.region)
        if near.start == near.stop:
            self._starts.insert(near.start, start)
            self._stops.insert(near.start, stop)
            self._writes.insert(near.start, [write])
            return
        writes = [one for stretch in self._writes[near] for one in stretch]
        self._starts[near] = [min([start, *self._starts[near]])]
        self._stops[near] = [max([stop, *self._stops[near]])]
        self._writes[near] = [[*writes, write]]

    def take(self, region: Region) -> list[Write]:
        """Removes those that may overlap it."""
        near = self._near(region)
        taken: list[Write] = []
        for index in reversed(range(near.start, near.stop)):
            left: list[Write] = []
            for write in self._writes[index]:
                (taken if region.may_overlap(write.region) else left).append(write)
            if left:
                self._writes[index] = left
            else:
                del self._starts[index], self._stops[index], self._writes[index]
        for write in taken:
            self._locks.change(write.storage, writes=-1)
        return taken

    def take_all(self) -> list[Write]:
        taken = [write for stretch in self._writes for write in stretch]
        self._starts, self._stops, self._writes = [], [], []
        for storage, count in Counter(write.storage for write in taken).items():
            self._locks.change(storage, writes=-count)
        return taken

    def _near(self, region: Region) -> slice:
        first = bisect.bisect_right(self._stops, region.start)
        return slice(first, bisect.bisect_left(self._starts, region.stop, first))


def _reach(axes: Sequence[tuple[int, int]]) -> int:
    return sum((count - 1) * stride for count, stride in axes)
