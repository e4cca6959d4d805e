"""Rewrites a tiny dense model's folder in a quantised format, with random values."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

GROUP = 64


def _packed(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def _fp8(weight):
    return weight.to(torch.float8_e4m3fn)


def _compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }


_CHANNELS = {"num_bits": 8, "strategy": "channel", "symmetric": True}
_TOKENS = {"num_bits": 8, "strategy": "token", "symmetric": True, "dynamic": True}

# Each format's quantization_config, and the tensors that stand for a weight of [outputs, inputs].
FORMATS = {
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda w, o, i: {
            "weight": _fp8(w),
            "weight_scale": torch.rand(()),
            "input_scale": torch.rand(()),
        },
    ),
    "fp8-blocks": (
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [GROUP, GROUP],
        },
        lambda w, o, i: {"weight": _fp8(w), "weight_scale_inv": torch.rand(o // GROUP, i // GROUP)},
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True},
        lambda w, o, i: {
            "qweight": _packed(i // 8, o),
            "qzeros": _packed(i // GROUP, o // 8),
            "scales": torch.rand(i // GROUP, o).half(),
            "g_idx": (torch.arange(i) // GROUP).int(),
        },
    ),
    "awq": (
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
            "version": "gemm",
        },
        lambda w, o, i: {
            "qweight": _packed(i, o // 8),
            "qzeros": _packed(i // GROUP, o // 8),
            "scales": torch.rand(i // GROUP, o).half(),
        },
    ),
    "compressed-int8": (
        _compressed("int-quantized", _CHANNELS | {"type": "int"}, _TOKENS | {"type": "int"}),
        lambda w, o, i: {"weight": (w * 100).char(), "weight_scale": torch.rand(o, 1)},
    ),
    "compressed-fp8": (
        _compressed("float-quantized", _CHANNELS | {"type": "float"}, _TOKENS | {"type": "float"}),
        lambda w, o, i: {"weight": _fp8(w), "weight_scale": torch.rand(o, 1)},
    ),
    "compressed-int4": (
        _compressed(
            "pack-quantized",
            {
                "num_bits": 4,
                "type": "int",
                "strategy": "group",
                "group_size": GROUP,
                "symmetric": True,
            },
        ),
        lambda w, o, i: {
            "weight_packed": _packed(o, i // 8),
            "weight_scale": torch.rand(o, i // GROUP).bfloat16(),
            "weight_shape": torch.tensor([o, i]),
        },
    ),
}


def quantise(folder, name):
    settings, tensors_for = FORMATS[name]
    folder, state = Path(folder), {}
    for path in sorted(folder.glob("*.safetensors")):
        for key, weight in load_file(path).items():
            parts = tensors_for(weight, *weight.shape) if key.endswith("_proj.weight") else {}
            state |= {
                key.removesuffix("weight") + part: value for part, value in parts.items()
            } or {key: weight.clone()}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
