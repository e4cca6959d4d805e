"""Keeps XLA from writing to read-only memory when an array over it is donated.

On a GPU, XLA reuses a donated buffer for a result, whoever owns the memory. It does not take one
that is exported through DLPack, so each read-only buffer is exported, and the capsule is held.

The capsule keeps the buffer and so the lease, and must go when the program's last array over that
buffer does. JAX makes such arrays unseen: shards, and global arrays assembled from them. So when
the arrays known here are gone, those that JAX lists as live are searched for others.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jax

    from weightlift._engine import Buffer


class _Hold:
    """An export of one shard's buffer, through arrays that the program is never given."""

    def __init__(self, shard: jax.Array) -> None:
        import jax

        self.platform: str = next(iter(shard.devices())).platform
        self.address = shard.unsafe_buffer_pointer()
        self.size = shard.size
        exported, self._spare = (
            jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
            for _ in range(2)
        )
        # JAX exports the second of these, which it caches in the first.
        self.arrays = [exported, exported.addressable_data(0), self._spare]
        self._capsule = exported.__dlpack__()
        # Some programs delete all of jax.live_arrays(). XLA aborts if that leaves an exported
        # buffer with no array.
        for array in self.arrays:
            vars(array)["delete"] = self.release
        _holds.add(self)

    def release(self) -> None:
        """Deletes the buffer, in every array that has it."""
        try:
            _holds.remove(self)
        except KeyError:
            return
        # First, so that an array that the search missed gives an error and never a write.
        type(self._spare).delete(self._spare)
        del self._capsule, self._spare
        self.arrays = []


# Only `release` ends a hold. If a search is interrupted, the lease stays and so does the guard.
_holds: set[_Hold] = set()


class Guard:
    """Protects arrays that share their leases, so that one search serves them all.

    Each array refers to its guard. The search runs once nothing does.
    """

    def __init__(self, holds: Iterable[_Hold] = ()) -> None:
        self._holds = list(holds)
        weakref.finalize(self, _hand_over, self._holds).atexit = False

    def protect(self, array: jax.Array, buffers: Iterable[Buffer]) -> None:
        """For each shard of `array` that lies in a read-only one of `buffers`, and is no copy."""
        addresses = {buffer.address for buffer in buffers if buffer.read_only and buffer.nbytes}
        if not addresses:
            return
        shards = (shard.data for shard in array.addressable_shards)
        if holds := [_Hold(one) for one in shards if one.unsafe_buffer_pointer() in addresses]:
            self._holds += holds
            self.last_as_long_as(array)

    def last_as_long_as(self, array: jax.Array) -> None:
        vars(array).setdefault("_weightlift_guards", []).append(self)


def _hand_over(holds: list[_Hold]) -> None:
    """Gives a new guard the holds whose buffers can still be reached, and releases the others."""
    heirs = list(_arrays_over(holds))
    reached = {address for _, address in heirs}
    if heirs:
        guard = Guard(hold for hold in holds if hold.address in reached)
        for array, _ in heirs:
            guard.last_as_long_as(array)
    for hold in holds:
        if hold.address not in reached:
            hold.release()


def _arrays_over(holds: list[_Hold]) -> Iterator[tuple[jax.Array, int]]:
    """The program's arrays that have a shard in the memory of one of `holds`, with its address."""
    import jax

    addresses, sizes = {hold.address for hold in holds}, {hold.size for hold in holds}
    platforms = {hold.platform for hold in holds}
    live = [array for platform in platforms for array in jax.live_arrays(platform)]
    ours = {id(array) for hold in _holds.copy() for array in hold.arrays}
    for array in live:
        if id(array) in ours:
            continue
        try:
            shards = [shard.data for shard in array.addressable_shards]
        except RuntimeError:  # Another thread has deleted or donated it.
            continue
        for shard in shards:
            if shard.size in sizes and (address := _address_of(shard)) in addresses:
                yield array, address


def _address_of(shard: jax.Array) -> int:
    """0 for one that is deleted, or still being computed, whose address could mean a wait."""
    try:
        return shard.unsafe_buffer_pointer() if shard.is_ready() else 0
    except RuntimeError:
        return 0
