"""Checkpoints of random bytes, cut short where a slow disk would take too long to write them."""

import functools
import hashlib
import json
import math
import os
import shutil
import struct
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import checkpoints
from bench.checkpoints import BLOCK_BYTES, Checkpoint, Shapes
from bench.report import cores
from tools.gpu_kit_files.context import Context

ELEMENT_BYTES = {"BF16": 2, "F32": 4}
GPT2_LAYERS = 12
GPT2_CONFIG = {"n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50_257}
LLAMA_HEADS, LLAMA_KEY_HEADS = 32, 8


def entries_of(shapes: Shapes, dtype: str) -> dict[str, dict[str, Any]]:
    entries, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + ELEMENT_BYTES[dtype] * math.prod(shape)]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    return entries


def header_of(entries: dict[str, dict[str, Any]], least_bytes: int = 0) -> bytes:
    text = json.dumps(entries).encode().ljust(least_bytes - 8)
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write(
    folder: Path,
    groups: Sequence[Shapes],
    *,
    dtype: str = "BF16",
    seconds: float = math.inf,
    to_disk: bool = False,
) -> Checkpoint:
    """Writes the first group of tensors, and each later one that it can begin within `seconds`.

    Without `to_disk`, it waits only for the page cache.
    """
    deadline = time.monotonic() + seconds
    planned = entries_of({name: shape for group in groups for name, shape in group.items()}, dtype)
    start, end = len(header_of(planned)), 0
    written: dict[str, dict[str, Any]] = {}
    folder.mkdir()
    path = folder / "model.safetensors"
    with path.open("w+b", buffering=0) as file, ThreadPoolExecutor(cores()) as pool:

        def fill(at: int, end: int) -> None:
            block = os.urandom(min(BLOCK_BYTES, end - at))
            if dtype == "F32":
                block = block.translate(checkpoints.WITHOUT_NANS)  # And with none that overflows.
            if os.pwrite(file.fileno(), block, start + at) != len(block):
                raise OSError(f"no room for {path}")

        def digest_of(name: str) -> str:
            digest, (begin, end) = hashlib.sha256(), planned[name]["data_offsets"]
            for at in range(begin, end, BLOCK_BYTES):
                digest.update(os.pread(file.fileno(), min(BLOCK_BYTES, end - at), start + at))
            return digest.hexdigest()

        for group in groups:
            written |= {name: planned[name] for name in group}
            begin, end = end, max(planned[name]["data_offsets"][1] for name in group)
            os.posix_fallocate(file.fileno(), start + begin, end - begin)  # To lie in order.
            list(pool.map(functools.partial(fill, end=end), range(begin, end, BLOCK_BYTES)))
            if to_disk:
                os.fdatasync(file.fileno())
            if time.monotonic() >= deadline:
                break
        file.write(header_of(written, start))
        print(f"Wrote {end / 1e9:.2f} GB, in {len(written)} of {len(planned)} tensors.")
        digests = dict(zip(written, pool.map(digest_of, written), strict=True))
    path.with_suffix(".json").write_text(json.dumps({"tensors": digests}))
    return Checkpoint(path, end)


def gpt2_shapes(layers: int = GPT2_LAYERS) -> Shapes:
    """Those of openai-community/gpt2, under its names."""
    width, positions = GPT2_CONFIG["n_embd"], GPT2_CONFIG["n_positions"]
    modules = {
        "ln_1": [width],
        "attn.c_attn": [width, 3 * width],
        "attn.c_proj": [width, width],
        "ln_2": [width],
        "mlp.c_fc": [width, 4 * width],
        "mlp.c_proj": [4 * width, width],
    }
    shapes = {"wte.weight": [GPT2_CONFIG["vocab_size"], width], "wpe.weight": [positions, width]}
    for layer in range(layers):
        shapes[f"h.{layer}.attn.bias"] = [1, 1, positions, positions]
        for name, shape in modules.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    return shapes | {"ln_f.weight": [width], "ln_f.bias": [width]}


def gpt2(folder: Path, layers: int) -> Checkpoint:
    """In F32, with a config.json."""
    checkpoint = write(folder, [gpt2_shapes(layers)], dtype="F32")
    config = {"model_type": "gpt2", "n_layer": layers, **GPT2_CONFIG}
    (folder / "config.json").write_text(json.dumps(config))
    return checkpoint


def llama_sizes(context: Context) -> list[int]:
    """Llama-3.1-8B's width, key width, hidden width and vocabulary; smaller in a rehearsal."""
    return [size // (16 if context.rehearse else 1) for size in (4096, 1024, 14_336, 128_256)]


def llama_layers(context: Context) -> list[Shapes]:
    """The tensors outside the layers go with the first."""
    layers: list[Shapes] = [{} for _ in range(context.layers)]
    for name, shape in checkpoints.decoder_shapes(context.layers, *llama_sizes(context)).items():
        layers[int(name.split(".")[2]) if ".layers." in name else 0][name] = shape
    return layers


def llama(context: Context) -> Checkpoint:
    """The large checkpoint, with a config.json. The first step that asks for it writes it."""
    folder = context.folder / "llama"
    path, config_file = folder / "model.safetensors", folder / "config.json"
    if config_file.exists():
        with path.open("rb") as file:
            [header_bytes] = struct.unpack("<Q", file.read(8))
        return Checkpoint(path, path.stat().st_size - 8 - header_bytes)
    discard_llama(context)  # What a step that was killed has left.
    seconds = min(context.seconds_left() / 3, context.patience * 2 / 3)
    checkpoint = write(folder, llama_layers(context), seconds=seconds)
    width, _, hidden, vocabulary = llama_sizes(context)
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": LLAMA_HEADS,
        "num_hidden_layers": sum("q_proj" in name for name in checkpoint.tensor_digests()),
        "num_key_value_heads": LLAMA_KEY_HEADS,
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
    }
    config_file.write_text(json.dumps(config))
    return checkpoint


def discard_llama(context: Context) -> None:
    """A slow disk may still be writing it back, which would hold up other reads and writes."""
    shutil.rmtree(context.folder / "llama", ignore_errors=True)


def tensor_parallel(devices: int, heads: int) -> list[str]:
    """The flags of `--layout tp`, with replicas where the heads do not divide among the devices."""
    ways = math.gcd(devices, heads)
    mesh = [] if ways == devices else ["--mesh", f"dp={devices // ways},tp={ways}"]
    return ["--layout", "tp", *mesh]
