"""Under the layout tp, the shards compute what transformers' whole model does."""

import copy
import functools
import json
import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support import published
from tests.support.command import ROOT, weightlift
from tests.support.families import resident_shards, write_config

pytestmark = pytest.mark.slow  # Importing transformers takes long.

# No split of the vocabulary is even, nor one of the MLP over 4.
DENSE = {
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 101,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"n_embd": 64, "n_head": 8, "n_layer": 3, "vocab_size": 101, "n_positions": 32}
# Every token goes to every expert, or an idle one could be wrong unnoticed.
EXPERTS = DENSE | {"moe_intermediate_size": 22, "num_experts_per_tok": 5}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 8,
    "n_routed_experts": 5,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
VISION |= {"num_attention_heads": 2, "patch_size": 14}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 8}
LLAMA4_VISION = VISION | {"vision_output_dim": 16, "projector_input_dim": 16}
LLAMA4_VISION |= {"projector_output_dim": 16}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN_EXPERTS = EXPERTS | HYBRID | {"num_experts": 5, "shared_expert_intermediate_size": 26}
QWEN3_5 = DENSE | HYBRID | {"rope_parameters": MROPE}
QWEN3_5_MOE = QWEN_EXPERTS | {"rope_parameters": MROPE}
LLAMA4 = EXPERTS | {"num_local_experts": 5, "head_dim": 16, "intermediate_size_mlp": 50}
LLAMA4 |= {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3}
GEMMA4 = DENSE | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
}
# As E2B: embeddings for each layer, and wider last layers that reuse keys and values.
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 101}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
# As 26B-A4B: experts, and full attention with fewer KV heads, whose keys are also its values.
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 5}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 22, "attention_k_eq_v": True}
GEMMA4_EXPERTS |= {"num_key_value_heads": 4, "num_global_key_value_heads": 2}
GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}

# A model_type, and after a dash what sets a second model of that type apart.
MODELS = {
    "llama": DENSE | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": DENSE | {"head_dim": 12},
    "qwen2": DENSE | {"tie_word_embeddings": True},
    "qwen3": DENSE | {"head_dim": 16},
    "gemma2": DENSE | {"head_dim": 16},
    "gemma3_text": DENSE | {"head_dim": 16, "num_key_value_heads": 1},
    "gemma3": {"text_config": DENSE, "vision_config": VISION, "mm_tokens_per_image": 4},
    "phi3": DENSE,
    "gpt2": GPT2 | {"bos_token_id": 1, "eos_token_id": 2},
    "mixtral": EXPERTS | {"num_local_experts": 5},
    "qwen3_moe": EXPERTS | {"num_experts": 5, "head_dim": 16, "mlp_only_layers": [1]},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3-whole_queries": DEEPSEEK | {"q_lora_rank": None, "attention_bias": True},
    "deepseek_v32": DEEPSEEK | {"index_n_heads": 4, "index_head_dim": 8, "index_topk": 6},
    "kimi_k2": DEEPSEEK | {"n_shared_experts": 1},
    "glm4_moe": EXPERTS
    | {"n_routed_experts": 5, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": EXPERTS | {"num_local_experts": 5, "head_dim": 16},
    "gpt_oss": EXPERTS | {"num_local_experts": 5, "head_dim": 16},
    "qwen3_next": QWEN_EXPERTS | {"mlp_only_layers": [2]},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": QWEN_VISION},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_moe": {"text_config": QWEN3_5_MOE, "vision_config": QWEN_VISION},
    "qwen3_vl": {
        "text_config": DENSE | {"head_dim": 8, "rope_parameters": MROPE},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        "tie_word_embeddings": True,
    },
    "mistral3": {"text_config": DENSE | {"head_dim": 12}, "vision_config": PIXTRAL},
    "mistral3-ministral": {
        "text_config": DENSE | {"model_type": "ministral3", "head_dim": 12},
        "vision_config": PIXTRAL,
        "tie_word_embeddings": False,
    },
    "llama4_text": LLAMA4,
    "llama4": {"text_config": LLAMA4, "vision_config": LLAMA4_VISION},
    "gemma4_text": GEMMA4_SMALL,
    "gemma4": {"text_config": GEMMA4_SMALL, "vision_config": GEMMA4_VISION},
    "gemma4-experts": {"text_config": GEMMA4_EXPERTS, "vision_config": GEMMA4_VISION},
}
WITH_EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe"]
WITH_EXPERTS += ["minimax_m2", "qwen3_next", "qwen3_5_moe"]
WITH_STACKED_EXPERTS = ["gpt_oss", "llama4", "gemma4-experts"]
WITH_VISION = ["gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"]
# Kimi K2's own code is DeepSeek-V3's, and transformers has none under its name.
RUN_AS = {"kimi_k2": "deepseek_v3"}


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    from tests.support.parallel_forward import randomised

    @functools.cache
    def save(name, hub_names=True):
        torch.manual_seed(0)
        family = name.partition("-")[0]
        config = AutoConfig.for_model(RUN_AS.get(family, family), **copy.deepcopy(MODELS[name]))
        auto = AutoModelForImageTextToText if family in WITH_VISION else AutoModelForCausalLM
        model = randomised(
            auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
        )
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder, save_original_format=hub_names)
        return model, write_config(folder, read_config(folder) | {"model_type": family})

    return save


def compare(model, devices, **mesh):
    from tests.support.parallel_forward import assert_same_logits

    assert_same_logits(model, devices, **mesh)


def check(v1, model, folder, **mesh):
    compare(model, resident_shards(v1, folder, **mesh), **mesh)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"tp": 4}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_every_family(v1, saved, name, mesh):
    check(v1, *saved(name), **mesh)


def test_every_family_has_a_model():
    files = (ROOT / "loader/family/families").glob("*.json")
    assert {file.stem for file in files} == {name.partition("-")[0] for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_the_family_names_every_tensor(saved, name):
    """These models' tensors are too small for the warning of unknown ones."""
    flags = ["--hosts", 1, "--devices", "2xcpu", "--layout", "tp", "--emit-layout"]
    rules = json.loads(weightlift("plan", saved(name)[1], *flags).succeeded().stdout)["rules"]
    assert [rule["match"] for rule in rules if "warn_over_bytes" in rule] == []


@pytest.mark.parametrize("hub_names", [True, False])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_one_by_one_and_stacked(v1, saved, name, hub_names):
    model, folder = saved(name, hub_names)
    mesh = {"pp": 2, "ep": 2, "tp": 2}
    devices = resident_shards(v1, folder, **mesh)
    assert any(key.endswith("experts.gate_up_proj") for key in devices[0]) != hub_names
    compare(model, devices, **mesh)


@pytest.mark.parametrize("name", WITH_STACKED_EXPERTS)
def test_experts_that_are_always_saved_stacked(v1, saved, name):
    check(v1, *saved(name), pp=2, ep=2, tp=2)


def test_llama4_with_its_experts_one_by_one(v1, saved, tmp_path):
    """Its quantised checkpoints have them so, under the names that transformers loads those by."""
    from safetensors.torch import load_file, save_file
    from transformers.quantizers.base import SequentialLlama4TextExperts

    model, folder = saved("llama4")
    tensors = load_file(folder / "model.safetensors")
    prefix = "language_model.model.layers.1.feed_forward.experts."
    fused, downs = (tensors.pop(f"{prefix}{part}_proj").mT for part in ("gate_up", "down"))
    experts = SequentialLlama4TextExperts(model.config.text_config)
    for expert, gate_up, down in zip(experts, fused, downs, strict=True):
        expert.gate_proj.weight[:], expert.up_proj.weight[:] = gate_up.chunk(2)
        expert.down_proj.weight[:] = down
    save_file(tensors | experts.state_dict(prefix=prefix), tmp_path / "model.safetensors")
    check(v1, model, write_config(tmp_path, read_config(folder)), ep=2, tp=2)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-experts"])
def test_gemma4_with_the_config_as_it_is_published(v1, saved, tmp_path, name):
    """There, two global_ fields give the sizes that transformers saves layer by layer."""
    model, folder = saved(name)
    config = read_config(folder)
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= {"num_global_key_value_heads": None} | MODELS[name]["text_config"]
    shutil.copy(folder / "model.safetensors", tmp_path)
    check(v1, model, write_config(tmp_path, config), tp=4)


@pytest.mark.parametrize("name", WITH_VISION)
def test_vision_models_under_the_names_of_their_modules(v1, saved, name):
    model, folder = saved(name, False)
    devices = resident_shards(v1, folder, pp=2, tp=2)
    vision = {key: t for key, t in model.state_dict().items() if "vis" in key}
    assert vision
    assert all((shards[key] == t.numpy()).all() for shards in devices for key, t in vision.items())
    compare(model, devices, pp=2, tp=2)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("phi3", "model.layers.2.mlp.down_proj.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w3.weight"),
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gpt_oss", "model.layers.1.mlp.experts.gate_up_proj_bias"),
        ("minimax_m2", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen3_next", "model.layers.0.linear_attn.A_log"),
        ("qwen3_next", "model.layers.0.linear_attn.dt_bias"),
        ("qwen3_next", "model.layers.2.linear_attn.conv1d.weight"),
        ("gemma4_text", "model.layers.3.self_attn.q_proj.weight"),
    ],
)
def test_the_comparison_sees_one_tensor_on_the_wrong_ranks(v1, saved, name, tensor):
    model, folder = saved(name)
    first, second = devices = resident_shards(v1, folder, tp=2)
    first[tensor], second[tensor] = second[tensor], first[tensor]
    with pytest.raises(AssertionError, match="the logits differ"):
        compare(model, devices, tp=2)


def check_published(torch, v1, folder, **mesh):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    check(v1, model, folder, **mesh)


def test_the_published_gpt2(torch, v1):
    check_published(torch, v1, published.download(published.GPT2), pp=2, tp=2)


def test_a_published_llama(torch, v1):
    try:
        folder = published.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except LocalEntryNotFoundError as error:  # Not every mirror of the Hub has it.
        pytest.skip(f"SmolLM2 does not download: {type(error.__cause__).__name__}")
    check_published(torch, v1, folder, pp=2, tp=3)
