"""Turns the shards that the ranks want into the kinds of an internal.Boxes message."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightlift._fill import Shard, Stored


def offer(shards: Mapping[str, Sequence["Shard | None"]]) -> list[Any]:
    """The names, grouped by this rank's boxes: a model has many tensors but few kinds of them."""
    groups: dict[Any, list[str]] = {}
    for name, own in shards.items():
        boxes = tuple(None if one is None else (one.offsets, one.shape, one.dtype) for one in own)
        groups.setdefault(boxes, []).append(name)
    return list(groups.items())


def turns(offers: Sequence[Any], stored: Mapping[str, "Stored"]) -> list[list[dict[str, Any]]]:
    """The kinds of each job to run, from every rank's number of devices and `offer`.

    A job gives a tensor in one type, so one that is wanted in several is in as many jobs.
    """
    chosen: dict[str, list[int]] = {}
    for rank, (_, groups) in enumerate(offers):
        for index, (_, names) in enumerate(groups):
            for name in names:
                chosen.setdefault(name, [-1] * len(offers))[rank] = index
    alike: dict[tuple[Stored, tuple[int, ...]], list[str]] = {}
    for name, indexes in chosen.items():
        alike.setdefault((stored[name], tuple(indexes)), []).append(name)

    jobs: dict[int, list[dict[str, Any]]] = {0: []}
    for (tensor, picks), names in alike.items():
        boxes = [
            box
            for (devices, groups), index in zip(offers, picks, strict=True)
            for box in ([None] * devices if index < 0 else groups[index][0])
        ]
        for turn, dtype in enumerate(dict.fromkeys(box[2] for box in boxes if box)):
            jobs.setdefault(turn, []).append(_kind(names, tensor, dtype, boxes))
    return list(jobs.values())


def _kind(names: list[str], tensor: "Stored", dtype: str, boxes: Sequence[Any]) -> dict[str, Any]:
    return {
        "names": names,
        "dtype": tensor.dtype,
        "cast_to": "" if dtype == tensor.dtype else dtype,
        "shape": tensor.shape,
        "boxes": [
            {"wanted": True, "offsets": box[0], "shape": box[1]} if box and box[2] == dtype else {}
            for box in boxes
        ],
    }
