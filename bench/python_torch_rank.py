"""One rank of python_torch.py."""

import functools
import time
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.fsdp import fully_shard

from bench import ranks
from weightlift.torch import load_into


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().view(torch.uint8).numpy())


@functools.cache
def contents(folder: Path) -> dict[str, tuple[list[int], int]]:
    """Each tensor's shape, and the checksum of this rank's rows as safetensors reads them."""
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                whole = file.get_tensor(name)
                rows = whole.chunk(dist.get_world_size())[dist.get_rank()]
                found[name] = list(whole.shape), checksum(rows)
    return dict(sorted(found.items()))


def sharded_model(folder: Path, mesh: Any) -> torch.nn.Module:
    root = torch.nn.Module()
    for name, (shape, _) in contents(folder).items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        weight = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        module.register_parameter(leaf, torch.nn.Parameter(weight))
    for module in [*root.model.layers.children(), root]:
        fully_shard(module, mesh=mesh)
    return root


def measure(mesh: Any, folder: Path, meta: bool, threads: int) -> dict[str, Any]:
    """With no threads, the contender is load_into."""
    model, idle = sharded_model(folder, mesh), ranks.memory("VmRSS")
    if not meta:
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.detach().to_local().zero_()
    ranks.reset_peak_memory()

    dist.barrier()
    start = time.perf_counter()
    if threads:
        if meta:
            model.to_empty(device="cpu")
        reader = dcp.HuggingFaceStorageReader(str(folder), thread_count=threads)
        dcp.load(model.state_dict(), storage_reader=reader)
    else:
        load_into(model, folder, dist.group.WORLD)
    dist.barrier()
    seconds, peak = time.perf_counter() - start, ranks.memory("VmHWM")

    loaded = {name: checksum(tensor.to_local()) for name, tensor in model.state_dict().items()}
    right = loaded == {name: expected for name, (_, expected) in contents(folder).items()}
    return {"seconds": seconds, "peak_bytes": peak - idle, "right": right}


if __name__ == "__main__":
    ranks.serve(
        lambda mesh, order: measure(mesh, Path(order["folder"]), order["meta"], order["threads"])
    )
