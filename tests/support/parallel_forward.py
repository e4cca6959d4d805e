"""A forward pass as Megatron would run it, from the shards of each device.

transformers' own attention and MLP code runs once for each rank, on that rank's shards alone, and
the results are summed. Nothing here slices a weight, or joins shards into a whole one.
"""

import copy
import re

import numpy as np
import torch
from torch import nn

ROW_BIAS = re.compile(r"(o_proj|down_proj|c_proj)\.bias")


def tensor_of(array):
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).float()
    return torch.from_numpy(array)


def canonical(name):
    """One spelling for the names that a tensor has in a model and in its checkpoints."""
    name = re.sub(r"^((model|transformer|language_model)\.)+", "", name)
    for old, new in ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"):
        name = name.replace(f".{old}.", f".{new}.")
    return name.replace("block_sparse_moe", "mlp")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def fill(module, prefix, shards, ranks=1):
    """Gives `module` one device's shards. Each rank adds its share of a row-parallel bias."""
    for name in module.state_dict():
        value = shards[f"{prefix}.{name}"]
        owner, _, leaf = name.rpartition(".")
        value = value / ranks if ROW_BIAS.fullmatch(name) else value
        setattr(module.get_submodule(owner), leaf, nn.Parameter(value, requires_grad=False))
        if hasattr(module.get_submodule(owner), "nf"):  # GPT-2's Conv1D.
            module.get_submodule(owner).nf = value.shape[-1]
    return module


def replicated(module, prefix, stage):
    devices = [shards for group in stage for shards in group]
    for name in module.state_dict():
        assert all(d[f"{prefix}.{name}"].equal(devices[0][f"{prefix}.{name}"]) for d in devices)
    return fill(copy.deepcopy(module), prefix, devices[0])


def parts_of(module, prefix, ranks):
    return [fill(copy.deepcopy(module), prefix, shards, len(ranks)) for shards in ranks]


def summed(module, prefix, ranks):
    parts = parts_of(module, prefix, ranks)
    return Call(lambda x: sum(part(x) for part in parts))


def attention(module, prefix, ranks):
    parts = parts_of(module, prefix, ranks)
    heads = module.config.num_attention_heads
    own = heads // len(ranks)
    own_keys = max(1, getattr(module.config, "num_key_value_heads", heads) // len(ranks))
    for part in parts:
        part.num_heads, part.num_key_value_heads = own, own_keys
        part.num_key_value_groups = own // own_keys
        if hasattr(part, "qkv_proj"):
            part.config.num_attention_heads = own
        if hasattr(part, "c_attn"):
            part.split_size = own * part.head_dim
    return Call(lambda *args, **kwargs: (sum(part(*args, **kwargs)[0] for part in parts), None))


def experts_of(shards, prefix, first):
    """{number: (gate, up, down)}. Stacked experts are numbered from `first`."""
    if f"{prefix}.down_proj" in shards:
        pairs = zip(shards[f"{prefix}.gate_up_proj"], shards[f"{prefix}.down_proj"], strict=True)
        return {first + i: (*fused.chunk(2), down) for i, (fused, down) in enumerate(pairs)}
    numbers = {int(m[1]) for name in shards if (m := re.match(rf"{prefix}\.(\d+)\.", name))}
    parts = ("gate", "up", "down")
    return {n: [shards[f"{prefix}.{n}.{part}_proj.weight"] for part in parts] for n in numbers}


def experts(module, prefix, stage):
    each = -(-module.num_experts // len(stage))

    def forward(x, chosen, weights):
        total = torch.zeros_like(x)
        for position, ranks in enumerate(stage):
            for shards in ranks:
                for number, (gate, up, down) in experts_of(shards, prefix, position * each).items():
                    assert number // each == position
                    weight = (weights * (chosen == number)).sum(-1, keepdim=True)
                    total += weight * ((module.act_fn(x @ gate.T) * (x @ up.T)) @ down.T)
        return total

    return Call(forward)


def shard_layer(layer, prefix, stage, ranks):
    """`stage` is [ep][tp]. `ranks` is the one of those that runs all but the experts."""
    for name, child in list(layer.named_children()):
        path = f"{prefix}.{name}"
        if name in ("self_attn", "attn"):
            setattr(layer, name, attention(child, path, ranks))
        elif name == "experts":
            setattr(layer, name, experts(child, path, stage))
        elif hasattr(child, "experts"):
            shard_layer(child, path, stage, ranks)
        elif name in ("mlp", "shared_experts"):
            setattr(layer, name, summed(child, path, ranks))
        else:
            setattr(layer, name, replicated(child, path, stage))


def embedding(module, name, ranks):
    def forward(tokens):
        total, start = 0, 0
        for table in (shards[name] for shards in ranks):
            own = (tokens >= start) & (tokens < start + len(table))
            total = total + table[(tokens - start) * own] * own[..., None]
            start += len(table)
        assert start == module.num_embeddings
        return total * getattr(module, "embed_scale", 1)

    return Call(forward)


def parallel_logits(model, tokens, devices, pp=1, ep=1, tp=1):
    """`devices` is of a mesh pp, ep, tp. `model` gives only the structure."""
    held = iter({canonical(k): tensor_of(v) for k, v in shards.items()} for shards in devices)
    mesh = [[[next(held) for _ in range(tp)] for _ in range(ep)] for _ in range(pp)]
    model = copy.deepcopy(model).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)

    body = getattr(model.base_model, "language_model", model.base_model)
    for name, child in list(body.named_children()):
        if name in ("layers", "h"):
            each = -(-len(child) // pp)
            for number, layer in enumerate(child):
                stage, prefix = mesh[number // each], f"{name}.{number}"
                shard_layer(layer, prefix, stage, stage[number % ep])
                others = [s for other in mesh if other is not stage for g in other for s in g]
                assert not any(key.startswith(f"{prefix}.") for s in others for key in s)
        elif name in ("embed_tokens", "wte"):
            table = f"{name}.weight"
            setattr(body, name, embedding(child, table, mesh[0][0]))
        else:
            setattr(body, name, replicated(child, name, mesh[0 if name == "wpe" else -1]))

    last = mesh[-1][-1]
    head = "lm_head.weight" if "lm_head.weight" in last[0] else table
    model.lm_head = Call(lambda x: torch.cat([x @ shards[head].T for shards in last], -1))
    return model(input_ids=tokens, use_cache=False).logits
