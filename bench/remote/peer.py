"""Loads one object with Run:ai Model Streamer, into memory that this process owns, and prints JSON.

The clock starts after the imports and stops when every tensor exists.
"""

import argparse
import hashlib
import json
import time

import boto3
import torch
from runai_model_streamer import SafetensorsStreamer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--digest", action="store_true")
    args = parser.parse_args()
    boto3.Session().get_credentials()  # Imports what the streamer would on first use.

    with SafetensorsStreamer() as streamer:
        start = time.perf_counter()
        streamer.stream_file(args.address, owned=True)
        tensors = dict(streamer.get_tensors())
        seconds = time.perf_counter() - start

    shards = [
        {"name": name, "sha256": hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()}
        for name, tensor in tensors.items()
        if args.digest
    ]
    print(json.dumps({"seconds": seconds, "shards": shards}))


if __name__ == "__main__":
    main()
