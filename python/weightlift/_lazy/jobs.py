"""Turns recorded copies into the engine's jobs."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightlift import _frameworks
from weightlift._fill import Scan, Shard
from weightlift._lazy import recipe
from weightlift._lazy.boxes import Box
from weightlift._lazy.pending import Region, Write
from weightlift._lazy.recipe import Piece, is_row_major
from weightlift._torch_tensors import SHORTEST_ROW_BYTES, new_storage

# As Session.fill.
Fill = Callable[[Scan, Sequence[str], Mapping[str, Sequence[Shard]]], dict[str, Any]]


class Put(NamedTuple):
    """A piece of a Write whose storage is alive."""

    piece: Piece
    write: Write
    storage: torch.UntypedStorage

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.piece.box.extent) * self.write.dtype.itemsize)

    def view(self) -> torch.Tensor:
        box = self.piece.box
        empty = torch.empty(0, dtype=self.write.dtype, device=self.storage.device)
        return empty.set_(self.storage, box.to, box.extent, box.strides)


class Job:
    """One pass over one checkpoint, into one kind of device."""

    def __init__(self) -> None:
        self.direct: list[Put] = []
        # These are read into temporaries, from which torch copies: a transpose, for one.
        self.indirect: list[Put] = []
        self.temporary_bytes = 0

    def run(self, scan: Scan, fill: Fill) -> dict[str, Any]:
        devices: dict[torch.device, int] = {}
        shards: dict[str, list[Shard]] = {}
        temporaries = [new_storage(put.nbytes, put.storage.device) for put in self.indirect]
        for put, temporary in [
            *((put, None) for put in self.direct),
            *zip(self.indirect, temporaries, strict=True),
        ]:
            piece, write, storage = put
            device = devices.setdefault(storage.device, len(devices))
            if temporary is None:
                shard = shard_of(piece.box, write.delivered, storage.data_ptr(), device)
            else:
                shard = shard_of(
                    piece.box, write.delivered, temporary.data_ptr(), device, packed=True
                )
            shards.setdefault(piece.name, []).append(shard)
        if torch.cuda.is_initialized():
            for place in devices:  # Work on any stream may still be using that memory.
                torch.cuda.synchronize(place if place.type == "cuda" else None)
        names = [str(place) if place.type == "cuda" else "cpu:0" for place in devices]
        report = fill(scan, names or ["cpu:0"], shards)
        for put, temporary in zip(self.indirect, temporaries, strict=True):
            view = put.view()
            view.copy_(view.new_empty(0).set_(temporary, 0, view.shape))
        return report


def puts_of(writes: Iterable[Write]) -> list[Put]:
    puts = []
    for write in writes:
        if (storage := write.storage()) is None:
            continue
        if (
            not 0
            <= write.region.start - storage.data_ptr()
            <= storage.nbytes() - (write.region.stop - write.region.start)
        ):
            raise RuntimeError(
                f"the memory that {write.pieces[0].name!r} was copied into has been resized"
            )
        puts += [Put(piece, write, storage) for piece in write.pieces]
    return puts


def witness(scan: Scan, name: str) -> Put:
    """Reads a tensor's first element, so that a job checks the version of its file."""
    own = recipe.of_stored(scan, name)
    dtype = _frameworks.torch_dtype(own.dtype)
    storage = torch.UntypedStorage(dtype.itemsize, device="cpu")
    [piece] = own.pieces(0, (), 0)
    region = Region.of_bytes(storage.data_ptr(), dtype.itemsize)
    return Put(piece, Write(region, weakref.ref(storage), dtype, own.dtype, [piece]), storage)


def plan(puts: Iterable[Put]) -> dict[tuple[Scan, str], list[Job]]:
    """By checkpoint and kind of device. There are several where temporaries outgrow the staging."""
    jobs: dict[tuple[Scan, str], list[Job]] = {}
    for put in puts:
        key = put.piece.scan, put.storage.device.type
        own = jobs.get(key) or jobs.setdefault(key, [Job()])
        if has_long_rows(put.piece.box, put.write.delivered):
            own[0].direct.append(put)
            continue
        budget = put.piece.scan.source.staging_budget
        if own[-1].indirect and own[-1].temporary_bytes + put.nbytes > budget // 2:
            own.append(Job())
        own[-1].indirect.append(put)
        own[-1].temporary_bytes += put.nbytes
    return jobs


def has_long_rows(box: Box, dtype: str) -> bool:
    """Whether the engine writes it faster than torch would from a temporary."""
    if dtype == "F4":  # Torch's strides count pairs of them.
        return is_row_major(box)
    run = 1
    for count, stride in zip(reversed(box.extent), reversed(box.strides), strict=True):
        if count > 1 and stride != run:
            return run * _frameworks.bits(dtype) >= 8 * SHORTEST_ROW_BYTES
        run *= count
    return True


def shard_of(box: Box, dtype: str, base: int, device: int, packed: bool = False) -> Shard:
    """Into the storage at `base`: at the box's place or, if `packed`, row-major at its start."""
    origin, extent, strides = box.origin, box.extent, () if packed else box.strides
    if dtype == "F4":
        origin, extent, strides = (*origin[:-1], 2 * origin[-1]), (*extent[:-1], 2 * extent[-1]), ()
    address = base if packed else base + box.to * max(1, _frameworks.bits(dtype) // 8)
    return Shard(origin, extent, dtype, address, strides, device)
