"""What each device should hold: the documented split rules, applied to the reference's tensors.

It shares no code with weightlift. test_torch_saves.py checks its rules against torch's.
"""

import functools
import hashlib
import itertools
import math
import re

import numpy as np
import safetensors

from tests.support.checkpoints import BITS, files_of

NUMPY_DTYPES = {"BOOL", "U8", "I8", "I16", "U16", "F16", "I32", "U32", "F32", "F64", "I64", "U64"}
REPLICATE, FSDP = "replicate", "fsdp"


def chunk(items, count, index):
    size = -(-len(items) // count)
    return items[index * size : (index + 1) * size]


def splits_of(layout, name, rank):
    """The splits of a tensor under a preset's name or a list of rules. None if it is skipped."""
    if layout == REPLICATE:
        return []
    if layout == FSDP:
        return [{"dim": 0, "axes": ["fsdp"]}] if rank else []
    rule = next((rule for rule in layout if re.fullmatch(rule["match"], name)), {})
    return None if rule.get("skip") else rule.get("split", [])


def selection(shape, splits, mesh, device):
    """For each dimension, the (start, stop) runs that a device holds, in order."""
    position = dict(zip(mesh, np.unravel_index(device, tuple(mesh.values())), strict=True))
    runs = [((0, size),) for size in shape]
    for split in splits:
        granule, start, held = split.get("granule", 1), 0, []
        for segment in split.get("segments") or [shape[split["dim"]]]:
            granules = range(start, start + segment, granule)
            for axis in split["axes"]:
                granules = chunk(granules, mesh[axis], int(position[axis]))
            if granules:
                held.append((granules[0], granules[-1] + granule))
            start += segment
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

    @functools.cached_property
    def _raw(self):
        return dict(safetensors.deserialize(self._path.read_bytes()))

    def shard(self, name, runs):
        """Its dtype, shape and digest."""
        tensor = self.file.get_slice(name)
        dtype, shape = tensor.get_dtype(), [sum(b - a for a, b in dim) for dim in runs]
        if 0 in shape:
            data = b""
        elif dtype in NUMPY_DTYPES and shape:
            data = gather(tensor, runs).tobytes()
        else:
            # NumPy has no such type, so give each element a last dimension of its bytes or bits.
            raw, bits = np.frombuffer(self._raw[name]["data"], np.uint8), BITS[dtype]
            if bits % 8 == 0:
                data = gather(raw.reshape(*tensor.get_shape(), -1), runs).tobytes()
            else:
                elements = np.unpackbits(raw).reshape(*tensor.get_shape(), bits)
                data = np.packbits(gather(elements, runs)).tobytes()
        return dtype, shape, hashlib.sha256(data).hexdigest()


def expected_shards(checkpoint, layout=REPLICATE, mesh=None):
    """{(name, global device): (dtype, shape, digest)}. `mesh` maps axes to sizes, in order."""
    mesh = mesh or {"only": 1}
    shards = {}
    for reference in map(Reference, files_of(checkpoint)):
        shard = functools.cache(reference.shard)
        devices = range(math.prod(mesh.values()))
        for name, device in itertools.product(reference.file.keys(), devices):
            shape = reference.file.get_slice(name).get_shape()
            if (splits := splits_of(layout, name, len(shape))) is not None:
                shards[name, device] = shard(name, selection(shape, splits, mesh, device))
    return shards


def reported_shards(report):
    shards = {
        (s["name"], s["global_device"]): (s["dtype"], [int(n) for n in s["shape"]], s["sha256"])
        for s in report["shards"]
    }
    assert len(shards) == len(report["shards"]), "a shard is listed twice"
    return shards


def assert_shards(report, checkpoint, layout=REPLICATE, mesh=None):
    assert reported_shards(report) == expected_shards(checkpoint, layout, mesh)


def mesh_flag(mesh):
    return "--mesh=" + ",".join(f"{axis}={size}" for axis, size in mesh.items())
