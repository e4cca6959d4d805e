"""Loads a checkpoint onto 4 workers with 2 host-memory devices each, under mpirun."""

import argparse
import json
import math
import random
import shlex
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, VOCABULARY, LAYERS, FILES = 512, 16_000, 8, 2


def model_shapes() -> dict[str, list[int]]:
    shapes = {"embed.weight": [VOCABULARY, WIDTH]}
    for layer in range(LAYERS):
        shapes |= {
            f"layers.{layer}.norm.weight": [WIDTH],
            f"layers.{layer}.attention.qkv.weight": [3 * WIDTH, WIDTH],
            f"layers.{layer}.attention.out.weight": [WIDTH, WIDTH],
            f"layers.{layer}.mlp.up.weight": [4 * WIDTH, WIDTH],
            f"layers.{layer}.mlp.down.weight": [WIDTH, 4 * WIDTH],
        }
    return shapes


def write_file(path: Path, shapes: dict[str, list[int]]) -> None:
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + random.randbytes(size))


def write_checkpoint(folder: Path) -> None:
    """A small transformer of random weights, in several files with an index."""
    tensors = list(model_shapes().items())
    weight_map: dict[str, str] = {}
    for number in range(FILES):
        name = f"model-{number + 1:05}-of-{FILES:05}.safetensors"
        shapes = dict(tensors[number::FILES])
        write_file(folder / name, shapes)
        weight_map |= dict.fromkeys(shapes, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def show(checkpoint: str) -> int:
    fsdp = ["--layout", "fsdp"]
    steps = {
        "What a load on 2 hosts with 8 GPUs each would take, from the headers alone": (
            ["weightlift", "plan", checkpoint, "--hosts", "2", "--devices", "8xcuda", *fsdp]
        ),
        "A real load: 4 workers, each with 2 devices in host memory, each reading only its part": (
            ["mpirun", "-np", "4", "weightlift", "load", checkpoint, "--devices", "2xcpu", *fsdp]
        ),
    }
    for title, command in steps.items():
        print(f"\n# {title}.\n$ ./run exec {shlex.join(command)}", flush=True)
        if status := subprocess.run(command, check=False).returncode:
            return status
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run demo", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="default: a small one, generated")
    if checkpoint := parser.parse_args().checkpoint:
        return show(checkpoint)
    with tempfile.TemporaryDirectory(prefix="weightlift-demo-") as folder:
        write_checkpoint(Path(folder))
        print(f"# Wrote a small model with random weights to {folder}.")
        return show(folder)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
