"""Under the layout tp, the shards compute what transformers' whole model does."""

import functools

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support import published
from tests.support.families import resident_shards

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
}
WITH_EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3"]


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    @functools.cache
    def save(name, hub_names=True):
        torch.manual_seed(0)
        config = AutoConfig.for_model(name.partition("-")[0], **MODELS[name])
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        # Biases start as zeros and norms as ones, which every split leaves the same.
        for key, tensor in model.state_dict().items():
            tensor.normal_(1.0 if "norm" in key or "ln_" in key else 0.0, 0.15)
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder, save_original_format=hub_names)
        return model, folder

    return save


def compare(torch, model, devices, **mesh):
    from tests.support.parallel_forward import parallel_logits

    tokens = torch.tensor([[3, 100, 27, 52, 78, 25, 26, 51, 50, 77, 9, 99]])
    whole = model(input_ids=tokens, use_cache=False).logits
    parallel = parallel_logits(model, tokens, devices, **mesh)
    torch.testing.assert_close(parallel, whole, rtol=1e-4, atol=1e-3, msg="the logits differ")


def check(torch, v1, model, folder, **mesh):
    compare(torch, model, resident_shards(v1, folder, **mesh), **mesh)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"tp": 4}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_every_family(torch, v1, saved, name, mesh):
    check(torch, v1, *saved(name), **mesh)


@pytest.mark.parametrize("hub_names", [True, False])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_one_by_one_and_stacked(torch, v1, saved, name, hub_names):
    model, folder = saved(name, hub_names)
    mesh = {"pp": 2, "ep": 2, "tp": 2}
    devices = resident_shards(v1, folder, **mesh)
    assert any(key.endswith("experts.gate_up_proj") for key in devices[0]) != hub_names
    compare(torch, model, devices, **mesh)


def test_gemma3_under_the_names_of_its_modules(torch, v1, saved):
    model, folder = saved("gemma3", False)
    devices = resident_shards(v1, folder, pp=2, tp=2)
    vision = {key: t for key, t in model.state_dict().items() if "vision_tower" in key}
    assert vision
    assert all((shards[key] == t.numpy()).all() for shards in devices for key, t in vision.items())
    compare(torch, model, devices, pp=2, tp=2)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("phi3", "model.layers.2.mlp.down_proj.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w3.weight"),
    ],
)
def test_the_comparison_sees_one_tensor_on_the_wrong_ranks(torch, v1, saved, name, tensor):
    model, folder = saved(name)
    first, second = devices = resident_shards(v1, folder, tp=2)
    first[tensor], second[tensor] = second[tensor], first[tensor]
    with pytest.raises(AssertionError, match="the logits differ"):
        compare(torch, model, devices, tp=2)


def check_published(torch, v1, folder, **mesh):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    check(torch, v1, model, folder, **mesh)


def test_the_published_gpt2(torch, v1):
    check_published(torch, v1, published.download(published.GPT2), pp=2, tp=2)


def test_a_published_llama(torch, v1):
    try:
        folder = published.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except LocalEntryNotFoundError as error:  # Not every mirror of the Hub has it.
        pytest.skip(f"SmolLM2 does not download: {type(error.__cause__).__name__}")
    check_published(torch, v1, folder, pp=2, tp=3)
