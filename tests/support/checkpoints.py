"""Writes checkpoints and layout files, and sets what the page cache holds of them."""

import json
import math
import struct
from dataclasses import dataclass

import numpy as np
import pytest

from bench import page_cache

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "C64 F64 I64 U64",
    }.items()
    for dtype in dtypes.split()
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape) * BITS[self.dtype] // 8


# About 3 MiB, with dimensions that divide by little.
SMALL_MODEL = [
    Tensor("embed.weight", "BF16", (2051, 384)),
    Tensor("norm.weight", "F32", (384,)),
    Tensor("up.weight", "F16", (1027, 384)),
    Tensor("down.weight", "F16", (384, 1027)),
    Tensor("step", "I64", ()),
]


def header(tensors, misalignment=0):
    """The bytes before the data, which then starts at `misalignment` modulo 8."""
    entries, at = {}, 0
    for t in tensors:
        entries[t.name] = {"dtype": t.dtype, "shape": t.shape, "data_offsets": [at, at + t.size]}
        at += t.size
    text = json.dumps(entries).encode()
    text += b" " * ((misalignment - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text


def write_file(path, tensors, seed=0, misalignment=0):
    """A file of random values, which depend only on the seed."""
    generator = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header(tensors, misalignment))
        for t in tensors:
            values = np.frombuffer(generator.bytes(t.size), np.uint8)
            file.write((values & 1 if t.dtype == "BOOL" else values).tobytes())
    return path


def write_folder(folder, tensors, files=1, seed=0, misalignment=0):
    """model.safetensors, or several files and their index."""
    if files == 1:
        write_file(folder / "model.safetensors", tensors, seed, misalignment)
        return folder
    weight_map = {}
    for i in range(files):
        name = f"model-{i + 1:05}-of-{files:05}.safetensors"
        write_file(folder / name, tensors[i::files], [seed, i], misalignment)
        weight_map |= {t.name: name for t in tensors[i::files]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_sparse(path, tensors):
    """A file of zeros that takes no disk. Returns the offset of its data."""
    with path.open("wb") as file:
        start = file.write(header(tensors))
        file.truncate(start + sum(t.size for t in tensors))
    return start


def write_layout(folder, rules, name="layout.json"):
    (folder / name).write_text(json.dumps({"version": 1, "rules": rules}))
    return folder / name


def split(match, dim, *axes, **options):
    """A rule that cuts one dimension."""
    return {"match": match, "split": [{"dim": dim, "axes": list(axes), **options}]}


def files_of(checkpoint):
    return sorted(checkpoint.glob("*.safetensors")) if checkpoint.is_dir() else [checkpoint]


def make_cached(checkpoint):
    for path in files_of(checkpoint):
        page_cache.fill(path)


def make_cold(checkpoint):
    for path in files_of(checkpoint):
        try:
            page_cache.evict(path)
        except RuntimeError as error:
            pytest.skip(str(error))


def flipped(data, at=-1):
    """`data` with one bit of one byte changed."""
    spoilt = bytearray(data)
    spoilt[at] ^= 1
    return bytes(spoilt)
