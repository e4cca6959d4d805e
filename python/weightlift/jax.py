"""Checkpoints and resident weights as global JAX arrays."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from weightlift import _imports

_imports.module("jax")  # Says what to install, if it is missing.

import jax

from weightlift import (
    _fill,
    _group,
    _interrupts,
    _jax_donation,
    _jax_group,
    _jax_leaves,
    _jax_memory,
    _jax_pool,
    _jax_resident,
    _jax_save,
    _save,
)
from weightlift._arguments import Reading

if TYPE_CHECKING:
    from weightlift import Attachment

__all__ = ["load", "save", "to_global"]


def load(
    path: str | os.PathLike[str],
    abstract_tree: Any,
    *,
    names: Mapping[str, str] | Callable[[str], str] | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    strategy: str = "auto",
    staging_bytes: int | str | None = None,
    wait: float = 300,
) -> Any:
    """Returns `abstract_tree` with each leaf replaced by its tensor, sharded as the leaf says.

    A leaf is a `jax.ShapeDtypeStruct` or an array, with its tensor's shape and dtype, except that
    float32, float16 and bfloat16 are cast to one another on the way. One with no sharding goes to
    this process's default device. Its tensor's name is its path joined by ".", or what `names`
    makes of that. Tensors that no leaf names are not read.

    Every process that has a device in the leaves' meshes must make this call, in the same order as
    its other ones. They load as one job, and an error on one is raised on all: TimeoutError if
    they have not all come after `wait` seconds. Leaves that do not fit raise ValueError or
    TypeError before any weights are read.
    """
    entries, structure = jax.tree_util.tree_flatten_with_path(abstract_tree)
    group = _jax_group.owners(_jax_leaves.mesh_devices(value for _, value in entries), wait)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    source = _fill.Source(path, reading, strategy, staging_bytes)
    with _interrupts.deferred(group.size):
        _group.meet(group)
        scan = _fill.scan(group, source)
        leaves = _group.agree(group, lambda: _jax_leaves.examine(entries, names, scan.tensors))
        _jax_leaves.check_same_everywhere(group, leaves)
        memory = _group.agree(group, lambda: _jax_memory.Memory(leaves, scan.tensors))
        reports = []
        if any(_group.share(group, lambda: bool(memory.shards))):
            # A cast takes scratch memory. In a group, the GPU that lacked it may be another's.
            own = memory.devices if group.size == 1 else []
            with _jax_pool.explained(lambda: dict.fromkeys(own, 0)):
                reports.append(_fill.fill(group, scan, memory.devices, memory.shards))
        arrays = _group.agree(group, memory.take_arrays)
    _fill.warn(group, reports)
    return structure.unflatten(arrays)


def save(
    tree: Any,
    path: str | os.PathLike[str],
    max_shard_size: int | str = "5GB",
    dtype: Any = None,
    overwrite: bool = False,
    *,
    names: Mapping[str, str] | Callable[[str], str] | None = None,
    allow_overflow: bool = False,
    staging_bytes: int | str | None = None,
    timeout: float = 300,
) -> dict[str, Any]:
    """Writes a tree's arrays whole, as safetensors files with an index, from their shards.

    Leaves are named as in `load`, and every process that has a device in their meshes must make
    this call within `timeout` seconds. The other arguments, the result and what an error leaves
    are those of `weightlift.torch.save`.
    """
    entries, _ = jax.tree_util.tree_flatten_with_path(tree)
    group = _jax_group.owners(_jax_leaves.mesh_devices(value for _, value in entries), timeout)
    options = _save.Options(path, max_shard_size, dtype, allow_overflow, overwrite, staging_bytes)
    _group.meet(group)
    return _save.save(group, lambda: _jax_save.contents_of(entries, names), options)


def to_global(
    attachments: Iterable["Attachment"], mesh: jax.sharding.Mesh, *, wait: float = 300
) -> dict[str, jax.Array]:
    """Resident weights as global arrays on `mesh`, sharded as they were loaded.

    `mesh` has the axes of the load, and its devices in row-major order are the load's. Each of its
    processes makes this call, with one attachment for each device that it has there. A tensor that
    no JAX sharding describes raises ValueError. An error on one process is raised on all.
    `wait` is as for `load`. Arrays over attachments in mode "read" cannot be donated: see `attach`.
    """
    group = _jax_group.owners(mesh.devices.flat, wait)
    _group.meet(group)
    own = _group.agree(group, lambda: list(attachments))
    described = _group.share(group, lambda: _jax_resident.describe(own, mesh))

    def assemble() -> dict[str, jax.Array]:
        found = _jax_resident.shardings([one for some in described for one in some], mesh)
        placed = [(mesh.devices.flat[one.global_device], one.shards) for one in own]
        guard = _jax_donation.Guard()
        return {
            name: _jax_memory.assemble(
                tensor,
                sharding,
                [(on, shards[name].shape, shards[name].buffer) for on, shards in placed],
                guard,
            )
            for name, (tensor, sharding) in found.items()
        }

    return _group.agree(group, assemble)
