"""Turns matched tensors into the addresses that the engine writes to."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from weightlift import _fill, _torch_overlaps
from weightlift._fill import Shard
from weightlift._torch_overlaps import Staged
from weightlift._torch_targets import Match
from weightlift._torch_tensors import new_storage, view_key


class Pass(NamedTuple):
    """Within a pass, a device takes one box of each stored tensor."""

    # It reads only tensors that share memory, which are compared before any tensor is written.
    ahead: bool
    kind: str  # Of device.
    turn: int


class Writes:
    def __init__(self) -> None:
        self._changed: list[torch.Tensor] = []
        self._gpus: set[torch.device] = set()
        self._temporaries: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._clusters: list[list[Staged]] = []
        self._passes: dict[Pass, dict[str, dict[str, Shard]]] = {}  # Then by name and device.

    def add(self, match: Match, memory_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Called once."""
        # Empty shards count as changed too, so that all ranks' versions move alike.
        self._changed = [target.tensor for target in match.targets]
        self._temporaries = [(memory_of(tensor), values) for tensor, values in match.constants]
        targets = [target for target in match.targets if math.prod(target.shape)]
        memories = [memory_of(target.tensor) for target in targets]
        self._changed += memories
        clusters = _torch_overlaps.clusters(memories)
        shared = {index for cluster in clusters for index in cluster}
        # Nobody sees a meta tensor's memory yet, so one of its copies can go straight there.
        staged = shared - {
            cluster[-1]
            for cluster in clusters
            if targets[cluster[-1]].tensor.is_meta
            and len({view_key(memories[index]) for index in cluster}) == 1
        }
        if staged:
            _fill.check_room("cpu:0", sum(memories[i].nbytes for i in staged if memories[i].is_cpu))
        landings = list(memories)
        turns: Counter[tuple[bool, str, str]] = Counter()
        for index, (target, memory) in enumerate(zip(targets, memories, strict=True)):
            ahead = index in shared
            if index in staged or not memory.is_contiguous() or memory.is_conj() or memory.is_neg():
                storage = new_storage(memory.nbytes, memory.device)
                landings[index] = memory.new_empty(0).set_(storage, 0, memory.shape)
                if not ahead:
                    self._temporaries.append((memory, landings[index]))
            kind = memory.device.type
            device = str(memory.device) if kind == "cuda" else "cpu:0"
            turn = turns[ahead, target.source, device]
            turns[ahead, target.source, device] += 1
            shard = Shard(target.offsets, target.shape, target.dtype, landings[index].data_ptr())
            shards = self._passes.setdefault(Pass(ahead, kind, turn), {})
            shards.setdefault(target.source, {})[device] = shard
        self._clusters = [
            [Staged(targets[i], memories[i], landings[i]) for i in c] for c in clusters
        ]
        self._gpus = {memory.device for memory in memories if memory.is_cuda}

    @property
    def passes(self) -> list[Pass]:
        """At least one."""
        return list(self._passes) or [Pass(False, "cpu", 0)]

    def wait_for_streams(self) -> None:
        if torch.cuda.is_initialized():
            # Host memory can be the end of a queued copy from the current device.
            host = any(one.kind == "cpu" for one in self._passes)
            for device in self._gpus | ({None} if host else set()):
                torch.cuda.current_stream(device).synchronize()

    def conflicts(self) -> list[str]:
        """Called once, after the passes that go ahead. It lets go of the surplus copies."""
        clusters, self._clusters = self._clusters, []
        for cluster in clusters:
            distinct = {view_key(one.memory): (one.memory, one.values) for one in cluster}
            self._temporaries += distinct.values()
        return list(filter(None, map(_torch_overlaps.conflict, clusters)))

    def mark_changed(self) -> None:
        for tensor in self._changed:
            torch.autograd.graph.increment_version(tensor)

    def of_pass(self, which: Pass) -> tuple[list[str], dict[str, list[Shard | None]]]:
        """The devices and shards for `_fill.fill`. The pass may be only another rank's."""
        shards = self._passes.get(which, {})
        devices = sorted({device for own in shards.values() for device in own}) or ["cpu:0"]
        return devices, {name: [own.get(d) for d in devices] for name, own in shards.items()}

    def finish(self) -> None:
        for memory, landing in self._temporaries:
            memory.copy_(landing)
        self._temporaries.clear()
