"""Works out what each leaf of an abstract tree asks for, and refuses what cannot be given."""

import difflib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from weightlift import _fill, _frameworks, _group

Names = Mapping[str, str] | Callable[[str], str] | None
Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offsets and shape.
MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Leaf:
    """One that the checkpoint can fill."""

    path: str
    name: str
    tensor: _fill.Stored  # With the leaf's type.
    sharding: jax.sharding.Sharding
    boxes: Mapping[jax.Device, Box]  # Of this process's devices.


def mesh_devices(values: Iterable[Any]) -> set[jax.Device]:
    """The devices that decide who loads together.

    Single-device shardings do not count, since each process may name its own device there. Faulty
    leaves are passed over, so that there is a group to tell about them.
    """
    shardings = set()
    for value in values:
        try:
            shardings.add(_sharding_of(value))
        except (TypeError, ValueError):
            continue
    meshed = (one for one in shardings if not isinstance(one, jax.sharding.SingleDeviceSharding))
    return {device for sharding in meshed for device in sharding.device_set}


def named(entries: Sequence[tuple[Any, Any]], names: Names) -> list[tuple[str, str]]:
    """Each leaf's path, and the name of its tensor."""
    paths = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in entries]
    if isinstance(names, Mapping) and (unused := sorted(names.keys() - set(paths))):
        raise ValueError(f"`names` maps paths that the tree does not have: {unused}")
    return [
        (path, names(path) if callable(names) else (names or {}).get(path, path)) for path in paths
    ]


def examine(
    entries: Sequence[tuple[Any, Any]], names: Names, stored: Mapping[str, _fill.Stored]
) -> list[Leaf]:
    """`entries` are a tree's leaves with their key paths. One error lists all that are wrong."""
    leaves: list[Leaf] = []
    problems: list[Exception] = []
    boxes = functools.cache(_local_boxes)
    for (path, name), (_, value) in zip(named(entries, names), entries, strict=True):
        try:
            if not (hasattr(value, "shape") and hasattr(value, "dtype")):
                raise TypeError(f"expected a ShapeDtypeStruct or array, not {type(value).__name__}")
            if name not in stored:
                raise ValueError(_missing(name, stored if len(problems) < MOST_PROBLEMS else ()))
            tensor = _form(value, stored[name])
            sharding = _sharding_of(value)
            own = boxes(sharding, stored[name].shape)
            leaves.append(Leaf(path, name, tensor, sharding, own))
        except (TypeError, ValueError, NotImplementedError) as error:
            label = repr(path) if name == path else f"{path!r} (stored as {name!r})"
            problems.append(
                (TypeError if isinstance(error, TypeError) else ValueError)(f"{label}: {error}")
            )
    refuse(problems)
    by_platform = {device.platform: leaf.path for leaf in leaves for device in leaf.boxes}
    if len(by_platform) > 1:
        found = " and ".join(f"{path!r} is on {kind}" for kind, path in by_platform.items())
        raise ValueError(f"one load fills devices of one platform, but {found}")
    return leaves


def refuse(problems: Sequence[Exception]) -> None:
    """Raises one error for all `problems`, if there are any, of the first one's type."""
    if problems:
        lines = [str(problem) for problem in problems[:MOST_PROBLEMS]]
        if len(problems) > MOST_PROBLEMS:
            lines.append(f"and {len(problems) - MOST_PROBLEMS} more")
        raise type(problems[0])("\n".join(lines))


def check_same_everywhere(group: _group.Group, leaves: Sequence[Leaf]) -> None:
    """Processes that differ about a leaf that spans them would each build a different array."""
    if group.size == 1:
        return
    placement = functools.cache(_placement)
    own = {
        leaf.path: [leaf.name, leaf.tensor.dtype, spread]
        for leaf in leaves
        if (spread := placement(leaf.sharding, leaf.tensor.shape))
    }
    if len(set(_group.share(group, lambda: _digest(own)))) == 1:
        return
    first, *others = _group.share(group, lambda: own)
    rank, other = next((rank, one) for rank, one in enumerate(others, 1) if one != first)
    path = min(path for path in first | other if first.get(path) != other.get(path))
    raise ValueError(
        f"{path!r}: ranks 0 and {rank} differ in its tensor, dtype or sharding, or one lacks it"
    )


def engine_device(device: jax.Device) -> str:
    """The engine's name for the memory of a local device."""
    if device.platform == "cpu":
        return "cpu:0"
    if device.platform in ("gpu", "cuda") and "cuda" in device.client.platform_version.lower():
        return f"cuda:{device.local_hardware_id}"
    raise ValueError(
        f"{device} is on the platform {device.platform}; only CPU and CUDA can be filled"
    )


def boxes_of(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> dict[jax.Device, Box]:
    boxes = {}
    for device, index in sharding.devices_indices_map(shape).items():
        runs = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        boxes[device] = tuple(run.start for run in runs), tuple(map(len, runs))
    return boxes


def _sharding_of(value: Any) -> jax.sharding.Sharding:
    sharding = getattr(value, "sharding", None)
    if sharding is None:
        default = jax.config.jax_default_device
        device = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
        )
        return jax.sharding.SingleDeviceSharding(device)
    if not isinstance(sharding, jax.sharding.Sharding):
        raise TypeError(f"its sharding is a {type(sharding).__name__}")
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # As jax.eval_shape gives.
        if (mesh := jax.sharding.get_mesh()).abstract_mesh != sharding.mesh:
            raise ValueError("its mesh is abstract: use a concrete one, or load under jax.set_mesh")
        return sharding.update(mesh=mesh)
    return sharding


def _missing(name: str, candidates: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), candidates, n=1)
    return "the checkpoint has no such tensor" + (f"; the closest is {close[0]!r}" if close else "")


def _form(value: Any, stored: _fill.Stored) -> _fill.Stored:
    if tuple(value.shape) != stored.shape:
        raise ValueError(f"its shape is {tuple(value.shape)}, but {stored.shape} is stored")
    if (dtype := _frameworks.cast_to(stored.dtype, value.dtype, _frameworks.jax_dtype)) is None:
        raise TypeError(
            f"its dtype is {value.dtype}, but {_frameworks.jax_dtype(stored.dtype)} is stored, "
            f"and {_frameworks.CAST_LIMITS}"
        )
    layout = getattr(getattr(value, "format", None), "layout", None)
    if layout and (layout.tiling or list(layout.major_to_minor) != list(range(len(stored.shape)))):
        raise ValueError(f"only the row-major layout can be filled, not {layout}")
    return _fill.Stored(dtype, stored.shape)


def _local_boxes(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> dict[jax.Device, Box]:
    local = sharding.addressable_devices
    for device in local:
        engine_device(device)
        if sharding.memory_kind not in (None, kind := device.default_memory().kind):
            raise ValueError(
                f"its memory kind is {sharding.memory_kind!r}; only {kind!r} can be filled"
            )
    return {device: box for device, box in boxes_of(sharding, shape).items() if device in local}


def _placement(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> str | None:
    """A digest of what each device holds, unless they are all in one process."""
    if len({device.process_index for device in sharding.device_set}) == 1:
        return None
    return _digest([(device.id, box) for device, box in boxes_of(sharding, shape).items()])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
