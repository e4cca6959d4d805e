"""One run of one library. It says when it is ready, loads when stdin ends, and prints JSON."""

import argparse
import hashlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench import report
from bench.race import ways


def digest(tensor: Any, device: str) -> str:
    if hasattr(tensor, "addressable_shards"):
        import jax

        return hashlib.sha256(jax.device_get(tensor).view("uint8")).hexdigest()
    import torch

    if tensor.device != torch.device(device):
        raise RuntimeError(f"a tensor is on {tensor.device}")
    return hashlib.sha256(tensor.cpu().view(torch.uint8).numpy()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("way", "path", "device"):
        parser.add_argument(name)
    parser.add_argument("options", type=json.loads, nargs="?", default={})
    parser.add_argument("--wait", action="store_true", help="else it loads at once")
    args = parser.parse_args()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some libraries write to stdout.
    load = getattr(ways, args.way)(args.path, args.device, **args.options)
    if args.wait:
        print("ready", file=answers, flush=True)
        sys.stdin.read()

    start = time.perf_counter()
    tensors = load()
    seconds = time.perf_counter() - start

    if callable(tensors):
        digests = {name: digest(tensor, args.device) for name, tensor in tensors()}
    else:
        with ThreadPoolExecutor(report.cores()) as pool:
            found = pool.map(lambda tensor: digest(tensor, args.device), tensors.values())
            digests = dict(zip(tensors, found, strict=True))
    shards = [{"name": name, "sha256": value} for name, value in digests.items()]
    print(json.dumps({"seconds": seconds, "shards": shards}), file=answers, flush=True)
    os._exit(0)  # Tearing a framework down takes seconds.


if __name__ == "__main__":
    main()
