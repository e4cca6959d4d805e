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
GATED_MLP = ("gate", "up", "down")
BEFORE_THE_LAYERS = ("wpe", "per_layer_model_projection", "per_layer_projection_norm")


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


def same_everywhere(name, stage):
    first, *others = (shards[name] for group in stage for shards in group)
    assert all(other.equal(first) for other in others)
    return first


def replicated(module, prefix, stage):
    names = (f"{prefix}.{name}" for name in module.state_dict())
    return fill(copy.deepcopy(module), prefix, {n: same_everywhere(n, stage) for n in names})


def parts_of(module, prefix, ranks):
    return [fill(copy.deepcopy(module), prefix, shards, len(ranks)) for shards in ranks]


def summed(module, prefix, ranks):
    parts = parts_of(module, prefix, ranks)
    return Call(lambda x: sum(part(x) for part in parts))


def norm_over_ranks(parts, side, x):
    """MiniMax normalises all heads as one, for which the ranks exchange their mean squares."""
    squares = sum(getattr(part, f"{side}_proj")(x).pow(2).mean(-1, True) for part in parts)
    for norm in (getattr(part, f"{side}_norm") for part in parts):
        scale = norm.weight * torch.rsqrt(squares / len(parts) + norm.variance_epsilon)
        norm.forward = scale.mul


def attention(module, prefix, ranks):
    parts = parts_of(module, prefix, ranks)
    heads = module.config.num_attention_heads
    own = heads // len(ranks)
    own_keys = max(1, heads // getattr(module, "num_key_value_groups", 1) // len(ranks))
    for part in parts:
        part.num_heads, part.num_key_value_heads = own, own_keys
        part.num_key_value_groups = own // own_keys
        if hasattr(part, "qkv_proj"):
            part.config.num_attention_heads = own
        if hasattr(part, "c_attn"):
            part.split_size = own * part.head_dim

    def forward(*args, **kwargs):
        if module.config.model_type == "minimax_m2":
            for side in "qk":
                norm_over_ranks(parts, side, kwargs["hidden_states"])
        total, shared = 0, kwargs.get("shared_kv_states")
        for rank, part in enumerate(parts):
            if shared is not None:  # Gemma 4's later layers reuse the keys of the same rank.
                kwargs["shared_kv_states"] = shared.setdefault(f"rank {rank}", {})
            total = total + part(*args, **kwargs)[0]
        return total, None

    return Call(forward)


def linear_attention(module, prefix, ranks):
    parts = parts_of(module, prefix, ranks)
    for part in parts:
        for size in "num_k_heads", "num_v_heads", "key_dim", "value_dim":
            setattr(part, size, getattr(module, size) // len(ranks))
    return Call(lambda **kwargs: sum(part(**kwargs) for part in parts))


def run_expert(module, prefix, shards, number, index, ranks, x):
    """One rank's part of the output of expert `number`, which is at `index` if it is stacked."""
    if f"{prefix}.down_proj" not in shards:
        gate, up, down = (shards[f"{prefix}.{number}.{p}_proj.weight"] for p in GATED_MLP)
        return (module.act_fn(x @ gate.T) * (x @ up.T)) @ down.T
    fused, down = (shards[f"{prefix}.{part}_proj"][index] for part in ("gate_up", "down"))
    if hasattr(module, "down_proj_bias"):  # gpt-oss, whose gates and ups alternate.
        inner = module._apply_gate(x @ fused + shards[f"{prefix}.gate_up_proj_bias"][index])
        return inner @ down + shards[f"{prefix}.down_proj_bias"][index] / ranks
    if not is_llama4(module):
        fused, down = fused.T, down.T
    gate, up = (x @ fused).chunk(2, -1)
    return (module.act_fn(gate) * up) @ down


def is_llama4(module):
    return type(module).__name__.startswith("Llama4")


def experts_held(shards, prefix, first):
    """The numbers of a device's experts. Stacked ones are numbered from `first`."""
    if f"{prefix}.down_proj" in shards:
        return range(first, first + len(shards[f"{prefix}.down_proj"]))
    return {int(m[1]) for name in shards if (m := re.match(rf"{prefix}\.(\d+)\.", name))}


def experts(module, prefix, stage):
    each = -(-module.num_experts // len(stage))

    def outputs(inputs):
        """Gives each expert its own row of `inputs`."""
        total = torch.zeros(inputs.shape)
        for position, ranks in enumerate(stage):
            for shards in ranks:
                for n in experts_held(shards, prefix, position * each):
                    assert n // each == position
                    total[n] += run_expert(
                        module, prefix, shards, n, n % each, len(ranks), inputs[n]
                    )
        return total

    def routed(x, chosen, weights):
        every = outputs(x.expand(module.num_experts, -1, -1))
        return sum((weights * (chosen == n)).sum(-1, True) * y for n, y in enumerate(every))

    def weighted_before(x):
        return outputs(x.view(module.num_experts, -1, x.shape[-1])).view(x.shape)

    return Call(weighted_before if is_llama4(module) else routed)


def shard_layer(layer, prefix, stage, ranks):
    """`stage` is [ep][tp]. `ranks` is the one of those that runs all but the experts."""
    for name in (name for name in layer.state_dict() if "." not in name):
        getattr(layer, name).copy_(same_everywhere(f"{prefix}.{name}", stage))
    for name, child in list(layer.named_children()):
        path = f"{prefix}.{name}"
        if name in ("self_attn", "attn"):
            setattr(layer, name, attention(child, path, ranks))
        elif name == "linear_attn":
            setattr(layer, name, linear_attention(child, path, ranks))
        elif name == "experts":
            setattr(layer, name, experts(child, path, stage))
        elif hasattr(child, "experts"):
            shard_layer(child, path, stage, ranks)
        elif name in ("mlp", "feed_forward", "shared_expert", "shared_experts"):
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

    call = Call(forward)
    call.weight = torch.empty(0)  # Llama 4 asks where it is.
    return call


def parallel_logits(model, tokens, devices, pp=1, ep=1, tp=1):
    """`devices` is of a mesh pp, ep, tp. `model` gives only the structure."""
    held = iter({canonical(k): tensor_of(v) for k, v in shards.items()} for shards in devices)
    mesh = [[[next(held) for _ in range(tp)] for _ in range(ep)] for _ in range(pp)]
    model = copy.deepcopy(model).requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)

    causal = model if hasattr(model, "lm_head") else model.language_model
    base = causal.model if hasattr(causal, "model") else causal.transformer
    body = getattr(base, "language_model", base)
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
        elif name == "embed_tokens_per_layer":
            setattr(body, name, embedding(child, f"{name}.weight", mesh[0][0]))
        else:
            stage = mesh[0 if name in BEFORE_THE_LAYERS else -1]
            setattr(body, name, replicated(child, name, stage))

    last = mesh[-1][-1]
    head = "lm_head.weight" if "lm_head.weight" in last[0] else table
    causal.lm_head = Call(lambda x: torch.cat([x @ shards[head].T for shards in last], -1))
    return model(input_ids=tokens, use_cache=False).logits


def assert_same_logits(model, devices, **mesh):
    tokens = torch.tensor([[3, 100, 27, 52, 78, 25, 26, 51, 50, 77, 9, 99]])
    with torch.no_grad():
        whole = model(input_ids=tokens, use_cache=False).logits
        parallel = parallel_logits(model, tokens, devices, **mesh)
    torch.testing.assert_close(parallel, whole, rtol=1e-4, atol=1e-3, msg="the logits differ")


def randomised(model):
    """Biases start as zeros and norms as ones, which every split leaves the same."""
    for key, tensor in model.state_dict().items():
        tensor.normal_(1.0 if re.search("norm|ln_|scal", key) else 0.0, 0.15)
    return model.eval()
