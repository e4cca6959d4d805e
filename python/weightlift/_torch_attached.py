"""Presents attached shards as DTensors."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from weightlift import _attach_group, _frameworks, _group, _torch_group
from weightlift._torch_placements import placements_for

if TYPE_CHECKING:
    from weightlift import Attachment


def to_dtensors(attachment: "Attachment", mesh: DeviceMesh) -> dict[str, DTensor]:
    # One rank's box does not tell which axis cuts what, and all must choose the same placements.
    ranks = _group.share(_torch_group.OfMesh(mesh), lambda: _describe(attachment, mesh))
    _attach_group.check_one_model(ranks)
    find = functools.cache(placements_for)
    tensors = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank["shards"]):
        if any(name not in rank["shards"] for rank in ranks):
            raise ValueError(
                f"not every rank has a shard of {name!r}; where the layout places layers or "
                "experts, pass the part of the mesh that holds the same ones"
            )
        shards = [[tuple(dims) for dims in rank["shards"][name]] for rank in ranks]
        shape, boxes = shards[0][0], tuple((offsets, sizes) for _, offsets, sizes in shards)
        if (placements := find(shape, tuple(mesh.shape), boxes)) is None:
            raise ValueError(
                f"no placements on a mesh of shape {tuple(mesh.shape)} give the shards of "
                f"{name!r}, which lies on the mesh {attachment.mesh}"
            )
        shard = attachment.shards[name]
        tensors[name] = DTensor.from_local(
            _frameworks.to_torch(shard.buffer, shard.dtype, shard.shape),
            mesh,
            placements,
            run_check=False,
            shape=torch.Size(shape),
            stride=torch.empty(shape, device="meta").stride(),
        )
    return tensors


def _describe(attachment: "Attachment", mesh: DeviceMesh) -> dict[str, Any]:
    """Each shard's global shape, offsets and shape, in torch's elements."""
    if attachment.device.partition(":")[0] != mesh.device_type:
        raise ValueError(
            f"the shards are on {attachment.device}, but the mesh is of {mesh.device_type} devices"
        )
    shards = {}
    for name, shard in attachment.shards.items():
        dims = shard.global_shape, shard.global_offsets, shard.shape
        try:
            if len(shard.boxes) > 1 and shard.shape != shard.global_shape:
                raise ValueError("it is split in segments, as a fused or concatenated tensor is")
            _frameworks.torch_dtype(shard.dtype)
            shards[name] = [_frameworks.torch_shape(shard.dtype, one) for one in dims]
        except ValueError as error:
            raise ValueError(f"{name!r} cannot be a DTensor: {error}") from None
    return {**_attach_group.identify(attachment), "shards": shards}
