"""Allocates this process's shards of some leaves, and makes global arrays of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax

from weightlift import _engine, _fill, _frameworks, _jax_pool
from weightlift._jax_donation import Guard
from weightlift._jax_leaves import Box, Leaf, engine_device

ALIGNMENT = {"cpu": _frameworks.JAX_ALIGNMENT, "cuda": 256}
# A region lives as long as any array in it. Small ones let a program free part of a model, and at
# this size little is lost to whole huge pages.
REGION_BYTES = 64 << 20


@dataclass(frozen=True)
class _Piece:
    """What one buffer holds."""

    device: str
    name: str
    box: Box
    dtype: str
    copy: int


class Memory:
    """`devices` and `shards` are for `_fill.fill`, after which `take_arrays` may be called once."""

    def __init__(self, leaves: Sequence[Leaf], stored: Mapping[str, _fill.Stored]) -> None:
        self._leaves = leaves
        self._pieces = [
            {device: _piece(leaf, number, device) for device in leaf.boxes}
            for number, leaf in enumerate(leaves)
        ]
        order = {name: number for number, name in enumerate(stored)}
        distinct = dict.fromkeys(piece for own in self._pieces for piece in own.values())
        self._buffers: dict[_Piece, _engine.Buffer] = {}
        regions = list(_regions(sorted(distinct, key=lambda p: order[p.name])))
        if regions:
            _fill.check_room(regions[0][0], sum(sum(sizes.values()) for _, sizes in regions))
        lacking: Counter[str] = Counter()
        for device, sizes in regions:
            lacking[device] += sum(sizes.values())
        with _jax_pool.explained(lambda: lacking):
            for device, sizes in regions:
                alignment = ALIGNMENT[device.split(":")[0]]
                buffers = _engine.allocate(device, [*sizes.values()], alignment)
                self._buffers.update(zip(sizes, buffers, strict=True))
                lacking[device] -= sum(sizes.values())

        self.devices = list(
            dict.fromkeys(p.device for p, buffer in self._buffers.items() if buffer.nbytes)
        )
        self.shards: dict[str, list[_fill.Shard]] = {}
        for piece, buffer in self._buffers.items():
            if buffer.nbytes:
                number = self.devices.index(piece.device)
                shard = _fill.Shard(*piece.box, piece.dtype, buffer.address, device=number)
                self.shards.setdefault(piece.name, []).append(shard)
        self.devices = self.devices or ["cpu:0"]

    def take_arrays(self) -> list[jax.Array]:
        buffers, self._buffers = self._buffers, {}
        return [
            assemble(
                leaf.tensor,
                leaf.sharding,
                [(device, piece.box[1], buffers[piece]) for device, piece in pieces.items()],
            )
            for leaf, pieces in zip(self._leaves, self._pieces, strict=True)
        ]


def assemble(
    tensor: _fill.Stored,
    sharding: jax.sharding.Sharding,
    shards: Sequence[tuple[jax.Device, tuple[int, ...], _engine.Buffer]],
    guard: Guard | None = None,
) -> jax.Array:
    """A global array from the shape and memory of each local device's shard.

    Memory that may be read-only needs a `guard`.
    """
    arrays = [_frameworks.to_jax(data, tensor.dtype, shape, on) for on, shape, data in shards]
    dtype = _frameworks.jax_dtype(tensor.dtype)
    whole = jax.make_array_from_single_device_arrays(tensor.shape, sharding, arrays, dtype=dtype)
    if guard is not None:
        guard.protect(whole, [data for _, _, data in shards])
    return whole


def _piece(leaf: Leaf, number: int, device: jax.Device) -> _Piece:
    # XLA never writes to host memory that it does not own, so equal shards there can be one.
    copy = 0 if device.platform == "cpu" else number
    return _Piece(engine_device(device), leaf.name, leaf.boxes[device], leaf.tensor.dtype, copy)


def _regions(pieces: Sequence[_Piece]) -> Iterator[tuple[str, dict[_Piece, int]]]:
    """The device of each region, and the sizes of its pieces."""
    filling: defaultdict[tuple[str, bool], dict[_Piece, int]] = defaultdict(dict)
    used: Counter[tuple[str, bool]] = Counter()
    for piece in pieces:
        # Packed types are converted, and then nothing should keep their region.
        key = piece.device, _frameworks.bits(piece.dtype) < 8
        filling[key][piece] = size = _frameworks.nbytes(piece.dtype, piece.box[1])
        used[key] += size
        if used[key] >= REGION_BYTES:
            del used[key]
            yield piece.device, filling.pop(key)
    for (device, _), sizes in filling.items():
        yield device, sizes
