"""Loads one file with another library, into memory that this process owns, and prints JSON.

The clock starts after the imports and stops when every tensor exists.
"""

import argparse
import hashlib
import json
import time
from typing import Any

import torch
from fastsafetensors import SafeTensorsFileLoader
from safetensors.torch import load_file

Tensors = dict[str, Any]


def safetensors_clone(path: str) -> Tensors:
    # Without the clone, these are views of a mapping of the file and nothing has been read.
    return {name: tensor.clone() for name, tensor in load_file(path, backend="mmap").items()}


def safetensors_pread(path: str) -> Tensors:
    return dict(load_file(path, backend="pread"))


def fastsafetensors(path: str, threads: int, block_bytes: int) -> Tensors:
    loader = SafeTensorsFileLoader(None, "cpu", nogds=True, max_threads=threads)
    loader.add_filenames({0: [path]})
    buffers = loader.copy_files_to_device(max_copy_block_size=block_bytes)
    return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def warm_up_imports() -> None:
    """fastsafetensors imports its torch support, and torch starts its threads, on first use."""
    SafeTensorsFileLoader(None, "cpu", nogds=True).close()
    torch.zeros(1 << 20).clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("way", choices=["clone", "pread", "fastsafetensors"])
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--block-bytes", type=int, default=16 << 30)
    parser.add_argument("--digest", action="store_true")
    args = parser.parse_args()
    warm_up_imports()

    start = time.perf_counter()
    if args.way == "fastsafetensors":
        tensors = fastsafetensors(args.path, args.threads, args.block_bytes)
    else:
        tensors = {"clone": safetensors_clone, "pread": safetensors_pread}[args.way](args.path)
    seconds = time.perf_counter() - start

    shards = [
        {"name": name, "sha256": hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()}
        for name, tensor in tensors.items()
        if args.digest
    ]
    print(json.dumps({"seconds": seconds, "shards": shards}))


if __name__ == "__main__":
    main()
