"""Compares every shard on every GPU with a slice cut here, independently of weightlift."""

import hashlib
import json
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.process import measure

# Shape and SHA-256, by tensor name and global device.
Shards = dict[tuple[str, int], tuple[list[int], str]]

ELEMENT_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}
# The odd sizes leave uneven and empty shards, and the largest spans buffers and staging blocks.
TENSORS = {
    "scalar": ("F64", []),
    "vector": ("F32", [5]),
    "matrix.large": ("BF16", [2051, 5003]),
    "matrix.tall": ("U8", [70_001, 19]),
    "matrix.wide": ("F32", [3, 400_009]),
    "matrix.empty": ("F32", [0, 8]),
    "cube": ("BF16", [13, 37, 129]),
    "odd": ("U8", [1001]),
}
SMALL_MEMORY = ["--staging-bytes", "4M", "--max-buffer-bytes", "2M"]


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int]
    data: bytes

    def chunk(self, dim: int | None, index: int, count: int) -> tuple[list[int], str]:
        """Chunk `index` of `count` along `dim`, or the whole."""
        if dim is None:
            return self.shape, hashlib.sha256(self.data).hexdigest()
        length = self.shape[dim]
        step = -(-length // count)
        start, stop = min(length, index * step), min(length, (index + 1) * step)
        inner = math.prod(self.shape[dim + 1 :]) * ELEMENT_BYTES[self.dtype]
        digest = hashlib.sha256()
        for row in range(math.prod(self.shape[:dim])):
            digest.update(self.data[(row * length + start) * inner : (row * length + stop) * inner])
        return [*self.shape[:dim], stop - start, *self.shape[dim + 1 :]], digest.hexdigest()


@dataclass(frozen=True)
class Layout:
    title: str
    flags: list[str]
    # The dimension of each tensor that is split over all GPUs. Other tensors are replicated.
    dims: dict[str, int]


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    header, size = {}, 0
    for name, tensor in tensors.items():
        offsets = [size, size + len(tensor.data)]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        size += len(tensor.data)
    text = json.dumps(header).encode()
    data = b"".join(tensor.data for tensor in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def generate() -> dict[str, Tensor]:
    """The same in every process."""
    generator = random.Random(0)
    return {
        name: Tensor(dtype, shape, generator.randbytes(math.prod(shape) * ELEMENT_BYTES[dtype]))
        for name, (dtype, shape) in TENSORS.items()
    }


def write_checkpoint(folder: Path) -> dict[str, Tensor]:
    tensors = generate()
    folder.mkdir()
    weight_map: dict[str, str] = {}
    for number in (1, 2):
        file = f"model-{number:05}-of-00002.safetensors"
        part = dict(list(tensors.items())[number - 1 :: 2])
        write_file(folder / file, part)
        weight_map |= dict.fromkeys(part, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return tensors


def layouts(folder: Path, gpus: int) -> list[Layout]:
    first = {name: 0 for name, (_, shape) in TENSORS.items() if shape}
    inner = {name: len(shape) - 1 for name, (_, shape) in TENSORS.items() if len(shape) > 1}
    rules = [{"match": name, "split": [{"dim": d, "axes": ["tp"]}]} for name, d in inner.items()]
    rule_file = folder / "inner.json"
    rule_file.write_text(json.dumps({"rules": rules}))
    return [
        Layout("replicate", ["--layout", "replicate"], {}),
        Layout("fsdp", ["--layout", "fsdp"], first),
        Layout("inner dimensions", ["--layout", str(rule_file), "--mesh", f"tp={gpus}"], inner),
    ]


def shards_of(report: dict[str, Any]) -> Shards:
    return {
        (shard["name"], shard["global_device"]): (list(map(int, shard["shape"])), shard["sha256"])
        for shard in report["shards"]
    }


def load(checkpoint: Path, flags: list[str]) -> Shards:
    command = ["weightlift", "load", str(checkpoint), "--devices", "cuda", "--digest", "--json"]
    return shards_of(measure([*command, *flags]).output)


def compare(title: str, actual: Shards, expected: Shards) -> None:
    if wrong := sorted(k for k in expected | actual if expected.get(k) != actual.get(k)):
        raise RuntimeError(f"{title}: these (tensor, GPU) are wrong: {wrong}")


def run(folder: Path, gpus: int) -> None:
    """RuntimeError if a load fails or a shard is wrong, missing or unasked for."""
    checkpoint = folder / "digests"
    tensors = write_checkpoint(checkpoint)
    for layout in layouts(folder, gpus):
        expected = {
            (name, gpu): tensor.chunk(layout.dims.get(name), gpu, gpus)
            for name, tensor in tensors.items()
            for gpu in range(gpus)
        }
        for memory in ([], SMALL_MEMORY):
            title = " ".join([layout.title, *memory])
            compare(title, load(checkpoint, [*layout.flags, *memory]), expected)
            print(f"{title}: all {len(expected)} shards are right")
    if gpus == 1:
        print("With one GPU no tensor is split, so only the device suite made strided copies.")
