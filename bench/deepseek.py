"""A checkpoint with DeepSeek-V3's names, shapes and types, in sparse files that take no disk."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

Tensor = tuple[str, str, list[int]]  # Name, dtype and shape.

FILES, BLOCK = 163, 128
WIDTH, VOCABULARY, DENSE_WIDTH, EXPERT_WIDTH, EXPERTS = 7168, 129_280, 18_432, 2048, 256
HEADS, Q_RANK, KV_RANK, PLAIN_DIMS, ROTARY_DIMS, VALUE_DIMS = 128, 1536, 512, 128, 64, 128
LAYERS, DENSE_LAYERS = 61, 3
ELEMENT_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}

CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "attention_bias": False,
    "first_k_dense_replace": DENSE_LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": DENSE_WIDTH,
    "kv_lora_rank": KV_RANK,
    "moe_intermediate_size": EXPERT_WIDTH,
    "moe_layer_freq": 1,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_attention_heads": HEADS,
    "num_experts_per_tok": 8,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": HEADS,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": Q_RANK,
    "qk_nope_head_dim": PLAIN_DIMS,
    "qk_rope_head_dim": ROTARY_DIMS,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [BLOCK, BLOCK],
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "v_head_dim": VALUE_DIMS,
    "vocab_size": VOCABULARY,
}


def quantised(module: str, *shape: int) -> Iterator[Tensor]:
    yield f"{module}.weight", "F8_E4M3", list(shape)
    yield f"{module}.weight_scale_inv", "F32", [-(-size // BLOCK) for size in shape]


def plain(module: str, *shape: int) -> Tensor:
    return f"{module}.weight", "BF16", list(shape)


def mlp(module: str, inner: int) -> Iterator[Tensor]:
    yield from quantised(f"{module}.gate_proj", inner, WIDTH)
    yield from quantised(f"{module}.up_proj", inner, WIDTH)
    yield from quantised(f"{module}.down_proj", WIDTH, inner)


def attention(module: str) -> Iterator[Tensor]:
    yield from quantised(f"{module}.q_a_proj", Q_RANK, WIDTH)
    yield plain(f"{module}.q_a_layernorm", Q_RANK)
    yield from quantised(f"{module}.q_b_proj", HEADS * (PLAIN_DIMS + ROTARY_DIMS), Q_RANK)
    yield from quantised(f"{module}.kv_a_proj_with_mqa", KV_RANK + ROTARY_DIMS, WIDTH)
    yield plain(f"{module}.kv_a_layernorm", KV_RANK)
    yield from quantised(f"{module}.kv_b_proj", HEADS * (PLAIN_DIMS + VALUE_DIMS), KV_RANK)
    yield from quantised(f"{module}.o_proj", WIDTH, HEADS * VALUE_DIMS)


def layer(number: int, experts: int) -> Iterator[Tensor]:
    module = f"model.layers.{number}"
    yield from attention(f"{module}.self_attn")
    if number < DENSE_LAYERS:
        yield from mlp(f"{module}.mlp", DENSE_WIDTH)
    else:
        yield plain(f"{module}.mlp.gate", experts, WIDTH)
        yield f"{module}.mlp.gate.e_score_correction_bias", "F32", [experts]
        yield from mlp(f"{module}.mlp.shared_experts", EXPERT_WIDTH)
        for expert in range(experts):
            yield from mlp(f"{module}.mlp.experts.{expert}", EXPERT_WIDTH)
    yield plain(f"{module}.input_layernorm", WIDTH)
    yield plain(f"{module}.post_attention_layernorm", WIDTH)


def tensors(experts: int = EXPERTS) -> Iterator[Tensor]:
    yield plain("model.embed_tokens", VOCABULARY, WIDTH)
    for number in range(LAYERS):
        yield from layer(number, experts)
    yield plain("model.norm", WIDTH)
    yield plain("lm_head", VOCABULARY, WIDTH)
    # The module for multi-token prediction is stored as one more layer.
    yield from layer(LAYERS, experts)
    extra = f"model.layers.{LAYERS}"
    yield plain(f"{extra}.embed_tokens", VOCABULARY, WIDTH)
    yield plain(f"{extra}.enorm", WIDTH)
    yield plain(f"{extra}.hnorm", WIDTH)
    yield plain(f"{extra}.eh_proj", WIDTH, 2 * WIDTH)
    yield plain(f"{extra}.shared_head.norm", WIDTH)
    yield plain(f"{extra}.shared_head.head", VOCABULARY, WIDTH)


def size_of(tensor: Tensor) -> int:
    return ELEMENT_BYTES[tensor[1]] * math.prod(tensor[2])


def write_sparse(path: Path, held: list[Tensor]) -> None:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    # In the order that the safetensors package writes: the widest type first, then by name.
    for tensor in sorted(held, key=lambda one: (-ELEMENT_BYTES[one[1]], one[0])):
        name, dtype, shape = tensor
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size_of(tensor)]}
        at += size_of(tensor)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + at)


def generate(folder: Path, experts: int = EXPERTS) -> Path:
    """The checkpoint's own folder inside `folder`. It is written once and kept."""
    model = folder / f"deepseek-v3-{experts}"
    if (model / "config.json").exists():
        return model
    model.mkdir(parents=True, exist_ok=True)
    total, passed = sum(map(size_of, tensors(experts))), 0
    files: dict[str, list[Tensor]] = {}
    for tensor in tensors(experts):
        number = passed * FILES // total + 1
        files.setdefault(f"model-{number:05}-of-{FILES:06}.safetensors", []).append(tensor)
        passed += size_of(tensor)
    for name, held in files.items():
        write_sparse(model / name, held)
    weight_map = {tensor[0]: name for name, held in files.items() for tensor in held}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (model / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (model / "config.json").write_text(json.dumps(CONFIG | {"n_routed_experts": experts}, indent=2))
    return model
