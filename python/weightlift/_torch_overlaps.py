"""Checks that tensors which share memory, as tied ones do, are stored with the same values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightlift._torch_targets import Target
from weightlift._torch_tensors import extent, view_key

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Staged(NamedTuple):
    """A target's memory, and the contiguous tensor that its stored values are read into."""

    target: Target
    memory: torch.Tensor
    values: torch.Tensor


def clusters(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The indexes of those whose memory another reaches into, by stretch of memory."""
    spans = sorted((t.data_ptr(), t.data_ptr() + extent(t), i) for i, t in enumerate(tensors))
    found: list[list[int]] = []
    reach = 0
    for start, stop, index in spans:
        if start >= reach:
            found.append([])
        found[-1].append(index)
        reach = max(reach, stop)
    return [sorted(cluster) for cluster in found if len(cluster) > 1]


def conflict(cluster: Sequence[Staged]) -> str | None:
    """Names two of them that give some byte different values, if there are such."""
    spoiled = _first_spoiled(cluster)
    if spoiled is None:
        return None
    other = next(s for s in cluster if s is not spoiled and _first_spoiled([spoiled, s]))
    first, second = (s.target for s in cluster if s is spoiled or s is other)
    return (
        f"Cannot load {first.described} and {second.described}: they are tied, or share memory, "
        "but are stored with different values. Untie them in the model, or choose one, as with "
        f'names={{"{second.key}": None}} and strict=False.'
    )


def _first_spoiled(cluster: Sequence[Staged]) -> Staged | None:
    """The first that would not keep its values if all were written."""
    if len({view_key(one.memory) for one in cluster}) == 1:
        unit = math.gcd(8, cluster[0].values.nbytes)
        last = _bits(cluster[-1], unit)
        return next((s for s in cluster[:-1] if not torch.equal(_bits(s, unit), last)), None)
    start = min(one.memory.data_ptr() for one in cluster)
    stop = max(one.memory.data_ptr() + extent(one.memory) for one in cluster)
    offsets = [one.memory.data_ptr() - start for one in cluster]
    unit = math.gcd(8, *offsets, *(one.memory.element_size() for one in cluster))
    scratch = cluster[0].values.new_empty((stop - start) // unit, dtype=_INTEGERS[unit])
    places = []
    for one, offset in zip(cluster, offsets, strict=True):
        width = one.memory.element_size() // unit
        strides = (*(width * stride for stride in one.memory.stride()), 1)
        place = scratch.as_strided((*one.memory.shape, width), strides, offset // unit)
        places.append(place.copy_(_bits(one, unit).view(place.shape)))
    for one, place in zip(cluster, places, strict=True):
        if not torch.equal(place, _bits(one, unit).view(place.shape)):
            return one
    return None


def _bits(one: Staged, unit: int) -> torch.Tensor:
    """What it puts in memory, as integers of `unit` bytes, so that a NaN equals itself."""
    values = one.values.conj_physical() if one.memory.is_conj() else one.values
    values = values.neg() if one.memory.is_neg() else values
    return values.view(-1).view(_INTEGERS[unit])
