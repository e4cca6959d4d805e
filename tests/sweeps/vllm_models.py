"""Compares --load-format weightlift with vLLM's default loader on two ranks, for each architecture.

A case is a model type of transformers. It runs at tp 2, and may be followed by a variation:

    :pp, :ep      pipeline parallelism instead, or expert parallelism too
    :reload       reloads into zeroed weights
    :update       takes two versions from a trainer under FSDP2, by the weight-transfer backend
    :pieces       the same from a source that declares its own placements
    :path         takes the weights from the option `path`
    :draft        loads as a draft model, on the last of two stages
    :secondary    has its head in a second checkpoint
    :incomplete   lacks a weight, which vLLM must notice
    :fp8          or another quantised format
"""

import copy
import shutil
import sys

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import weightlift
from bench import vllm_worker
from tests.sweeps import engines, quantised, tiny_models, vllm_updates
from tests.sweeps.engines import RANKS

PARALLELISM = {
    "pp": {"tensor_parallel_size": 1, "pipeline_parallel_size": RANKS},
    "draft": {"tensor_parallel_size": 1, "pipeline_parallel_size": RANKS},
    "ep": {"enable_expert_parallel": True},
}
VARIED = [
    *(f"{name}:pp" for name in ["llama", "gpt2", "gemma2", "qwen3_moe", "mixtral", "gpt_neox"]),
    *(f"{name}:ep" for name in ["qwen3_moe", "mixtral", "qwen2_moe", "olmoe"]),
    *(f"{name}:reload" for name in ["llama", "qwen3"]),
    *(f"{name}:update" for name in ["llama", "gpt2", "qwen3_moe", "mixtral"]),
    *(f"llama:{variation}" for variation in ["pieces", "path", "draft", "secondary", "incomplete"]),
    *(f"{name}:{form}" for name in ["llama", "qwen3_moe"] for form in quantised.FORMATS),
]


def all_cases():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import ModelRegistry

    known = ModelRegistry.get_supported_archs()
    return [
        name for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind in known
    ] + VARIED


def write(model_type, variation, folder):
    tiny_models.save(model_type, folder)
    if variation in quantised.FORMATS:
        quantised.quantise(folder, variation)
    if variation == "path":
        (folder / "bare").mkdir()
        shutil.copy(folder / "config.json", folder / "bare")
    if variation in ("secondary", "incomplete"):
        state = weightlift.load(folder)
        for path in folder.glob("*.safetensors*"):
            path.unlink()
        (folder / "more").mkdir()
        key = "lm_head.weight" if variation == "secondary" else "model.norm.weight"
        save_file({"weight": state.pop(key).clone()}, folder / "more/model.safetensors")
        save_file({name: one.clone() for name, one in state.items()}, folder / "model.safetensors")


def load(folder, load_format, variation):
    """The model's tensors, and the loader."""
    options = {"tensor_parallel_size": RANKS} | PARALLELISM.get(variation, {})
    if (variation, load_format) == ("path", "weightlift"):
        options["model_loader_extra_config"] = {"path": str(folder), "staging_bytes": "1M"}
        folder = folder / "bare"
    config = vllm_worker.configure(folder, load_format, **options)
    model_config = copy.copy(config.model_config) if variation == "draft" else config.model_config
    with vllm_worker.loader_of(config) as loader:
        if variation in ("update", "pieces"):
            return vllm_updates.updated(folder, config, loader, variation), loader
        if variation == "reload":
            model = vllm_worker.zeroed(loader.load_model(config, model_config))
            loader.reload_model(config, model_config, model)
            return dict(model.named_parameters()), loader
        model = vllm_worker.zeroed(loader.create_model(config, model_config))
        if variation == "secondary":
            model.secondary_weights = [loader.Source(str(folder), None, "more", "lm_head.")]
        if variation == "draft" and dist.get_rank() == 0:
            return {}, loader
        if variation == "incomplete":
            try:
                loader.load_weights(model, model_config)
            except ValueError as error:
                return {"refused": torch.tensor(["model.norm.weight" in str(error)])}, loader
        loader.load_weights(model, model_config)
    return dict(model.named_parameters()), loader


if __name__ == "__main__":
    engine = engines.Engine(vllm_worker.SETTINGS, vllm_worker.start, all_cases, write, load)
    sys.exit(engines.sweep(engine, "vllm", __doc__))
