"""Loads one file onto the first GPU with safetensors, and prints JSON.

The clock starts once torch is imported and has its context, and stops when the last copy is done.
"""

import json
import sys
import time

import torch
from safetensors.torch import load_file


def main() -> None:
    torch.zeros(1).to("cuda:0")
    torch.cuda.synchronize()
    start = time.perf_counter()
    tensors = load_file(sys.argv[1], device="cuda:0")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    print(json.dumps({"seconds": seconds, "bytes": size}))


if __name__ == "__main__":
    main()
