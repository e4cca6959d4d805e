"""What each device should hold: the documented rules, applied to the reference's tensors.

It shares no code with weightlift. test_torch_saves.py checks its splits against torch's, and torch
does its casts. A NaN's bits are not promised, so a checkpoint that is cast must have none.
"""

import functools
import hashlib
import math
import re
from dataclasses import dataclass

import numpy as np
import safetensors

from tests.support.checkpoints import BITS, files_of

REPLICATE, FSDP = "replicate", "fsdp"
CASTABLE = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def chunk(items, count, index):
    size = -(-len(items) // count)
    return items[index * size : (index + 1) * size]


def rule_of(layout, name, rank):
    """The rule for a stored tensor, under a preset's name or a list of rules."""
    if layout == REPLICATE:
        return {}
    if layout == FSDP:
        return {"split": [{"dim": 0, "axes": ["fsdp"]}]} if rank else {}
    fitting = (rule for rule in layout if rank >= rule.get("min_dims", 0))
    return next((rule for rule in fitting if re.fullmatch(rule["match"], name)), {})


def splits_of(layout, name, rank):
    return rule_of(layout, name, rank).get("split", [])


def position_of(mesh, device):
    return dict(zip(mesh, map(int, np.unravel_index(device, tuple(mesh.values()))), strict=True))


def dealt(granules, split, mesh, position):
    """Those of one segment's granules that the device at `position` gets."""
    sizes = [mesh[axis] for axis in split["axes"]]
    if split.get("repeat") and 0 < len(granules) < math.prod(sizes):
        index = np.ravel_multi_index([position[axis] for axis in split["axes"]], sizes)
        return chunk(granules, len(granules), int(index) * len(granules) // math.prod(sizes))
    for axis in split["axes"]:
        granules = chunk(granules, mesh[axis], position[axis])
    return granules


def selection(shape, splits, mesh, device):
    """For each dimension, the (start, stop) runs that a device holds, in order."""
    position = position_of(mesh, device)
    runs = [((0, size),) for size in shape]
    for split in splits:
        granule, block, start, held = split.get("granule", 1), split.get("block", 1), 0, []
        for segment in split.get("segments") or [shape[split["dim"]] * block]:
            if own := dealt(range(0, segment, granule), split, mesh, position):
                held.append((start + own[0] // block, start - (own[-1] + granule) // -block))
            start -= segment // -block
        runs[split["dim"]] = tuple(held)
    return tuple(runs)


def gather(source, runs, prefix=()):
    """Joins the slices of `source` that `runs` select."""
    if len(prefix) == len(runs):
        return source[prefix]
    parts = [gather(source, runs, (*prefix, slice(*run))) for run in runs[len(prefix)]]
    return np.concatenate(parts, axis=len(prefix)) if len(parts) > 1 else parts[0]


class Reference:
    """One file, as the safetensors package reads it."""

    def __init__(self, path):
        self._path = path
        self.file = safetensors.safe_open(path, "numpy")

    def tensors(self):
        """Name, dtype and elements, which have a last dimension of their bytes or bits."""
        for name, tensor in safetensors.deserialize(self._path.read_bytes()):
            raw, bits = np.frombuffer(tensor["data"], np.uint8), BITS[tensor["dtype"]]
            raw, width = (np.unpackbits(raw), bits) if bits % 8 else (raw, bits // 8)
            yield name, tensor["dtype"], raw.reshape(*tensor["shape"], width)


@dataclass
class Whole:
    """A tensor as the rules name, join and cast it."""

    dtype: str
    elements: np.ndarray
    splits: list
    places: list  # Each an axis, the items that the tensor belongs to, and their number or None.
    overflowed: bool = False

    @property
    def shape(self):
        return list(self.elements.shape[:-1])

    def cast(self, dtype):
        if dtype == self.dtype or not {dtype, self.dtype} <= CASTABLE.keys():
            return
        import torch  # Slow, and most tests cast nothing.

        raw = torch.empty(self.elements.size, dtype=torch.uint8)
        raw.numpy()[:] = self.elements.ravel()
        before = raw.view(getattr(torch, CASTABLE[self.dtype]))
        after = before.to(getattr(torch, CASTABLE[dtype]))
        assert not before.isnan().any()
        self.overflowed = bool((before.isfinite() & after.isinf()).any())
        self.elements = after.view(torch.uint8).numpy().reshape(*self.shape, BITS[dtype] // 8)
        self.dtype = dtype

    def is_on(self, mesh, device):
        position = position_of(mesh, device)
        for axis, items, count in self.places:
            everything = range(count or mesh[axis])
            if not {everything[at] for at in items} & {
                *chunk(everything, mesh[axis], position[axis])
            }:
                return False
        return True

    def shard(self, runs):
        """Its dtype, shape and digest."""
        shape, data = [sum(b - a for a, b in dim) for dim in runs], b""
        if 0 not in shape:
            elements = gather(self.elements, runs)
            data = (np.packbits(elements) if BITS[self.dtype] % 8 else elements).tobytes()
        return self.dtype, shape, hashlib.sha256(data).hexdigest()


def joined(rule, members):
    """The elements and the splits of the result, from each member's match and elements."""
    concat, stack, splits = rule.get("concat"), rule.get("stack"), rule.get("split", [])
    grid = {}
    for match, elements in members:
        part = concat["order"].index(match.expand(concat["part"])) if concat else 0
        grid.setdefault(part, {})[int(match.expand(stack["index"])) if stack else 0] = elements
    parts = [
        np.stack([row[index] for index in range(len(row))]) if stack else row[0]
        for _, row in sorted(grid.items())
    ]
    if not concat:
        return parts[0], splits
    rank = parts[0].ndim - 1
    dim = concat.get("dim", 0) % rank
    return np.concatenate(parts, dim), [
        {"segments": [part.shape[dim] * split.get("block", 1) for part in parts]} | split
        if split["dim"] % rank == dim
        else split
        for split in splits
    ]


def whole_tensors(checkpoint, layout=REPLICATE, dtype=None):
    """By name. It knows nothing of names: a rule with the dtype "keep" says what stays."""
    groups, f32_bytes, narrower_bytes = {}, 0, 0
    for path in files_of(checkpoint):
        for name, stored, elements in Reference(path).tensors():
            size = math.prod(elements.shape[:-1]) * BITS[stored] // 8
            f32_bytes += size * (stored == "F32")
            narrower_bytes += size * (stored.startswith(("F", "BF")) and BITS[stored] < 32)
            rule = rule_of(layout, name, elements.ndim - 1)
            if not rule.get("skip"):
                match = re.fullmatch(rule["match"], name) if "match" in rule else None
                result = match.expand(rule["rename"]) if "rename" in rule else name
                groups.setdefault(result, (rule, stored, []))[2].append((match, elements))
    tensors = {}
    for name, (rule, stored, members) in groups.items():
        kept = stored == "F32" and narrower_bytes > f32_bytes
        places = [
            (place["axis"], [int(members[0][0].expand(at)) for at in place["at"]], place.get("of"))
            for place in rule.get("place", [])
        ]
        tensors[name] = Whole(stored, *joined(rule, members), places)
        tensors[name].cast(rule.get("dtype", "keep" if kept else dtype or "keep").upper())
    return tensors


def shards_of(tensors, mesh):
    shards = {}
    for name, tensor in tensors.items():
        shard = functools.cache(tensor.shard)
        for device in range(math.prod(mesh.values())):
            if tensor.is_on(mesh, device):
                shards[name, device] = shard(selection(tensor.shape, tensor.splits, mesh, device))
    return shards


def expected_shards(checkpoint, layout=REPLICATE, mesh=None, dtype=None):
    """{(name, global device): (dtype, shape, digest)}. `mesh` maps axes to sizes, in order."""
    return shards_of(whole_tensors(checkpoint, layout, dtype), mesh or {"only": 1})


def reported_shards(report):
    shards = {
        (s["name"], s["global_device"]): (s["dtype"], [int(n) for n in s["shape"]], s["sha256"])
        for s in report["shards"]
    }
    assert len(shards) == len(report["shards"]), "a shard is listed twice"
    return shards


def assert_shards(report, checkpoint, layout=REPLICATE, mesh=None, dtype=None):
    assert reported_shards(report) == expected_shards(checkpoint, layout, mesh, dtype)


def mesh_flag(mesh):
    return "--mesh=" + ",".join(f"{axis}={size}" for axis, size in mesh.items())
