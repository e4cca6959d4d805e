"""Trains a small model under FSDP2, saves as it goes, and resumes on any number of ranks.

    torchrun --standalone --nproc-per-node 4 examples/resume_training.py FOLDER --steps 8
    torchrun --standalone --nproc-per-node 2 examples/resume_training.py FOLDER --steps 8

The second run goes on from step 5, with the losses that the first had.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import weightlift.torch

BATCH, SAVE_EVERY = 8, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD

    torch.manual_seed(0)
    inputs, targets = torch.randn(2, BATCH, 30).to(device).chunk(ranks, 1)[rank]
    layers = [torch.nn.Linear(30, 70), torch.nn.GELU(), torch.nn.Linear(70, 30)]
    model = fully_shard(torch.nn.Sequential(*layers), mesh=dist.init_device_mesh(device, (ranks,)))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 20)

    state: dict[str, Any] = {
        "model": model,
        "optimiser": optimiser,
        "scheduler": scheduler,
        "step": 0,
    }
    if (args.folder / "model.safetensors.index.json").exists():
        weightlift.torch.load_into(state, args.folder, group)

    while state["step"] < args.steps:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        scheduler.step()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {state['step']}: loss {total.item() / ranks:.6f}")
        state["step"] += 1
        if state["step"] % SAVE_EVERY == 0:
            # Training goes on at once. The next save, or the exit, waits for this one.
            weightlift.torch.save(state, args.folder, group, overwrite=True, wait=False)
    dist.barrier()  # Or gloo may still be letting go of a tensor as Python exits, which aborts.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
