"""Finds the JAX shardings that resident shards amount to."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from weightlift import _attach_group, _fill, _frameworks
from weightlift._jax_leaves import Box, boxes_of, engine_device, refuse

if TYPE_CHECKING:
    from weightlift import Attachment


def describe(attachments: Sequence["Attachment"], mesh: jax.sharding.Mesh) -> list[Any]:
    """Checks this process's attachments, and gives what `shardings` needs of each, fit for JSON."""
    for one in attachments:
        if list(one.mesh.items()) != list(mesh.shape.items()):
            raise ValueError(f"{one.name} lies on the mesh {one.mesh}, not on {dict(mesh.shape)}")
    devices, local = list(mesh.devices.flat), set(mesh.local_devices)
    wanted = [number for number, device in enumerate(devices) if device in local]
    if (given := sorted(one.global_device for one in attachments)) != wanted:
        raise ValueError(
            f"this process has the mesh's devices {wanted}, but attachments to the devices {given}"
        )
    for one in attachments:
        memory = "cpu:0" if one.device.startswith("cpu") else one.device
        if memory != engine_device(device := devices[one.global_device]):
            raise ValueError(
                f"device {one.global_device} is attached on {one.device}, but the mesh has {device}"
            )
    return [
        {
            **_attach_group.identify(one),
            "shards": {
                name: [s.dtype, s.global_shape, s.global_offsets, s.shape, len(s.boxes)]
                for name, s in one.shards.items()
            },
        }
        for one in attachments
    ]


def shardings(
    descriptions: Sequence[Any], mesh: jax.sharding.Mesh
) -> dict[str, tuple[_fill.Stored, jax.sharding.NamedSharding]]:
    """From what all processes describe: local boxes alone do not tell which axis cuts what."""
    devices = sorted(descriptions, key=lambda description: description["device"])
    _attach_group.check_one_model(devices)
    infer = functools.cache(functools.partial(_infer, mesh))
    found = {}
    problems: list[Exception] = []
    for name in dict.fromkeys(name for device in devices for name in device["shards"]):
        try:
            if any(name not in device["shards"] for device in devices):
                raise ValueError("it is placed on only some of the mesh's devices")
            shards = [device["shards"][name] for device in devices]
            if any(pieces > 1 and shape != whole for _, whole, _, shape, pieces in shards):
                raise ValueError("it is split in segments, which no JAX sharding expresses")
            tensor = _fill.Stored(shards[0][0], tuple(shards[0][1]))
            _frameworks.jax_dtype(tensor.dtype)
            boxes = tuple((tuple(offsets), tuple(shape)) for _, _, offsets, shape, _ in shards)
            found[name] = tensor, infer(tensor.shape, boxes)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            problems.append(kind(f"{name!r}: {error}"))
    refuse(problems)
    return found


def _infer(
    mesh: jax.sharding.Mesh, shape: tuple[int, ...], boxes: Sequence[Box]
) -> jax.sharding.NamedSharding:
    """`boxes` are in the row-major order of the mesh."""
    if len(sizes := {size for _, size in boxes}) > 1:
        raise ValueError(f"its shards have the shapes {sorted(sizes)}, but JAX needs equal ones")
    # An axis cuts the dimension in which one step along it moves the box. The outermost moves most.
    steps, stride = {}, mesh.size
    for axis, size in mesh.shape.items():
        stride //= size
        if size > 1:
            steps[axis] = boxes[stride][0]
    spec = []
    for dim in range(len(shape)):
        moves = sorted((step[dim], axis) for axis, step in steps.items() if step[dim])
        spec.append(tuple(axis for _, axis in reversed(moves)) or None)
    while spec and spec[-1] is None:
        spec.pop()
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    if boxes_of(sharding, shape) != dict(zip(mesh.devices.flat, boxes, strict=True)):
        raise ValueError("no sharding over this mesh gives its shards")
    return sharding
