"""What every part of the cluster benchmark is told."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from bench import rig
from bench.settings import Settings


@dataclass(frozen=True)
class Options:
    settings: Settings
    hosts: Sequence[int]
    layouts: Sequence[str]
    transports: Sequence[str]
    peers: Sequence[str]
    store_rate: float  # Bytes a second.

    @property
    def store(self) -> Path:
        return self.settings.folder / "store"

    def fresh_rig(self, hosts: int, round_trip_ms: float = 0) -> AbstractContextManager[rig.Rig]:
        return rig.started(self.store, hosts, self.store_rate, round_trip_ms)
