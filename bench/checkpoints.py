"""Checkpoints of random bytes, generated once and kept."""

import hashlib
import json
import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from bench.report import progress

Shapes = dict[str, list[int]]
BLOCK_BYTES = 8 << 20
# With this bit of every byte clear, no F32 is a NaN, whose bits a cast need not keep.
WITHOUT_NANS = bytes(byte & ~0x40 for byte in range(256))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensor_bytes: int

    def file_digest(self) -> str:
        return str(json.loads(self.path.with_suffix(".json").read_text())["file"])

    def tensor_digests(self) -> dict[str, str]:
        return dict(json.loads(self.path.with_suffix(".json").read_text())["tensors"])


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


def generate(folder: Path, shapes: Shapes, dtype: str = "BF16") -> Checkpoint:
    """One file of BF16 or F32, named after its header, with its SHA-256 digests beside it."""
    sizes = {
        name: (4 if dtype == "F32" else 2) * math.prod(shape) for name, shape in shapes.items()
    }
    entries, total = {}, 0
    for name, size in sizes.items():
        offsets = [total, total + size]
        entries[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": offsets}
        total += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text

    file_digest = hashlib.sha256(header)
    path = folder / f"{file_digest.hexdigest()[:12]}.safetensors"
    if path.exists():
        return Checkpoint(path, total)

    progress(f"generating {path} ({total / 1e9:.2f} GB)")
    digests = {}
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header)
        for name, size in sizes.items():
            digest = hashlib.sha256()
            for at in range(0, size, BLOCK_BYTES):
                block = os.urandom(min(BLOCK_BYTES, size - at))
                if dtype == "F32":
                    block = block.translate(WITHOUT_NANS)
                file.write(block)
                digest.update(block)
                file_digest.update(block)
            digests[name] = digest.hexdigest()
        file.flush()
        os.fsync(file.fileno())
    record = {"file": file_digest.hexdigest(), "tensors": digests}
    path.with_suffix(".json").write_text(json.dumps(record))
    partial.rename(path)
    return Checkpoint(path, total)
