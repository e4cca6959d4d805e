"""Under the layout tp, each shard dequantises to its slice of the dequantised whole."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.checkpoints import Tensor, header, write_sparse
from tests.support.command import plan
from tests.support.families import (
    LLAMA,
    STORED_AS,
    linear_shapes,
    resident_shards,
    write_config,
    write_model,
)

CONFIG = LLAMA | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
LAYER = "model.layers.0"


def write_arrays(folder, config, arrays):
    names = {np.dtype(stored): name for name, stored in STORED_AS.items()}
    tensors = [Tensor(name, names[a.dtype], a.shape) for name, a in arrays.items()]
    data = b"".join(a.tobytes() for a in arrays.values())
    (folder / "model.safetensors").write_bytes(header(tensors) + data)
    return write_config(folder, config)


def unpack(words, bits):
    """The values along the last dimension, which is a stream of bits, the lowest first."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
    return stream.reshape(len(words), -1, bits) @ (1 << np.arange(bits))


def random_words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, np.int32)


class Fp8:
    def __init__(self, block):
        self.block = block
        self.config = {"quant_method": "fp8", "weight_block_size": block}

    def module(self, rng, *shape):
        values = rng.normal(size=shape).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        if not self.block:
            scale, input_scale = rng.random(2, np.float32)
            return {"weight": values, "weight_scale": scale, "input_scale": input_scale}
        blocks = [math.ceil(n / size) for n, size in zip(shape[-2:], self.block, strict=True)]
        return {"weight": values, "weight_scale_inv": rng.random((*shape[:-2], *blocks), "f")}

    def dequantise(self, weight, weight_scale_inv=None, weight_scale=None, input_scale=None):
        values = weight.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        if not self.block:
            return values * weight_scale * input_scale
        scales = weight_scale_inv.repeat(self.block[0], -2).repeat(self.block[1], -1)
        return values * scales[..., : values.shape[-2], : values.shape[-1]]


class Fp8Channels:
    def __init__(self, method, *ones):
        self.ones = ones
        self.config = {"quant_method": method}

    def module(self, rng, outputs, inputs):
        scales = rng.random((outputs, *self.ones), np.float32)
        return {"weight": Fp8(None).module(rng, outputs, inputs)["weight"], "weight_scale": scales}

    def dequantise(self, weight, weight_scale):
        assert len(weight_scale) == len(weight)
        return weight.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * weight_scale.reshape(-1, 1)


def compressed(*groups, **settings):
    """The config of compressed-tensors, with groups that change these settings of W4A16."""
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    return settings | {
        "quant_method": "compressed-tensors",
        "config_groups": {f"g{i}": {"weights": weights | own} for i, own in enumerate(groups)},
    }


class CompressedReordered:
    """W4A16 whose groups are not ranges of inputs."""

    config = compressed({"actorder": "group"}, format="pack-quantized")

    def module(self, rng, outputs, inputs):
        return {
            "weight_packed": random_words(rng, outputs, inputs // 8),
            "weight_scale": rng.random((outputs, inputs // 128), np.float32),
            "weight_g_idx": rng.permutation(np.arange(inputs, dtype=np.int32) // 128),
        }

    def dequantise(self, weight_packed, weight_scale, weight_g_idx):
        return (unpack(weight_packed, 4) - 8) * weight_scale[:, weight_g_idx]


class Awq:
    def __init__(self, group):
        self.group = group
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}

    def module(self, rng, outputs, inputs):
        groups = max(1, inputs // self.group)
        return {
            "qweight": random_words(rng, inputs, outputs // 8),
            "qzeros": random_words(rng, groups, outputs // 8),
            "scales": rng.random((groups, outputs)).astype(np.float16),
        }

    def dequantise(self, qweight, qzeros, scales):
        def columns(words):
            return (
                unpack(words, 4).reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].reshape(len(words), -1)
            )

        assert len(scales) == len(qzeros) == max(1, len(qweight) // self.group)
        group = np.arange(len(qweight)) // (len(qweight) // len(scales))
        return ((columns(qweight) - columns(qzeros)[group]) * scales[group]).T


class Gptq:
    def __init__(self, bits, group, desc_act=False):
        self.bits, self.group, self.desc_act = bits, group, desc_act
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group}
        self.config |= {"desc_act": desc_act, "dynamic": {"-:lm_head": {}}}

    def module(self, rng, outputs, inputs):
        groups = max(1, inputs // self.group)
        g_idx = np.arange(inputs, dtype=np.int32) // (inputs // groups)
        return {
            "qweight": random_words(rng, inputs * self.bits // 32, outputs),
            "qzeros": random_words(rng, groups, outputs * self.bits // 32),
            "scales": rng.random((groups, outputs)).astype(np.float16),
            "g_idx": rng.permutation(g_idx) if self.desc_act else g_idx,
        }

    def dequantise(self, qweight, qzeros, scales, g_idx):
        group = g_idx if self.desc_act else g_idx - g_idx[0]
        zeros = unpack(qzeros, self.bits) + 1
        return ((unpack(qweight.T, self.bits).T - zeros[group]) * scales[group]).T


FORMATS = {
    "fp8 blocks": Fp8([32, 16]),
    "fp8 tensors": Fp8(None),
    "fp8 channels": Fp8Channels("fp8"),
    "fp8 columns": Fp8Channels("fp8", 1),
    "fbgemm": Fp8Channels("fbgemm_fp8", 1),
    "compressed reordered": CompressedReordered(),
    "awq": Awq(32),
    "awq one group": Awq(-1),
    **{f"gptq {bits} bits": Gptq(bits, 32) for bits in (2, 3, 4, 8)},
    "gptq one group": Gptq(4, -1),
    # No rank's inputs are a whole number of groups, which matters only where groups are ranges.
    "gptq reordered": Gptq(4, 128, desc_act=True),
}


def tensors_of(arrays, module):
    prefix = f"{module}."
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def write_quantised(folder, form, shapes, config=CONFIG, **others):
    rng = np.random.default_rng(0)
    arrays = {
        f"{LAYER}.{module}.{part}": array
        for module, shape in shapes.items()
        for part, array in form.module(rng, *shape).items()
    }
    write_arrays(folder, config | {"quantization_config": form.config}, arrays | others)
    return arrays


def slice_of(whole, module, rank, tp):
    if module.endswith(("k_proj", "v_proj")):
        return np.split(whole, 2)[rank * 2 // tp]
    return np.split(whole, tp, int(module.endswith(("o_proj", "down_proj"))))[rank]


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_dequantised_shards(v1, tmp_path, form, tp):
    head = np.arange(101 * 256, dtype=np.float32).reshape(101, 256)
    arrays = write_quantised(tmp_path, form, linear_shapes(CONFIG), **{"lm_head.weight": head})
    devices = resident_shards(v1, tmp_path, tp=tp)
    for module in (f"{LAYER}.{name}" for name in linear_shapes(CONFIG)):
        whole = form.dequantise(**tensors_of(arrays, module))
        for rank, shards in enumerate(devices):
            shard = form.dequantise(**tensors_of(shards, module))
            np.testing.assert_array_equal(shard, slice_of(whole, module, rank, tp), module)
    # A module that is left unquantised may still split unevenly.
    np.testing.assert_array_equal(np.concatenate([d["lm_head.weight"] for d in devices]), head)


@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 channels", "awq", "gptq 3 bits"])
def test_fused_modules(v1, tmp_path, name):
    form = FORMATS[name]
    shapes = {"self_attn.qkv_proj": (256 + 2 * 64, 256), "mlp.gate_up_proj": (2 * 384, 256)}
    arrays = write_quantised(tmp_path, form, shapes, CONFIG | {"model_type": "phi3"})
    modules = [f"{LAYER}.{module}" for module in shapes]
    qkv, gate_up = (form.dequantise(**tensors_of(arrays, module)) for module in modules)
    parts = [
        dict(zip(["q_proj", "k_proj", "v_proj"], np.split(qkv, [256, 320]), strict=True)),
        dict(zip(["gate_proj", "up_proj"], np.split(gate_up, 2), strict=True)),
    ]
    for rank, shards in enumerate(resident_shards(v1, tmp_path, tp=4)):
        for module, wholes in zip(modules, parts, strict=True):
            expected = np.concatenate([slice_of(w, part, rank, 4) for part, w in wholes.items()])
            np.testing.assert_array_equal(form.dequantise(**tensors_of(shards, module)), expected)


def test_gpt2_packs_its_matrices_as_other_families_do(v1, tmp_path):
    form, module = Gptq(4, 32), "h.0.mlp.c_proj"
    parts = form.module(np.random.default_rng(0), 64, 256)
    config = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "quantization_config": form.config}
    write_arrays(tmp_path, config, {f"{module}.{part}": a for part, a in parts.items()})
    shards = [form.dequantise(**tensors_of(d, module)) for d in resident_shards(v1, tmp_path, tp=2)]
    np.testing.assert_array_equal(np.concatenate(shards, 1), form.dequantise(**parts))


def test_stacked_experts(v1, tmp_path):
    form, name = FORMATS["fp8 blocks"], f"{LAYER}.mlp.experts.gate_up_proj"
    values, scales = form.module(np.random.default_rng(0), 4, 2 * 384, 256).values()
    config = CONFIG | {"model_type": "mixtral", "num_local_experts": 4}
    config["quantization_config"] = form.config
    write_arrays(tmp_path, config, {name: values, f"{name}_scale_inv": scales})
    whole = form.dequantise(values, scales).reshape(2, 2, 2, 2, 192, 256)
    for device, shards in enumerate(resident_shards(v1, tmp_path, ep=2, tp=2)):
        expected = whole[device // 2, :, :, device % 2].reshape(2, 384, 256)
        shard = form.dequantise(shards[name], shards[f"{name}_scale_inv"])
        np.testing.assert_array_equal(shard, expected)


def test_attention_scales(v1, tmp_path):
    """Those for each head go with their heads, and single ones go to every rank."""
    rng = np.random.default_rng(0)
    shapes = {"q_scale": (8, 1, 1), "k_scale": (2, 1, 1), "v_scale": (), "prob_scale": (1,)}
    shapes |= {"k_proj.k_scale": (), "q_proj.q_scale": (1,)}
    scales = {f"{LAYER}.self_attn.{name}": rng.random(s, "f") for name, s in shapes.items()}
    write_quantised(tmp_path, FORMATS["fp8 channels"], linear_shapes(CONFIG), **scales)
    for rank, shards in enumerate(resident_shards(v1, tmp_path, tp=4)):
        heads = {8: [2 * rank, 2 * rank + 1], 2: [rank // 2], 1: ...}
        for name, whole in scales.items():
            np.testing.assert_array_equal(shards[name], whole[heads[whole.size]], name, strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "mention"),
    [
        ("self_attn.k_scale", (3, 1, 1), "num_key_value_heads as 2"),
        ("self_attn.k_scale", (2, 32), "not one scale"),
        ("mlp.down_proj.weight_scale", (1, 384), "not one scale"),
        ("mlp.up_proj.weight_scale", (3, 1), "intermediate_size as 384"),
    ],
)
def test_scales_of_other_shapes(tmp_path, name, shape, mention):
    scale = {f"{LAYER}.{name}": np.ones(shape, "f")}
    write_quantised(tmp_path, FORMATS["fp8 channels"], linear_shapes(CONFIG), **scale)
    plan(tmp_path, "--layout", "tp", devices="2xcpu").refused(name, mention)


def write_mxfp4(folder, parts):
    """The experts of one layer, with the widths of gpt-oss."""
    shapes = {"gate_up_proj_blocks": (2, 5760, 1, 16), "gate_up_proj_scales": (2, 5760, 1)}
    shapes |= {"down_proj_blocks": (2, 32, 90, 16), "down_proj_scales": (2, 32, 90)}
    tensors = [Tensor(f"{LAYER}.mlp.experts.{name}", "U8", s) for name, s in shapes.items()]
    config = {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 2}
    config |= {"intermediate_size": 2880, "quantization_config": {"quant_method": "mxfp4"}}
    return write_model(folder, config, [t for t in tensors if t.name.endswith(parts)])


def test_90_blocks_of_mxfp4_over_8_ranks(v1, tmp_path):
    devices = resident_shards(v1, write_mxfp4(tmp_path, ("blocks", "scales")), tp=8)
    for shards, blocks in zip(devices, [12] * 7 + [6], strict=True):
        assert shards[f"{LAYER}.mlp.experts.down_proj_blocks"].shape == (2, 32, blocks, 16)
        assert shards[f"{LAYER}.mlp.experts.gate_up_proj_scales"].shape == (2, 64 * blocks, 1)


def test_mxfp4_without_its_scales(tmp_path):
    write_mxfp4(tmp_path, "blocks")
    plan(tmp_path, "--layout", "tp", devices="2xcpu").refused("'_scales'", "lack it")


def test_18432_rows_over_32_ranks_cut_through_blocks(tmp_path):
    module = f"{LAYER}.mlp.gate_proj"
    tensors = [
        Tensor(f"{module}.weight", "F8_E4M3", (18432, 7168)),
        Tensor(f"{module}.weight_scale_inv", "F32", (144, 56)),
    ]
    write_sparse(tmp_path / "model.safetensors", tensors)
    config = {"model_type": "deepseek_v3", "intermediate_size": 18432, "num_hidden_layers": 1}
    write_config(tmp_path, config | {"quantization_config": Fp8([128, 128]).config})
    plan(tmp_path, "--layout", "tp", devices="16xcpu").succeeded()
    plan(tmp_path, "--layout", "tp", devices="32xcpu").refused(module, 128, "1, 2, 3, 4, 6, 8, 9")


@pytest.mark.parametrize(
    "form", [Fp8([32, 128]), Awq(128), Gptq(4, 128)], ids=["fp8", "awq", "gptq"]
)
def test_a_cut_through_a_group_is_refused(tmp_path, form):
    write_quantised(tmp_path, form, {"mlp.down_proj": (256, 384)})
    plan(tmp_path, "--layout", "tp", devices="3xcpu").succeeded()
    plan(tmp_path, "--layout", "tp", devices="2xcpu").refused("down_proj", 128)


def test_a_cut_through_three_packed_words_is_refused(tmp_path):
    write_quantised(tmp_path, Gptq(3, -1), {"mlp.down_proj": (256, 384)})
    plan(tmp_path, "--layout", "tp", devices="12xcpu").succeeded()
    plan(tmp_path, "--layout", "tp", devices="8xcpu").refused("qweight")


@pytest.mark.parametrize(
    ("name", "settings", "mentions"),
    [
        ("awq", None, ["no quantization_config", "qweight"]),
        ("fp8 blocks", None, ["no quantization_config", "F8_E4M3"]),
        ("awq", {"quant_method": "bitsandbytes"}, ["'bitsandbytes'", "awq, compressed-tensors"]),
        ("awq", {"quant_method": None}, ["no quant_method"]),
        ("awq", {"version": "gemv"}, ["version", "'gemv'"]),
        ("awq", {"group_size": 0}, ["quantization_config.group_size"]),
        ("gptq 4 bits", {"quant_method": "awq"}, ["g_idx"]),
        ("gptq 4 bits", {"bits": 5}, ["bits", "2, 3, 4, 8"]),
        ("gptq 4 bits", {"bits": None}, ["no quantization_config.bits"]),
        ("gptq 4 bits", {"desc_act": "true"}, ["desc_act"]),
        ("gptq 4 bits", {"checkpoint_format": "marlin"}, ["'marlin'"]),
        ("gptq 4 bits", {"dynamic": {"+:.*mlp.*": {"desc_act": True}}}, ["dynamic"]),
        ("fp8 blocks", {"weight_block_size": None}, ["weight_scale_inv", "not one scale"]),
        ("fp8 blocks", {"weight_block_size": [32]}, ["weight_block_size.1"]),
        ("compressed reordered", {"format": "marlin-24"}, ["format", "'marlin-24'"]),
        ("compressed reordered", compressed({"num_bits": 3}), ["g0.weights.num_bits as 3"]),
        ("compressed reordered", compressed({}), ["weight_g_idx"]),
        ("compressed reordered", compressed({"strategy": "channel"}), ["not one scale"]),
        ("compressed reordered", compressed({}, {"group_size": 64}), ["group_size", "g1.weights"]),
        ("compressed reordered", compressed({"actorder": "group", "type": "float"}), ["I32"]),
        ("compressed reordered", compressed({"actorder": "group", "num_bits": 8}), ["shape"]),
        ("compressed reordered", compressed(), ["weight_", "unknown tensor"]),
        ("compressed reordered", {"sparsity_config": {"format": "sparse-bitmask"}}, ["sparsity"]),
        ("compressed reordered", {"transform_config": {"config_groups": {}}}, ["transform_config"]),
    ],
)
def test_settings_that_leave_the_split_open(tmp_path, name, settings, mentions):
    write_quantised(tmp_path, FORMATS[name], linear_shapes(CONFIG))
    write_config(
        tmp_path, CONFIG | {"quantization_config": settings and FORMATS[name].config | settings}
    )
    plan(tmp_path, "--layout", "tp", devices="2xcpu").refused(*mentions, "docs/layouts.md")


@pytest.mark.parametrize("settings", [{"bits": 8}, {"group_size": 64}])
def test_settings_that_do_not_fit_the_tensors(tmp_path, settings):
    form = FORMATS["gptq 4 bits"]
    write_quantised(tmp_path, form, linear_shapes(CONFIG))
    write_config(tmp_path, CONFIG | {"quantization_config": form.config | settings})
    plan(tmp_path, "--layout", "tp", devices="2xcpu").refused(LAYER, "quantization_config")
