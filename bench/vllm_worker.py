"""A worker of vLLM with no GPU. The official wheel builds and loads models, but cannot run them."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # If it is unset, vLLM asks for triton-cpu.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_HOST_IP": "127.0.0.1",
}
# Constructors look these kernels up, and loading never calls them.
_KERNELS = [
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "mul_and_silu",
]


def _repack(weight: torch.Tensor, out: torch.Tensor, isa: str) -> None:
    out.copy_(weight.mT.reshape(out.shape))


def start(rank: int, ranks: int, store: str, scratch: str) -> None:
    os.environ["VLLM_CACHE_ROOT"] = scratch

    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in _KERNELS:
        torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor x) -> ()")
    # This one repacks experts after each load. Any permutation shows whether that has been done.
    torch.library.define("_C::prepack_moe_weight", "(Tensor weight, Tensor(a!) out, str isa) -> ()")
    torch.library.impl("_C::prepack_moe_weight", "cpu", _repack)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")


def configure(path: str | Path, load_format: str, **options: Any) -> Any:
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs

    # Else vLLM starts a process to look at each class, which takes many seconds.
    for name in json.loads(Path(path, "config.json").read_text())["architectures"]:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    usual = {
        "dtype": "bfloat16",
        "max_model_len": 128,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "use_tqdm_on_load": False,
    }
    arguments = EngineArgs(
        model=str(path),
        load_format=load_format,
        distributed_executor_backend="mp",
        **usual | options,
    )
    return arguments.create_engine_config()


@contextlib.contextmanager
def loader_of(config: Any) -> Iterator[Any]:
    """Within, models are built as that config says."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    parallel = config.parallel_config
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        torch.manual_seed(0)
        yield get_model_loader(config.load_config)


def zeroed(model: Any) -> Any:
    """Padding is never written, and a sleep frees the weights."""
    for parameter in model.parameters():
        parameter.data.zero_()
    return model
