"""Under the layout tp, a format's own library turns the shards into those of the whole model."""

import json

import pytest

from tests.support.families import LLAMA, resident_shards, write_config

pytestmark = pytest.mark.slow  # Importing transformers takes long.

DENSE = LLAMA | {"hidden_size": 128, "intermediate_size": 256}

# The preset of compressed-tensors, changes that fit its weights to this model, and its format.
SCHEMES = {
    "fp8 tensors": ("FP8", {}, "float-quantized"),
    "fp8 channels": ("FP8_DYNAMIC", {}, "float-quantized"),
    "fp8 blocks": ("FP8_BLOCK", {"block_structure": [16, 32]}, "float-quantized"),
    "int8": ("W8A8", {}, "int-quantized"),
    "w4a16": ("W4A16", {"group_size": 32}, "pack-quantized"),
    "w4a16 zero points": ("W4A16_ASYM", {"group_size": 32}, "pack-quantized"),
    "w4a16 channels": ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}, "pack-quantized"),
    "w8a16": ("W8A16", {"group_size": 32, "strategy": "group"}, "pack-quantized"),
    "nvfp4": ("NVFP4", {}, "nvfp4-pack-quantized"),
    "mxfp4": ("MXFP4A16", {}, "mxfp4-pack-quantized"),
}


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch


def random_model(torch, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.parallel_forward import randomised

    torch.manual_seed(0)
    return randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))


def calibrate(linear):
    """Gives a module the scales that span its weights, as an observer of min and max would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, overall = linear.weight, None
    rows, columns = (*linear.weight_scale.shape, 1)[:2]
    tiles = weight.view(rows, len(weight) // rows, columns, -1)
    for name, tensor in linear.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            tensor.uniform_(1, 2)
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), linear.quantization_scheme.weights, overall
    )
    linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
    linear.weight_zero_point.copy_(zero.view_as(linear.weight_scale))


def save_compressed(model, folder, preset, changes):
    from compressed_tensors import ModelCompressor, quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return scheme


def decompressed(torch, tensors, scheme, form):
    from compressed_tensors import BaseCompressor

    plain = {name: t for name, t in tensors.items() if name.endswith(".weight")}
    for module in (n.removesuffix("weight_scale") for n in tensors if n.endswith(".weight_scale")):
        parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
        if "weight_shape" in parts:  # A shard has that of the whole weight.
            rows, words = parts["weight_packed"].shape
            parts["weight_shape"] = torch.tensor([rows, words * 32 // scheme.weights.num_bits])
        parts = BaseCompressor.get_value_from_registry(form).decompress(parts, scheme)
        plain[f"{module}weight"] = parts["weight"].float()
    return plain


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(torch, v1, tmp_path, name):
    from safetensors.torch import load_file

    from tests.support.parallel_forward import assert_same_logits

    preset, changes, form = SCHEMES[name]
    scheme = save_compressed(random_model(torch, DENSE), tmp_path, preset, changes)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format"] == form

    stored = load_file(tmp_path / "model.safetensors")
    whole, model = decompressed(torch, stored, scheme, form), random_model(torch, DENSE)
    for key, original in model.state_dict().items():
        assert (whole[key] - original).norm() < 0.2 * original.norm()
    model.load_state_dict(whole)

    devices = []
    for shards in resident_shards(v1, tmp_path, tp=4):
        tensors = {key: torch.from_numpy(a).view(stored[key].dtype) for key, a in shards.items()}
        plain = decompressed(torch, tensors, scheme, form)
        devices.append({key: tensor.numpy() for key, tensor in plain.items()})
    assert_same_logits(model, devices, tp=4)


@pytest.mark.parametrize("mesh", [{"tp": 4}, {"pp": 2, "ep": 2, "tp": 2}], ids=str)
def test_gpt_oss_in_mxfp4(torch, v1, tmp_path, mesh):
    """The values are random, since transformers quantises to this format only with GPU kernels."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM, Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from tests.support.parallel_forward import assert_same_logits

    # Seven blocks, which neither mesh divides evenly.
    config = LLAMA | {"model_type": "gpt_oss", "intermediate_size": 7 * 32, "head_dim": 16}
    config |= {"num_local_experts": 3, "num_experts_per_tok": 3}
    random_model(torch, config).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    packed = [name for name in tensors if name.endswith("_proj")]
    for name in packed:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    write_config(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}})
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager"
    )

    devices = resident_shards(v1, tmp_path, **mesh)
    for shards in devices:
        for name in (name for name in packed if f"{name}_blocks" in shards):
            parts = (torch.from_numpy(shards[f"{name}_{part}"]) for part in ("blocks", "scales"))
            shards[name] = convert_moe_packed_tensors(*parts).float().numpy()
    assert_same_logits(model.float(), devices, **mesh)
