"""The layout tp: where tensors go, and what it warns of and refuses."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.checkpoints import MIB, Tensor, make_cached
from tests.support.command import ROOT, load, plan, weightlift
from tests.support.families import LLAMA, llama_tensors, resident_shards, write_config, write_model
from tests.support.oracle import reported_shards

EMBEDDING = "model.embed_tokens.weight"
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "n_routed_experts": 4,
    "moe_intermediate_size": 256,
    "vocab_size": 101,
}


def plan_tp(checkpoint, tp=2):
    return plan(checkpoint, "--layout", "tp", devices=f"{tp}xcpu")


def load_tp(checkpoint, mesh, devices, **how):
    return load(checkpoint, "--layout", "tp", f"--mesh={mesh}", devices=f"{devices}xcpu", **how)


def holders(report):
    """{name: {device: shape}}"""
    found = {}
    for (name, device), (_, shape, _) in reported_shards(report).items():
        found.setdefault(name, {})[device] = shape
    return found


def renamed(tensors, old, new):
    return [dataclasses.replace(t, name=t.name.replace(old, new)) for t in tensors]


def expert_tensors(layers):
    return [
        Tensor(f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight", "F32", (256, 256))
        for layer in range(layers)
        for expert in range(4)
        for part in ("gate", "up", "down")
    ]


def test_two_kv_heads_over_four_ranks(v1, tmp_path):
    whole = load_file(write_model(tmp_path) / "model.safetensors")
    devices = resident_shards(v1, tmp_path, dp=2, tp=4)
    for name in (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv"):
        heads = [head.tobytes() for head in np.split(whole[name], 2)]
        assert [heads.index(shards[name].tobytes()) for shards in devices] == [0, 0, 1, 1] * 2


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(8, 2, 3), (8, 2, 16), (6, 3, 2), (6, 2, 3)])
def test_heads_that_do_not_divide(tmp_path, heads, kv_heads, tp):
    config = LLAMA | {"hidden_size": 48, "num_attention_heads": heads}
    config["num_key_value_heads"] = kv_heads
    plan_tp(write_model(tmp_path, config, llama_tensors(config)), tp).refused("self_attn", "tp")


@pytest.mark.parametrize(
    ("settings", "stored", "stages"),
    [
        ({"tie_word_embeddings": True}, False, {0, 2}),
        ({"tie_word_embeddings": True}, True, {0}),
        ({"architectures": ["LlamaModel"]}, False, {0}),
        ({"model_type": "gemma2", "head_dim": 8}, False, {0, 2}),
    ],
)
def test_tied_heads(tmp_path, settings, stored, stages):
    write_model(tmp_path, LLAMA | settings, llama_tensors(head=stored))
    found = holders(load_tp(tmp_path, "pp=3", 3).report())
    assert set(found[EMBEDDING]) == stages
    assert set(found.get("lm_head.weight", [])) == ({2} if stored else set())
    assert set(found["model.norm.weight"]) == {2}


def test_a_tied_head_that_is_stored_in_place_of_the_embedding(tmp_path):
    tensors = [t for t in llama_tensors(head=True) if t.name != EMBEDDING]
    write_model(tmp_path, LLAMA | {"tie_word_embeddings": True}, tensors)
    assert set(holders(load_tp(tmp_path, "pp=3", 3).report())["lm_head.weight"]) == {0, 2}


@pytest.mark.parametrize(
    ("lost", "mention"),
    [
        ("layers.1.", "2 layers, but the checkpoint has 1"),
        ("layers.1.mlp.experts.3.", "4 experts, but 'model.layers.1' has 3"),
        ("layers.0.mlp.experts.2.down", "'model.layers.0.mlp.experts.2' has 2 of the weights"),
    ],
)
def test_a_checkpoint_that_lacks_what_its_config_promises(tmp_path, lost, mention):
    write_model(tmp_path, DEEPSEEK, [t for t in expert_tensors(2) if lost not in t.name])
    plan_tp(tmp_path).refused(mention)


@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], None])
@pytest.mark.parametrize(
    ("lost", "mention"),
    [
        ("lm_head", "'lm_head.weight'"),
        ("embed_tokens", "'embed_tokens.weight'"),
        ("model.norm", "'norm.weight'"),
        ("layers.1.input_layernorm", "'model.layers.1' lacks the input_layernorm"),
        ("layers.0.mlp", "'model.layers.0' lacks the mlp"),
        ("layers.1.self_attn", "'model.layers.1' lacks the attention"),
    ],
)
def test_a_causal_model_that_lacks_a_module(tmp_path, architectures, lost, mention):
    tensors = [t for t in llama_tensors() if lost not in t.name]
    write_model(tmp_path, LLAMA | {"architectures": architectures}, tensors)
    plan_tp(tmp_path).refused(mention)


@pytest.mark.parametrize(("lost", "mention"), [("o_proj", "'o_proj'"), ("mlp", "mlp or experts")])
def test_a_module_that_every_layer_lacks(tmp_path, lost, mention):
    tensors = [t for t in llama_tensors() if lost not in t.name]
    write_model(tmp_path, LLAMA | {"architectures": ["LlamaForCausalLM"]}, tensors)
    plan_tp(tmp_path).refused(mention)


def test_a_model_that_has_a_class_is_more_than_its_layers(tmp_path):
    config = DEEPSEEK | {"architectures": ["DeepseekV3ForCausalLM"], "tie_word_embeddings": True}
    plan_tp(write_model(tmp_path, config, expert_tensors(2))).refused("embed_tokens")


@pytest.mark.parametrize("architectures", [["LlamaForSequenceClassification"], None])
def test_a_classifier_needs_no_output_head(tmp_path, architectures):
    tensors = [*llama_tensors(head=False), Tensor("score.weight", "F32", (2, 64))]
    plan_tp(write_model(tmp_path, LLAMA | {"architectures": architectures}, tensors)).succeeded()


def test_block_quantised_weights_without_their_scales(tmp_path):
    quantised = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    tensors = [dataclasses.replace(t, dtype="F8_E4M3") for t in expert_tensors(2)]
    write_model(tmp_path, DEEPSEEK | quantised, tensors)
    plan_tp(tmp_path, 4).refused("weight_scale_inv", "lack it")


def test_a_model_saved_without_its_head_and_prefix(tmp_path):
    config = LLAMA | {"architectures": ["LlamaForCausalLM"]}  # As embedding models have it.
    write_model(tmp_path, config, renamed(llama_tensors(head=False), "model.", ""))
    found = holders(load_tp(tmp_path, "pp=2,tp=2", 4).report())
    assert found["layers.1.mlp.down_proj.weight"] == {2: [64, 48], 3: [64, 48]}
    assert found["embed_tokens.weight"] == {0: [51, 64], 1: [50, 64]}


def test_a_host_reads_only_its_own_experts_and_layers(tmp_path):
    tensors = expert_tensors(2)
    make_cached(write_model(tmp_path, DEEPSEEK, tensors))
    flags = ["--layout", "tp", "--mesh", "pp=2,ep=2,tp=2", "--strategy", "local"]
    report = load(tmp_path, *flags, devices="2xcpu", ranks=4).report()
    quarter = sum(t.size for t in tensors) // 4
    assert [int(host["storage_bytes"]) for host in report["hosts"]] == [quarter] * 4
    found = holders(report)
    assert set(found["model.layers.1.mlp.experts.1.up_proj.weight"]) == {4, 5}
    assert set(found["model.layers.0.mlp.experts.2.up_proj.weight"]) == {2, 3}


def test_multi_token_prediction_goes_to_the_last_stage(tmp_path):
    modules = {"embed_tokens": (101, 8), "shared_head.head": (101, 8), "eh_proj": (512, 1024)}
    extra = [Tensor(f"model.layers.2.{name}.weight", "F32", s) for name, s in modules.items()]
    write_model(tmp_path, DEEPSEEK, expert_tensors(3) + extra)
    result = load_tp(tmp_path, "pp=2,ep=2,tp=2", 8)
    found = holders(result.report())
    assert result.messages("warning") == []
    assert found["model.layers.2.mlp.experts.3.up_proj.weight"] == {6: [128, 256], 7: [128, 256]}
    vocabulary = {4: [51, 8], 5: [50, 8], 6: [51, 8], 7: [50, 8]}
    assert [found[t.name] for t in extra[:2]] == [vocabulary] * 2
    assert found[extra[2].name] == {device: [512, 1024] for device in range(4, 8)}

    write_config(tmp_path, DEEPSEEK | {"num_nextn_predict_layers": 0})
    plan_tp(tmp_path).refused("model.layers.2.")


def test_qwens_multi_token_prediction_goes_to_the_last_stage(tmp_path):
    config = DEEPSEEK | {"model_type": "qwen3_next", "num_experts": 4}
    extra = renamed(expert_tensors(1), "model.", "mtp.")
    extra.append(Tensor("mtp.fc.weight", "F32", (512, 1024)))
    result = load_tp(write_model(tmp_path, config, expert_tensors(2) + extra), "pp=2,ep=2,tp=2", 8)
    found = holders(result.report())
    assert result.messages("warning") == []
    assert found["mtp.layers.0.mlp.experts.3.up_proj.weight"] == {6: [128, 256], 7: [128, 256]}
    assert found["mtp.fc.weight"] == {device: [512, 1024] for device in range(4, 8)}


def test_linear_attention_keeps_the_values_of_a_key_head_together(tmp_path):
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 1}
    config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 8}
    tensors = [Tensor("model.layers.0.linear_attn.out_proj.weight", "F32", (64, 32))]
    plan_tp(write_model(tmp_path, config, tensors), 2).succeeded()
    plan_tp(tmp_path, 4).refused("out_proj", "sizes that work are 1, 2")


# Layers 1 and 3 have heads of 16, and layers 2 and 3 reuse the keys and values of the others.
GEMMA4 = LLAMA | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
}


def gemma4_tensors(lost=r"[23]\.self_attn\.[kv]"):
    def widened(t):
        if not re.search(r"[13]\.self_attn", t.name):
            return t
        rows, columns = t.shape
        return Tensor(t.name, "F32", (rows, 128) if "o_proj" in t.name else (2 * rows, columns))

    return [widened(t) for t in llama_tensors(GEMMA4) if not re.search(lost, t.name)]


def test_gemma4_may_store_the_keys_that_its_last_layers_do_not_use(tmp_path):
    write_model(tmp_path, GEMMA4, gemma4_tensors(lost="lm_head"))
    found = holders(load_tp(tmp_path, "tp=4", 4).report())
    shapes = [found[f"model.layers.{n}.self_attn.k_proj.weight"][3] for n in range(4)]
    assert shapes == [[8, 64], [16, 64]] * 2


@pytest.mark.parametrize(
    ("lost", "mention"),
    [(r"1\.self_attn\.v", "'v_proj'"), (r"3\.self_attn\.q", "'q_proj'"), (r"2\.mlp", "mlp")],
)
def test_a_layer_of_gemma4_that_lacks_a_module(tmp_path, lost, mention):
    plan_tp(write_model(tmp_path, GEMMA4, gemma4_tensors(lost))).refused(mention)


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ({"global_head_dim": 8}, "layers.1.self_attn"),
        ({"layer_types": None}, "no layer_types that lists its 4 layers"),
        ({"num_kv_shared_layers": 0}, "layers."),
        ({"num_hidden_layers": 257}, "more than 256"),
        ({"use_double_wide_mlp": True}, "intermediate_size as 192"),
        ({"attention_k_eq_v": 1}, "attention_k_eq_v as 1"),
        ({"per_layer_config": {"4": {}}}, "'4' in per_layer_config"),
        ({"per_layer_config": {"1 ": {}}}, "'1 ' in per_layer_config"),
        ({"per_layer_config": {"01": {"head_dim": 0}}}, "per_layer_config.01.head_dim as 0"),
        (
            {
                "num_hidden_layers": 9,
                "per_layer_config": {n: {"head_dim": n + 1} for n in range(9)},
            },
            "9 kinds of layer",
        ),
    ],
)
def test_bad_fields_of_gemma4(tmp_path, settings, mention):
    plan_tp(write_model(tmp_path, GEMMA4 | settings, gemma4_tensors())).refused(mention)


def test_fields_that_gemma3_omits_take_their_defaults(tmp_path):
    name = "language_model.model.layers.25.self_attn.k_proj.weight"
    tensors = [Tensor(name.replace("25", str(layer)), "BF16", (1024, 2)) for layer in range(26)]
    tensors.append(Tensor("vision_tower.patch", "U8", (2 * MIB,)))
    write_model(tmp_path, {"model_type": "gemma3", "text_config": {"hidden_size": 2}}, tensors)
    result = load_tp(tmp_path, "tp=8", 8)
    assert holders(result.report())[name] == {device: [256, 2] for device in range(8)}
    assert result.messages("warning") == []


def test_large_unknown_tensors_get_a_warning(tmp_path):
    large = ["model.layers.1.memory.weight", "value_head.weight"]
    unknown = [Tensor(name, "U8", (MIB + 1, 1)) for name in large]
    write_model(tmp_path, LLAMA, [*llama_tensors(), *unknown, Tensor("tiny", "U8", (MIB,))])
    result = load_tp(tmp_path, "pp=2,tp=2", 4)
    found = holders(result.report())
    assert [set(found[name]) for name in large] == [{2, 3}, {0, 1, 2, 3}]
    warnings = "\n".join(result.messages("warning"))
    assert all(name in warnings for name in large)
    assert "tiny" not in warnings


def test_the_emitted_layout_loads_the_same(tmp_path):
    config = LLAMA | DEEPSEEK | {"model_type": "qwen3_moe", "num_experts": 4}
    config["tie_word_embeddings"] = True
    write_model(tmp_path, config, llama_tensors(head=False) + expert_tensors(2))
    flags = ["--hosts", 1, "--devices", "2xcpu", "--layout", "tp", "--emit-layout"]
    rules = tmp_path / "rules.json"
    rules.write_text(weightlift("plan", tmp_path, *flags).succeeded().stdout)
    expected = reported_shards(load_tp(tmp_path, "pp=2,ep=2,tp=4", 16).report())
    (tmp_path / "config.json").unlink()
    result = load(tmp_path, "--layout", rules, "--mesh=pp=2,ep=2,tp=4", devices="16xcpu")
    assert reported_shards(result.report()) == expected
    assert result.messages("warning") == []


def test_the_config_is_found_beside_a_file_and_in_a_cache(tmp_path):
    snapshot = write_model(tmp_path / "snapshots/abc")
    for path in tmp_path, snapshot / "model.safetensors":
        assert plan_tp(path).report()["mesh"] == "tp=2"


def test_the_config_is_read_as_python_writes_it(tmp_path):
    odd = {
        "limits": [float("nan"), float("-inf"), 10**30],
        "note": 'a \\" NaN \\',
        "head_dim": None,
    }
    text = '{"num_attention_heads": 3, ' + json.dumps(odd | LLAMA)[1:]
    (write_model(tmp_path) / "config.json").write_text(text)
    plan_tp(tmp_path).succeeded()


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ({"model_type": "falcon"}, "unknown model_type 'falcon'"),
        ({"model_type": "decoder"}, "unknown model_type"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "gpt2"}, "layers"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config as 3"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"intermediate_size": None}, "no intermediate_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers as '2'"),
        ({"num_attention_heads": 0}, "num_attention_heads as 0"),
        ({"num_attention_heads": 128}, "out of range"),
        ({"num_key_value_heads": [2, 2]}, "num_key_value_heads as a list"),
        ({"head_dim": float("nan")}, "head_dim as 'NaN'"),
        ({"head_dim": 8.5}, "head_dim as 8.5"),
        ({"head_dim": 2**31}, "out of range"),
        ({"vocab_size": -1}, "vocab_size as -1"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings as 'no'"),
        ({"model_type": "deepseek_v3", "num_nextn_predict_layers": 10**9}, "more than 64"),
    ],
)
def test_bad_fields(tmp_path, settings, mention):
    plan_tp(write_model(tmp_path, LLAMA | settings)).refused(mention, "docs/layouts.md")


@pytest.mark.parametrize(
    ("text", "mention"),
    [(None, "missing"), ("", "JSON"), ('{"a": "\\', "JSON"), ("[]", "object")],
)
def test_bad_config_files(tmp_path, text, mention):
    config = write_model(tmp_path) / "config.json"
    config.unlink()
    if text is not None:
        config.write_text(text)
    plan_tp(tmp_path).refused(config, mention, "docs/layouts.md")


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"intermediate_size": 128}, "mlp"),
        ({"vocab_size": 100}, "embed_tokens"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_config_that_does_not_fit_the_tensors(tmp_path, settings, mention, tp):
    plan_tp(write_model(tmp_path, LLAMA | settings), tp).refused(mention)


@pytest.mark.parametrize(
    ("settings", "tp", "mention"),
    [
        ({"vocab_size": 100}, 2, "gives vocab_size as 100"),
        ({"intermediate_size": 128}, 2, "gives intermediate_size as 128"),
        ({}, 3, "the layout tp cannot split"),
    ],
)
def test_a_refusal_speaks_of_the_config_and_of_no_rule(tmp_path, settings, tp, mention):
    assert not re.search(
        r"rule \d", plan_tp(write_model(tmp_path, LLAMA | settings), tp).refused(mention)
    )


def test_a_flattened_save_is_called_that(tmp_path):
    flat = [dataclasses.replace(one, shape=(math.prod(one.shape),)) for one in llama_tensors()]
    plan_tp(write_model(tmp_path, LLAMA, flat)).refused("flattened FSDP save")


@pytest.mark.parametrize(
    ("old", "new", "mention"),
    [
        ("1.self_attn.q_proj.weight", "1.self_attn.q_proj.lora_A.weight", "lora_A"),
        ("embed_tokens.weight", "embed_tokens.scales", "embed_tokens.scales"),
        ("q_proj", "W_pack", "W_pack"),
        ("1.self_attn.q_proj", "1.self_attn.wq", "'model.layers.1' has 3 of the weights"),
        ("model.", "base_model.model.model.", "layers"),
    ],
)
def test_tensors_that_would_be_replicated_beside_split_ones(tmp_path, old, new, mention):
    write_model(tmp_path, LLAMA, renamed(llama_tensors(), old, new))
    plan_tp(tmp_path).refused(mention, "docs/layouts.md")


def fields_of(data, named=False):
    """The keys in a data file, without those that are names of its own choosing."""
    if isinstance(data, list):
        return {field for item in data for field in fields_of(item)}
    if not isinstance(data, dict):
        return set()
    maps = {"defaults", "values", "groups", "tensors", "bare", "accept", "when", "whole_if"}
    inner = [fields_of(value, not named and key in maps) for key, value in data.items()]
    return set().union([] if named else data, *inner)


def test_the_manual_covers_the_data_files():
    """This also catches a misspelt field, which would have no effect."""
    manual, folder = (ROOT / "docs/families.md").read_text(), ROOT / "loader/family"
    files = [file for file in folder.glob("*/*.json") if file.parent.name != "precision"]
    words = fields_of([json.loads(file.read_text()) for file in files])
    words |= {file.stem for kind in ("families", "formats") for file in folder.glob(f"{kind}/*")}
    assert {"llama", "awq", "whole_if"} <= words
    assert [word for word in words if f"`{word}`" not in manual] == []
