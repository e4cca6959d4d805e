"""torch's process groups and device meshes, as groups that load together."""

import os
from typing import Any

import torch
import torch.distributed as dist

# Most steps have little to tell, which then takes one collective instead of two.
SHORT_BYTES = 256


class OfProcesses:
    """The ranks of a process group. Under NCCL, it talks through the current CUDA device."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not a member of `group`")
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"`group` must be a ProcessGroup or None, not {type(group).__name__}")
        self._group = group
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self.landmark = os.environ.get("MASTER_ADDR")

    def all_gather(self, data: bytes) -> list[bytes]:
        if "cpu:" not in dist.get_backend_config(self._group):
            return _gather(self._group, data)
        heads = self._gather_equal(len(data).to_bytes(8, "little") + data, 8 + SHORT_BYTES)
        sizes = [int.from_bytes(head[:8], "little") for head in heads]
        padded = [head[8:] for head in heads]
        if max(sizes) > SHORT_BYTES:
            padded = self._gather_equal(data, max(sizes))
        return [bytes(one[:size]) for one, size in zip(padded, sizes, strict=True)]

    def _gather_equal(self, data: bytes, size: int) -> list[bytearray]:
        """Each rank's `data`, cut or padded to `size`."""
        own, *into = (bytearray(data[:size].ljust(size)) for _ in range(1 + self.size))
        tensors = [torch.frombuffer(one, dtype=torch.uint8) for one in into]
        dist.all_gather(tensors, torch.frombuffer(own, dtype=torch.uint8), group=self._group)
        return into


class OfMesh:
    """The ranks of a mesh, numbered in its row-major order."""

    landmark = None

    def __init__(self, mesh: "dist.DeviceMesh") -> None:
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("this process is not part of the device mesh")
        self._mesh = mesh
        self.size: int = mesh.size()
        self.rank = 0
        for size, index in zip(mesh.shape, coordinate, strict=True):
            self.rank = self.rank * size + index

    def all_gather(self, data: bytes) -> list[bytes]:
        # Along each axis in turn, since a mesh has no process group of all its ranks.
        known = {self.rank: data}
        for axis in range(self._mesh.ndim):
            for theirs in _gather(self._mesh.get_group(axis), known):
                known |= theirs
        return [known[rank] for rank in range(self.size)]


def _gather(group: "dist.ProcessGroup", value: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values
