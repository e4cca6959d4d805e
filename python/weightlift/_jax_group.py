"""The processes that own some JAX devices, as a group that talks through JAX's key-value store."""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax._src import distributed  # JAX has no public way to its store.

from weightlift import _fill

FAN_OUT = 8
# A wait has no limit, since JAX's heartbeats notice a dead process. This only lets Ctrl-C in.
WAIT_MILLISECONDS = 1000

_calls: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)


def owners(devices: Iterable[jax.Device]) -> _fill.Group:
    """A fresh group of the devices' processes. One that is not among them is alone.

    Processes that are in several groups together must ask for those in the same order.
    """
    devices = list(devices)
    members = tuple(sorted({device.process_index for device in devices}))
    if len(members) < 2 or (own := devices[0].client.process_index()) not in members:
        return _fill.Alone()
    state = distributed.global_state
    if state.client is None:
        raise RuntimeError("the devices are in several processes, but jax.distributed is not up")
    mask = sum(1 << member for member in members)
    prefix = f"weightlift/{mask:x}/{next(_calls[members])}"
    host = (state.coordinator_address or "").rpartition(":")[0].strip("[]")
    return StoreGroup(state.client, prefix, members.index(own), len(members), host or None)


class StoreGroup:
    """Gathers up a tree of ranks and hands the result down, so no rank calls the store often.

    Each key has one reader, which deletes it. No other group may have the same `prefix`.
    """

    def __init__(self, client: Any, prefix: str, rank: int, size: int, landmark: str | None):
        self.rank, self.size, self.landmark = rank, size, landmark
        self._client, self._prefix = client, prefix
        self._rounds = itertools.count()

    def all_gather(self, data: bytes) -> list[bytes]:
        folder = f"{self._prefix}/{next(self._rounds)}"
        children = range(self.size)[self.rank * FAN_OUT + 1 :][:FAN_OUT]
        gathered = {str(self.rank): data.decode("latin-1")}
        for child in children:
            gathered |= _unpack(self._take(f"{folder}/from/{child}"))
        packed = zlib.compress(json.dumps(gathered).encode(), 1)
        if self.rank > 0:
            self._client.key_value_set_bytes(f"{folder}/from/{self.rank}", packed)
            packed = self._take(f"{folder}/to/{self.rank}")
        for child in children:
            self._client.key_value_set_bytes(f"{folder}/to/{child}", packed)
        gathered = _unpack(packed)
        return [gathered[str(rank)].encode("latin-1") for rank in range(self.size)]

    def _take(self, key: str) -> bytes:
        while True:
            try:
                value: bytes = self._client.blocking_key_value_get_bytes(key, WAIT_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith("DEADLINE_EXCEEDED"):
                    raise
            else:
                self._client.key_value_delete(key)
                return value


def _unpack(packed: bytes) -> dict[str, str]:
    return dict(json.loads(zlib.decompress(packed)))
