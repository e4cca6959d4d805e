"""A program that takes its weights from a worker, so that a restart reads nothing from storage.

    python examples/restart.py node0:7717 /run/weightlift/socket WORKER_ID /models/llama

The first run has the worker load the checkpoint. Later runs find it resident.
"""

import argparse
import functools
import time
import zlib

import torch

import weightlift

NAME = "restart-example"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("coordinator", "socket", "worker", "checkpoint"):
        parser.add_argument(argument)
    args = parser.parse_args()

    # Version 0 is the newest. The ranks of a job would pass group= instead, to agree on one.
    attach = functools.partial(weightlift.attach, NAME, socket=args.socket, version=0)
    start = time.perf_counter()
    try:
        weights, source = attach(), "resident weights"
    except FileNotFoundError:
        weightlift.Client(args.coordinator).load(args.checkpoint, NAME, workers=[args.worker])
        weights, source = attach(), "storage"
    # A model would take these with model.load_state_dict(state, assign=True), and only read them.
    state = dict(weights)
    print(f"started from {source} in {time.perf_counter() - start:.3f} s")

    for name, tensor in state.items():
        print(name, zlib.crc32(tensor.reshape(-1).view(torch.uint8).cpu().numpy()))


if __name__ == "__main__":
    main()
