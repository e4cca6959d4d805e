"""Times one `weightlift.load`, and prints JSON.

The clock starts after the imports and stops when every tensor exists.
"""

import argparse
import hashlib
import importlib
import json
import re
import time
from pathlib import Path
from typing import Any

import weightlift
from bench import free_memory


def memory(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def digest(tensor: Any, framework: str) -> str:
    if framework == "torch":
        tensor = tensor.view(importlib.import_module("torch").uint8)
    return hashlib.sha256(importlib.import_module("numpy").asarray(tensor).tobytes()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("framework")
    parser.add_argument("--warm", type=int, default=0, metavar="BYTES")
    parser.add_argument("--digest", action="store_true")
    args = parser.parse_args()
    module = importlib.import_module(args.framework)
    if args.framework == "jax":
        module.devices()  # Starts its runtime.
    if args.framework == "numpy":
        importlib.import_module("ml_dtypes")
    if args.warm:
        free_memory.warm(args.warm)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle = memory("VmRSS")

    start = time.perf_counter()
    tensors = weightlift.load(args.path, framework=args.framework)
    if args.framework == "jax":
        module.block_until_ready(tensors)
    seconds = time.perf_counter() - start

    result = {"seconds": seconds, "idle_bytes": idle, "peak_bytes": memory("VmHWM")}
    shards = [
        {"name": name, "sha256": digest(tensor, args.framework)}
        for name, tensor in tensors.items()
        if args.digest
    ]
    print(json.dumps({**result, "shards": shards}))


if __name__ == "__main__":
    main()
