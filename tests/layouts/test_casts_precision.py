"""The F32 tensors that --dtype leaves as stored, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import weightlift
from tests.support import keep_f32
from tests.support.checkpoints import write_layout
from tests.support.command import load, plan
from tests.support.command import weightlift as command
from tests.support.oracle import reported_shards

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
DEEPSEEK = SMALL | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
}
MODELS = {
    "deepseek_v3": (transformers.AutoModelForCausalLM, DEEPSEEK),
    "t5": (transformers.AutoModel, {"vocab_size": 64, "d_model": 8, "d_ff": 8, "num_layers": 1}),
    "llama": (transformers.AutoModelForCausalLM, SMALL | {"num_attention_heads": 4}),
}


def in_f32(report):
    return {name for (name, _), shard in reported_shards(report).items() if shard[0] == "F32"}


def saved(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", ["replicate", "fsdp"])
def test_f32_stays_in_a_checkpoint_that_is_mostly_narrower(tmp_path, layout):
    tensors = {"w": torch.ones(8, 8).bfloat16(), "decay": torch.full([8], 1.0001)}
    flags = [saved(tmp_path, tensors), "--dtype=f16", "--layout", layout]
    report = load(*flags, devices="2xcpu").report()
    assert in_f32(report) == {"decay"}
    assert reported_shards(report)["w", 0][0] == "F16"
    assert report["kept_f32_tensors"] == plan(*flags).report()["kept_f32_tensors"] == ["decay"]
    assert "Left in F32 for their precision: 'decay'" in command("plan", *flags).succeeded().stdout
    for loaded in weightlift.load(tmp_path, dtype="f16"), weightlift.stream(tmp_path, dtype="f16"):
        assert torch.equal(dict(loaded)["decay"], tensors["decay"])


def test_a_rule_overrides_that(tmp_path):
    saved(tmp_path, {"w": torch.ones(8, 8).bfloat16(), "gate.expert_bias": torch.ones(8)})
    rules = write_layout(tmp_path, [{"match": "gate.*", "dtype": "bf16"}])
    report = load(tmp_path, "--dtype=bf16", "--layout", rules).report()
    assert (in_f32(report), report["kept_f32_tensors"]) == (set(), [])


@pytest.mark.parametrize("config", [None, "{}", '{"model_type": 3}'])
def test_a_routers_bias_stays_whatever_the_config(tmp_path, config):
    bias = "mlp.gate.e_score_correction_bias"
    saved(tmp_path, {"mlp.gate.weight": torch.ones(8, 8), bias: torch.ones(8)})
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    assert in_f32(load(tmp_path, "--dtype=bf16").report()) == {bias}


def test_a_config_that_cannot_be_read_is_refused_where_it_matters(tmp_path):
    saved(tmp_path, {"wo.weight": torch.ones(8, 8)})
    (tmp_path / "config.json").write_text('{"model_type": "t5", "d_m')
    plan(tmp_path, "--dtype=f16").refused("config.json", "stay in F32")
    plan(tmp_path, "--dtype=f32").succeeded()


def test_a_model_within_another_and_a_part_of_a_joined_tensor_count(tmp_path):
    saved(tmp_path, {name: torch.ones(2, 2) for name in ("a.up.weight", "b.gate.weight", "c")})
    (tmp_path / "config.json").write_text('{"text_config": {"model_type": "deepseek_v2"}}')
    join = {"match": r"(a|b)\..*", "rename": "ab", "concat": {"part": r"\1", "order": ["a", "b"]}}
    report = load(tmp_path, "--dtype=bf16", "--layout", write_layout(tmp_path, [join])).report()
    assert in_f32(report) == {"ab"}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_f32_checkpoint_keeps_what_from_pretrained_keeps(tmp_path, model_type, dtype):
    auto, settings = MODELS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto.from_config(config).save_pretrained(tmp_path)
    state = auto.from_pretrained(tmp_path, dtype=dtype).state_dict()
    expected = {name for name, tensor in state.items() if tensor.dtype == torch.float32}
    assert bool(expected) == (
        model_type == "deepseek_v3" or (model_type, dtype) == ("t5", torch.half)
    )

    loaded = weightlift.load(tmp_path, dtype=dtype)
    assert {name for name, tensor in loaded.items() if tensor.dtype == torch.float32} == expected
    flags = ["--dtype", str(dtype).removeprefix("torch."), "--layout"]
    flags.append("fsdp" if model_type == "t5" else "tp")
    report = load(tmp_path, *flags, "--strategy=exchange", ranks=2).report()
    assert in_f32(report) == set(report["kept_f32_tensors"]) == expected
    assert set(plan(tmp_path, *flags).report()["kept_f32_tensors"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_model_that_is_stored_under_other_names(tmp_path, dtype):
    small = {"num_attention_heads": 2, "head_dim": 64, "q_lora_rank": 8, "o_lora_rank": 8}
    small |= {"o_groups": 2, "moe_intermediate_size": 8, "n_routed_experts": 6, "index_n_heads": 2}
    config = transformers.DeepseekV4Config(**SMALL | small | {"num_hidden_layers": 5})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    ours = weightlift.load(tmp_path, dtype=dtype)
    assert ours.keys() != reference.state_dict().keys()

    def f32_shapes(tensors):
        return sorted(t.shape for t in tensors.values() if t.dtype == torch.float32)

    assert f32_shapes(ours) == f32_shapes(reference.state_dict())


@pytest.mark.slow
def test_the_table_is_that_of_transformers():
    assert json.loads(keep_f32.TABLE.read_text()) == keep_f32.of_transformers()
