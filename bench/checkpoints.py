"""Checkpoints of random bytes, generated once and kept."""

import functools
import hashlib
import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.report import cores, progress

Shapes = dict[str, list[int]]
BLOCK_BYTES = 8 << 20
# With this bit of every byte clear, no F32 is a NaN, whose bits a cast need not keep.
WITHOUT_NANS = bytes(byte & ~0x40 for byte in range(256))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensor_bytes: int

    @functools.cached_property
    def file_digest(self) -> str:
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def tensor_digests(self) -> dict[str, str]:
        return dict(json.loads(self.path.with_suffix(".json").read_text())["tensors"])

    def check(self, shards: Iterable[Mapping[str, str]]) -> None:
        """RuntimeError unless these are all of its tensors, whole, as a report lists them."""
        if {shard["name"]: shard["sha256"] for shard in shards} != self.tensor_digests():
            raise RuntimeError(f"wrong bytes were loaded from {self.path}")


def llama_shapes(layers: int = 16, shrink: int = 1) -> Shapes:
    """Llama-3.2-1B's, or with every dimension divided by `shrink`."""
    return decoder_shapes(layers, *(n // shrink for n in (2048, 512, 8192, 128_256)))


def decoder_shapes(layers: int, width: int, key_width: int, hidden: int, vocabulary: int) -> Shapes:
    layer_shapes = {
        "input_layernorm": [width],
        "mlp.down_proj": [width, hidden],
        "mlp.gate_proj": [hidden, width],
        "mlp.up_proj": [hidden, width],
        "post_attention_layernorm": [width],
        "self_attn.k_proj": [key_width, width],
        "self_attn.o_proj": [width, width],
        "self_attn.q_proj": [width, width],
        "self_attn.v_proj": [key_width, width],
    }
    shapes = {"model.embed_tokens.weight": [vocabulary, width]}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{n}.weight": s for n, s in layer_shapes.items()}
    return shapes | {"model.norm.weight": [width]}


def experts(count: int, shape: list[int]) -> Shapes:
    name = "model.layers.{}.mlp.experts.{}.down_proj.weight"
    return {name.format(*divmod(i, 1000)): shape for i in range(count)}


def generate(folder: Path, shapes: Shapes, dtype: str = "BF16") -> Checkpoint:
    """One file of BF16 or F32, named after its header, with its tensors' digests beside it."""
    offsets, total = {}, 0
    for name, shape in shapes.items():
        offsets[name] = (total, total := total + (4 if dtype == "F32" else 2) * math.prod(shape))
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": offsets[name]}
        for name, shape in shapes.items()
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text

    path = folder / f"{hashlib.sha256(header).hexdigest()[:12]}.safetensors"
    if path.exists():
        return Checkpoint(path, total)

    progress(f"generating {path} ({total / 1e9:.2f} GB)")
    folder.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb", buffering=0) as file, ThreadPoolExecutor(cores()) as pool:

        def write(name: str) -> str:
            begin, end = offsets[name]
            digest = hashlib.sha256()
            for at in range(begin, end, BLOCK_BYTES):
                block = os.urandom(min(BLOCK_BYTES, end - at))
                if dtype == "F32":
                    block = block.translate(WITHOUT_NANS)
                if os.pwrite(file.fileno(), block, len(header) + at) != len(block):
                    raise OSError(f"no room for {partial}")
                digest.update(block)
            return digest.hexdigest()

        file.write(header)
        os.posix_fallocate(file.fileno(), 0, len(header) + total)  # So that it lies in order.
        digests = dict(zip(offsets, pool.map(write, offsets), strict=True))
        os.fsync(file.fileno())
    path.with_suffix(".json").write_text(json.dumps({"tensors": digests}))
    partial.rename(path)
    return Checkpoint(path, total)
