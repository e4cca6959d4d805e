"""Tiny random models of transformers' types, saved as `save_pretrained` saves them."""

import contextlib
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
warnings.simplefilter("ignore")

MOST_PARAMETERS = 20_000_000
SIZES = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "embedding_size", "embed_dim", "dim"], 256
    ),
    **dict.fromkeys(
        ["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 256
    ),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 256),
    **dict.fromkeys(["ffn_hidden_size", "intermediate_size_mlp", "word_embed_proj_dim"], 256),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_key_value_heads", "moe_k"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "d_kv", "q_lora_rank", "kv_lora_rank"], 64),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "vocab_size": 500,
    "max_position_embeddings": 256,
}
BY_LAYER = ["layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type"]


def class_of(model_type):
    """The causal language model if the type has one, else the base model."""
    names = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    name = names[model_type]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def model_types():
    return sorted(
        modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )


def _shrunk(fields):
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)  # noqa: PLW2901
        elif key in BY_LAYER and value:
            value = [value[0], next((one for one in value if one != value[0]), value[0])]  # noqa: PLW2901
        small[key] = SIZES[key] if key in SIZES and type(value) is int and value else value
    if small.get("qk_rope_head_dim"):
        small |= {"num_key_value_heads": 4, "head_dim": small["qk_rope_head_dim"]}
    return small


def save(model_type, folder, dtype=torch.bfloat16, **fields):
    """Returns the model's class. Raises whatever the library does for sizes that it cannot take."""
    kind = class_of(model_type)
    whole = kind.config_class().to_dict()
    config = kind.config_class.from_dict(_shrunk(whole) | fields)
    with torch.device("meta"):
        size = kind(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(config).to(dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            with contextlib.suppress(RuntimeError):  # One of integers.
                parameter.uniform_(-1, 1)
    model.generation_config = transformers.GenerationConfig() if model.can_generate() else None
    model.save_pretrained(folder, max_shard_size="2MB")
    return kind


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def differing(ours, theirs):
    """The names that are not in both with the same type, shape and bits."""

    def bits(tensor):
        return (
            tensor.detach()
            .reshape(-1)
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
        )

    def same(a, b):
        return (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device) and (
            a.is_meta or torch.equal(bits(a), bits(b))
        )

    both = ours.keys() & theirs.keys()
    return sorted(ours.keys() ^ theirs.keys()) + [
        name for name in sorted(both) if not same(ours[name], theirs[name])
    ]
