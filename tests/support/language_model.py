"""GPT-2 as load_into fills it, and what it computes before and after a step.

As a program, it is one rank under tensor parallelism, and saves its results:
language_model.py FOLDER RANK RANKS OUTPUT
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

from weightlift.torch import load_into

TOKENS = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 13, 632]])
# GPT-2 stores its matrices as [in, out]. The value is the dimension that is split.
LAYER_PLAN = {"attn.c_attn": 1, "attn.c_proj": 0, "mlp.c_fc": 1, "mlp.c_proj": 0}


def split(projection, mesh, dim):
    """torch's own parallel styles take only nn.Linear. Inputs and outputs stay whole."""

    def partition(_name, module, _mesh):
        placements = {"weight": Shard(dim), "bias": Shard(0) if dim else Replicate()}
        for name, placement in placements.items():
            shards = distribute_tensor(getattr(module, name), mesh, [placement], src_data_rank=None)
            setattr(module, name, torch.nn.Parameter(shards))

    distribute_module(
        projection,
        mesh,
        partition,
        input_fn=lambda _module, inputs, _mesh: DTensor.from_local(inputs[0], mesh, [Replicate()]),
        output_fn=lambda _module, output, _mesh: output.full_tensor(),
    )


def loaded(folder, fsdp=1, tp=1):
    """Built on the meta device, sharded over all ranks and then filled."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    layers = model.transformer.h
    group = dist.group.WORLD if fsdp * tp > 1 else None
    if group:
        mesh = init_device_mesh("cpu", (fsdp, tp), mesh_dim_names=("fsdp", "tp"))
    for layer in layers if tp > 1 else []:
        for name, dim in LAYER_PLAN.items():
            split(layer.get_submodule(name), mesh["tp"], dim)
    for module in [*layers, model] if fsdp > 1 else []:
        fully_shard(module, mesh=mesh["fsdp"])
    load_into(model, folder, group)
    assert model.lm_head.weight is model.transformer.wte.weight
    return model


def logits_around_a_step(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    before = model(TOKENS, labels=TOKENS)
    before.loss.backward()
    optimiser.step()
    with torch.no_grad():
        return torch.stack([before.logits, model(TOKENS).logits])


def sharded_logits(folder, fsdp, tp):
    return logits_around_a_step(loaded(folder, fsdp, tp)).numpy()


def main(folder, rank, ranks, output):
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29500", GLOO_SOCKET_IFNAME="eth0")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=int(rank), world_size=int(ranks))
    torch.save(logits_around_a_step(loaded(folder, tp=int(ranks))), output)
    dist.destroy_process_group()
    print("saved")


if __name__ == "__main__":
    main(*sys.argv[1:])
