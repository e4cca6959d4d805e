"""Starts FSDP2 training of a Llama-style model from a Hugging Face folder.

    torchrun --standalone --nproc-per-node 4 examples/train_fsdp2.py MODEL_DIR

No rank ever holds the whole model, and the checkpoint is read once for all of them.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import weightlift.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with config.json and safetensors files")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    config = AutoConfig.from_pretrained(args.folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)

    loaded = weightlift.torch.load_into(model, args.folder, dist.group.WORLD)
    if dist.get_rank() == 0:
        print(f"loaded {loaded.report['tensors']} tensors in {loaded.report['seconds']:.2f} s")

    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = (torch.arange(32, device=device)[None] + dist.get_rank()) % config.vocab_size
    for step in range(args.steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.barrier()  # Or gloo may still be letting go of a tensor as Python exits, which aborts.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
