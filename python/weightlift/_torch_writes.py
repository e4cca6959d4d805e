"""Turns matched tensors into the addresses that the engine writes to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from weightlift import _fill, _torch_overlaps
from weightlift._fill import Shard
from weightlift._torch_overlaps import Staged
from weightlift._torch_targets import Match
from weightlift._torch_tensors import new_storage, view_key

# Into a strided view with shorter rows, torch copies from a temporary faster than we write.
_SHORTEST_ROW_BYTES = 256


class Pass(NamedTuple):
    """One job of a load."""

    # It reads only tensors that share memory, which are compared before any tensor is written.
    ahead: bool
    kind: str  # Of device.


class Writes:
    """The memory that a load writes to, and what is left to copy afterwards."""

    def __init__(self) -> None:
        self._changed: list[torch.Tensor] = []
        self._gpus: set[torch.device] = set()
        self._temporaries: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._clusters: list[list[Staged]] = []
        self._passes: dict[Pass, tuple[list[str], dict[str, list[Shard]]]] = {}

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
        views = list(memories)
        for index, (target, memory) in enumerate(zip(targets, memories, strict=True)):
            ahead = index in shared
            if index in staged or not _takes_writes(memory, target.dtype):
                storage = new_storage(memory.nbytes, memory.device)
                views[index] = memory.new_empty(0).set_(storage, 0, memory.shape)
                if not ahead:
                    self._temporaries.append((memory, views[index]))
            kind = memory.device.type
            device = str(memory.device) if kind == "cuda" else "cpu:0"
            devices, shards = self._passes.setdefault(Pass(ahead, kind), ([], {}))
            if device not in devices:
                devices.append(device)
            view = views[index]
            strides = () if view.is_contiguous() else view.stride()
            box = target.offsets, target.shape, target.dtype
            shard = Shard(*box, view.data_ptr(), strides, devices.index(device))
            shards.setdefault(target.source, []).append(shard)
        self._clusters = [[Staged(targets[i], memories[i], views[i]) for i in c] for c in clusters]
        self._gpus = {memory.device for memory in memories if memory.is_cuda}

    @property
    def passes(self) -> list[Pass]:
        """At least one."""
        return list(self._passes) or [Pass(False, "cpu")]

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

    def of_pass(self, which: Pass) -> tuple[list[str], dict[str, list[Shard]]]:
        """The devices and shards for `Session.fill`. The pass may be only another rank's."""
        return self._passes.get(which, (["cpu:0"], {}))

    def finish(self) -> None:
        for memory, temporary in self._temporaries:
            memory.copy_(temporary)
        self._temporaries.clear()


def _takes_writes(memory: torch.Tensor, dtype: str) -> bool:
    """Whether the engine is to write straight into it."""
    if memory.is_conj() or memory.is_neg():
        return False
    return memory.is_contiguous() or (
        dtype != "F4"  # Torch's strides count pairs of them.
        and memory.stride(-1) == 1
        and memory.size(-1) * memory.element_size() >= _SHORTEST_ROW_BYTES
    )
