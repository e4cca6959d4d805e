"""Turns matched tensors into the addresses that the engine writes to."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from weightlift._fill import Shard
from weightlift._torch_targets import Target
from weightlift._torch_tensors import extent

# A kind of device and a turn. Within a pass, a device takes one box of each stored tensor.
Pass = tuple[str, int]


class Writes:
    def __init__(self) -> None:
        self._changed: list[torch.Tensor] = []
        self._gpus: set[torch.device] = set()
        self._temporaries: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._passes: dict[Pass, dict[str, dict[str, Shard]]] = {}  # Then by name and device.

    def add(
        self, targets: Sequence[Target], memory_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Called once."""
        # Empty shards count as changed too, so that all ranks' versions move alike.
        self._changed = [target.tensor for target in targets]
        targets = [target for target in targets if math.prod(target.shape)]
        memories = [memory_of(target.tensor) for target in targets]
        self._changed += memories
        overlapping = _overlapping(memories)
        turns: Counter[tuple[str, str]] = Counter()
        for index, (target, memory) in enumerate(zip(targets, memories, strict=True)):
            landing = memory
            plain = memory.is_contiguous() and not memory.is_conj() and not memory.is_neg()
            if not plain or index in overlapping:
                landing = torch.empty(memory.shape, dtype=memory.dtype, device=memory.device)
                self._temporaries.append((memory, landing))
            kind = memory.device.type
            device = str(memory.device) if kind == "cuda" else "cpu:0"
            shards = self._passes.setdefault((kind, turns[target.source, device]), {})
            shard = Shard(target.offsets, target.shape, target.dtype, landing.data_ptr())
            shards.setdefault(target.source, {})[device] = shard
            turns[target.source, device] += 1
        self._gpus = {memory.device for memory in memories if memory.is_cuda}

    @property
    def passes(self) -> list[Pass]:
        """At least one."""
        return list(self._passes) or [("cpu", 0)]

    def wait_for_streams(self) -> None:
        if torch.cuda.is_initialized():
            # Host memory can be the end of a queued copy from the current device.
            host = any(kind == "cpu" for kind, _ in self._passes)
            for device in self._gpus | ({None} if host else set()):
                torch.cuda.current_stream(device).synchronize()

    def mark_changed(self) -> None:
        for tensor in self._changed:
            torch.autograd.graph.increment_version(tensor)

    def of_pass(self, kind: str, turn: int) -> tuple[list[str], dict[str, list[Shard | None]]]:
        """The devices and shards for `_fill.fill`. The pass may be only another rank's."""
        shards = self._passes.get((kind, turn), {})
        devices = sorted({device for own in shards.values() for device in own}) or ["cpu:0"]
        return devices, {name: [own.get(d) for d in devices] for name, own in shards.items()}

    def finish(self) -> None:
        for memory, landing in self._temporaries:
            memory.copy_(landing)
        self._temporaries.clear()


def _overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The indexes of those whose memory another reaches into. They must be written in order."""
    spans = sorted((t.data_ptr(), t.data_ptr() + extent(t), i) for i, t in enumerate(tensors))
    found: set[int] = set()
    reach, furthest = 0, -1
    for start, stop, index in spans:
        if start < reach:
            found |= {index, furthest}
        if stop > reach:
            reach, furthest = stop, index
    return found
