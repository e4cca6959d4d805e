"""This rank's slices of a published version, as a checkpoint that fills are made from."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightlift import _engine, _fill, _frameworks
from weightlift._arguments import Reading
from weightlift._fill import Scan, Shard, Stored
from weightlift._group import Alone

Shards = Mapping[str, Sequence[Shard]]


class Slice(NamedTuple):
    """A box of a published tensor, and the type that it travels in."""

    name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    def covers(self, other: Slice, stored: Stored) -> bool:
        sides = zip(self.offsets, self.shape, other.offsets, other.shape, strict=True)
        inside = all(at <= start and start + size <= at + n for at, n, start, size in sides)
        return inside and self.dtype in (other.dtype, stored.dtype)


class Version(NamedTuple):
    found: _engine.Version
    number: int
    layout: int  # Equal for versions with the same tensors in the same places.


class Slices:
    """Stands for the versions of one layout. What has not been fetched ahead is read on demand."""

    def __init__(self, version: Version, allow_overflow: bool) -> None:
        self.version = version
        self.is_fetched = False
        # What has had to be read on demand, and had better be fetched ahead.
        self.missed: set[Slice] = set()
        self._allow_overflow = allow_overflow
        checkpoint = version.found.checkpoint(allow_overflow)
        kind = functools.cache(Stored)
        self.tensors = {name: kind(dtype, shape) for name, dtype, shape in checkpoint.contents()[0]}
        source = _fill.Source("the published weights", Reading(allow_overflow=allow_overflow))
        self._remote = Scan(source, self.tensors, checkpoint, 0, True, [])
        self._wanted: list[Slice] = []
        self._numbers: dict[str, dict[Slice, int]] = {}
        self._mirror: tuple[_engine.Mirror, Scan] | None = None

    @property
    def scan(self) -> Scan:
        """It follows `version`."""
        return dataclasses.replace(self._remote, filler=self.fill)

    def of(self, shards: Shards) -> Iterator[Slice]:
        """A cast that does not widen is made before the bytes travel."""
        for name, own in shards.items():
            yield from (self._slice(name, one) for one in own if math.prod(one.shape))

    def want(self, slices: Iterable[Slice]) -> None:
        """The mirror, and so the base for deltas, stays if they are the same as before."""
        by_name: dict[str, list[Slice]] = {}
        for one in sorted(set(slices), key=lambda one: (-math.prod(one.shape), one)):
            own = by_name.setdefault(one.name, [])
            if not (own and own[0].covers(one, self.tensors[one.name])):
                own.append(one)
        wanted = [one for name in self.tensors for one in by_name.get(name, ())]
        if self._mirror is not None and wanted == self._wanted:
            return
        self._mirror, self._numbers, self.is_fetched = None, {}, False
        indexes = {name: index for index, name in enumerate(self.tensors)}
        listed = [(indexes[one.name], *one[1:]) for one in wanted]
        mirror = _engine.Mirror(self.version.found, listed, self._allow_overflow)
        checkpoint = mirror.checkpoint()
        tensors = {name: Stored(dtype, shape) for name, dtype, shape in checkpoint.contents()[0]}
        self._mirror = mirror, Scan(self._remote.source, tensors, checkpoint, 0, True, [])
        self._wanted = wanted
        for number, one in enumerate(wanted):
            self._numbers.setdefault(one.name, {})[one] = number

    def fetch(self, subscriber: _engine.Subscriber) -> str:
        """Returns the report."""
        assert self._mirror is not None
        report = subscriber.fetch(self._mirror[0], self.version.number)
        self.is_fetched = True
        return report

    def fill(self, devices: Sequence[str], shards: Shards) -> dict[str, Any]:
        """As `Session.fill`."""
        near: dict[str, list[Shard]] = {}
        far: dict[str, list[Shard]] = {}
        for name, own in shards.items():
            for shard in own:
                if found := self._in_mirror(self._slice(name, shard), shard):
                    near.setdefault(found[0], []).append(found[1])
                else:
                    far.setdefault(name, []).append(shard)
        report: dict[str, Any] = {"warnings": []}
        if far:
            self.missed.update(self.of(far))
            checkpoint = self.version.found.checkpoint(self._allow_overflow)
            remote = dataclasses.replace(self._remote, checkpoint=checkpoint)
            report = _fill.fill(Alone(), remote, devices, far)
        if near and self._mirror is not None:
            report = _fill.fill(Alone(), self._mirror[1], devices, near)
        return report

    def _slice(self, name: str, shard: Shard) -> Slice:
        stored = self.tensors[name].dtype
        widens = _frameworks.bits(shard.dtype) > _frameworks.bits(stored)
        return Slice(
            name, tuple(shard.offsets), tuple(shard.shape), stored if widens else shard.dtype
        )

    def _in_mirror(self, wanted: Slice, shard: Shard) -> tuple[str, Shard] | None:
        own = self._numbers.get(wanted.name, {}) if self.is_fetched else {}
        covering = (one for one in own if one.covers(wanted, self.tensors[wanted.name]))
        if (held := wanted if wanted in own else next(covering, None)) is None:
            return None
        offsets = tuple(at - start for at, start in zip(shard.offsets, held.offsets, strict=True))
        if held.dtype == "F4":
            *shape, last = shard.shape
            shard = shard._replace(shape=(*shape, last // 2), dtype="U8")
            offsets = (*offsets[:-1], offsets[-1] // 2)
        return str(own[held]), shard._replace(offsets=offsets)
