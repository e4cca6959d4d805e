"""Saves DTensors from 4 gloo ranks with torch's HuggingFaceStorageWriter.

Usage: save_with_torch.py FOLDER

Writes the save to FOLDER/save, the whole tensors to FOLDER/whole.safetensors, and each rank's
local shards to FOLDER/rankN.safetensors.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

# Shape, type, and placements on a mesh of 4 or of 2 by 2.
TENSORS = {
    "rows": ((64, 48), torch.float32, [Shard(0)]),
    "uneven_rows": ((5, 7), torch.bfloat16, [Shard(0)]),
    "uneven_columns": ((33, 1001), torch.float16, [Shard(1)]),
    "tiles": ((37, 51), torch.float32, [Shard(0), Shard(1)]),
    "crossed_tiles": ((3, 9, 11), torch.float64, [Shard(2), Shard(1)]),
    "nested_rows": ((10, 6), torch.float32, [Shard(0), Shard(0)]),
    "half_replicated": ((9, 4), torch.bfloat16, [Replicate(), Shard(0)]),
    "replicated": ((13,), torch.float32, [Replicate()]),
}


def save(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=4)
    meshes = {1: init_device_mesh("cpu", (4,)), 2: init_device_mesh("cpu", (2, 2))}
    torch.manual_seed(0)
    whole = {name: torch.randn(shape).to(dtype) for name, (shape, dtype, _) in TENSORS.items()}
    state = {
        name: distribute_tensor(whole[name], meshes[len(placements)], placements)
        for name, (_, _, placements) in TENSORS.items()
    }
    writer = dcp.HuggingFaceStorageWriter(str(folder / "save"), save_distributed=True)
    dcp.save(state, storage_writer=writer)
    local = {name: tensor.to_local().contiguous() for name, tensor in state.items()}
    save_file(local, folder / f"rank{rank}.safetensors")
    if rank == 0:
        save_file(whole, folder / "whole.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Forked, so that torch is imported once.
    torch.multiprocessing.start_processes(save, (Path(sys.argv[1]),), 4, start_method="fork")
