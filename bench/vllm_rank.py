"""One worker of vllm_loads.py. For each line of JSON on stdin, it loads and answers with one.

Usage: python -m bench.vllm_rank STORE INTERFACE RANK RANKS
"""

import gc
import json
import os
import socket
import sys
import tempfile
import time
import zlib
from typing import Any

import torch
import torch.distributed as dist

from bench import entry_points, report, vllm_worker


def measure(path: str, load_format: str, options: dict[str, Any]) -> dict[str, Any]:
    config = vllm_worker.configure(path, load_format, **options)
    with vllm_worker.loader_of(config) as loader:
        model = vllm_worker.zeroed(loader.create_model(config, config.model_config))
        dist.barrier()
        start = time.perf_counter()
        loader.load_weights(model, config.model_config)
        dist.barrier()
        seconds = time.perf_counter() - start
    checksum = 0
    for parameter in model.parameters():
        checksum = zlib.crc32(parameter.detach().reshape(-1).view(torch.uint8).numpy(), checksum)
    return {"seconds": seconds, "checksum": checksum}


def main(store: str, interface: str, rank: str, ranks: str) -> None:
    os.environ.update(vllm_worker.SETTINGS, GLOO_SOCKET_IFNAME=interface)
    if interface != "lo":
        os.environ.update(
            VLLM_HOST_IP=socket.gethostbyname(socket.gethostname()), MASTER_ADDR="host0"
        )
    torch.set_num_threads(max(1, report.cores() // int(ranks)))
    with tempfile.TemporaryDirectory() as scratch:
        entry_points.install(scratch)
        vllm_worker.start(int(rank), int(ranks), store, scratch)
        for line in sys.stdin:
            number, *order = json.loads(line)
            answer = measure(*order)
            gc.collect()
            print(f"answer {number}: {json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
