"""A Llama-style model that load_into fills, and what it computes before and after a step.

As a program, it is one rank under tensor parallelism, and saves its results:
language_model.py FOLDER RANK RANKS OUTPUT
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

from weightlift.torch import load_into

TOKENS = torch.tensor([[504, 3575, 282, 4649, 314, 7042, 30, 378]])
# The heads need not divide among the ranks, since attention sees whole projections.
LAYER_PLAN = {
    "self_attn.[qkv]_proj": ColwiseParallel(output_layouts=Replicate()),
    "self_attn.o_proj": RowwiseParallel(input_layouts=Replicate()),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def loaded(folder, fsdp=1, tp=1):
    """Built on the meta device, sharded over all ranks and then filled."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    group = dist.group.WORLD if fsdp * tp > 1 else None
    if group:
        mesh = init_device_mesh("cpu", (fsdp, tp), mesh_dim_names=("fsdp", "tp"))
    for layer in model.model.layers if tp > 1 else []:
        parallelize_module(layer, mesh["tp"], LAYER_PLAN, src_data_rank=None)
    for module in [*model.model.layers, model] if fsdp > 1 else []:
        fully_shard(module, mesh=mesh["fsdp"])
    computed = dict(type(model.model.rotary_emb)(config).named_buffers("model.rotary_emb"))
    assert load_into(model, folder, group, init=lambda name, _: computed.get(name)) == ([], [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return model


def logits_around_a_step(model):
    """In float32, where the order of a sum matters little."""
    optimiser = torch.optim.SGD(model.float().parameters(), lr=1e-3, foreach=False)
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
