"""Turns matched tensors into the addresses that the engine writes to."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from weightlift import _fill, _frameworks, _torch_overlaps
from weightlift._fill import Shard
from weightlift._lazy import jobs
from weightlift._torch_contents import Contents
from weightlift._torch_overlaps import Staged
from weightlift._torch_targets import Match, Target
from weightlift._torch_tensors import SHORTEST_ROW_BYTES, new_storage, view_key

UNDEFINED = "(the contents of the tensors being loaded are now undefined)"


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
        self._witnesses: list[jobs.Put] = []
        self._clusters: list[list[Staged]] = []
        self._passes: dict[Pass, tuple[list[str], dict[str, list[Shard]]]] = {}

    def add(
        self, match: Match, memory_of: Callable[[torch.Tensor], torch.Tensor], contents: Contents
    ) -> None:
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
            if index in staged or not _takes_writes(memory):
                views[index] = _like(memory, memory.shape)
                if not ahead:
                    self._temporaries.append((memory, views[index]))
            kind = memory.device.type
            device = str(memory.device) if kind == "cuda" else "cpu:0"
            devices, shards = self._passes.setdefault(Pass(ahead, kind), ([], {}))
            if device not in devices:
                devices.append(device)
            for name, shard in self._shards(
                target, views[index], contents, private=ahead or views[index] is not memory
            ):
                shards.setdefault(name, []).append(shard._replace(device=devices.index(device)))
        self._clusters = [[Staged(targets[i], memories[i], views[i]) for i in c] for c in clusters]
        self._witnesses = contents.recorder.reader.witnesses()
        for put in self._witnesses:
            devices, shards = self._passes.setdefault(Pass(False, "cpu"), (["cpu:0"], {}))
            shard = jobs.shard_of(put.piece.box, put.write.delivered, put.storage.data_ptr(), 0)
            shards.setdefault(put.piece.name, []).append(shard)
        self._gpus = {memory.device for memory in memories if memory.is_cuda}

    def _shards(
        self, target: Target, view: torch.Tensor, contents: Contents, private: bool
    ) -> Iterator[tuple[str, Shard]]:
        """By stored name. A `private` view is one that the caller cannot see yet."""
        if contents.is_stored(target.source) and target.dtype and view.ndim == len(target.shape):
            strides = () if view.is_contiguous() else view.stride()
            yield (
                target.source,
                Shard(target.offsets, target.shape, target.dtype, view.data_ptr(), strides),
            )
            return
        values = contents.part(target).view(view.shape)
        if (found := contents.recorder.pieces(values, view)) is None:
            real = contents.read(target, values, view.dtype)
            if private:
                view.copy_(real)
            else:
                self._temporaries.append((view, real))
            return
        dtype, pieces = found
        base = view.untyped_storage().data_ptr()
        for _, name, box in pieces:
            if private or jobs.has_long_rows(box, dtype):
                yield name, jobs.shard_of(box, dtype, base, 0)
                continue
            temporary = _like(view, box.extent)
            self._temporaries.append((view.as_strided(box.extent, box.strides, box.to), temporary))
            yield name, jobs.shard_of(box, dtype, temporary.data_ptr(), 0, packed=True)

    @property
    def passes(self) -> list[Pass]:
        """At least one."""
        return list(self._passes) or [Pass(False, "cpu")]

    @property
    def temporaries(self) -> int:
        """How many tensors it holds to copy from, or to compare."""
        return len(self._temporaries) + len(self._clusters)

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


def _like(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    storage = new_storage(math.prod(shape) * tensor.element_size(), tensor.device)
    return tensor.new_empty(0).set_(storage, 0, shape)


def _takes_writes(memory: torch.Tensor) -> bool:
    """Whether the engine is to write straight into it."""
    if memory.is_conj() or memory.is_neg():
        return False
    return memory.is_contiguous() or (
        _frameworks.name_of(memory.dtype) != "F4"  # Torch's strides count pairs of them.
        and memory.stride(-1) == 1
        and memory.size(-1) * memory.element_size() >= SHORTEST_ROW_BYTES
    )


@contextlib.contextmanager
def undefined_on_failure(applies: Callable[[BaseException], bool]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if UNDEFINED in str(error) or not applies(error):
            raise
        if isinstance(error, OSError) and error.strerror:
            error.strerror = f"{error.strerror} {UNDEFINED}"
        else:
            error.args = (f"{str(error) or type(error).__name__} {UNDEFINED}",)
        raise
