"""Compares --load-format weightlift with SGLang's default loader at tp 2, for some model types.

With no GPU, the official wheel builds and loads models, but cannot run them.
"""

import argparse
import sys
import tempfile
from unittest import mock

import torch

from tests.sweeps import engines, tiny_models

SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "SGLANG_HOST_IP": "127.0.0.1"}
CASES = ["llama", "qwen2", "qwen3", "mistral", "gpt2", "phi3", "qwen3_moe", "mixtral"]


def start(rank, ranks, store, scratch):
    from sglang.srt import distributed, runtime_context
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    # Without CUDA, some layers look up kernels of vLLM's, which loading never calls.
    sys.modules["vllm._custom_ops"] = mock.Mock()
    load_plugins()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    folder = tempfile.mkdtemp(dir=scratch)
    tiny_models.save("llama", folder)
    flags = ["--model-path", folder, "--device", "cpu", "--tp-size", str(ranks)]
    arguments = ServerArgs.from_cli_args(parser.parse_args([*flags, "--load-format", "weightlift"]))
    own = runtime_context.SpawnRanks(world_rank=rank)
    runtime_context.publish(arguments, role="scheduler", ranks=own)
    distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
    with mock.patch("sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"):
        distributed.initialize_model_parallel()
    initialize_dp_attention(server_args=arguments)


def all_cases():
    return CASES


def write(model_type, _variation, folder):
    tiny_models.save(model_type, folder)


def load(folder, load_format, _variation):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import get_model_loader

    config = ModelConfig(str(folder), dtype="bfloat16")
    loader = get_model_loader(LoadConfig(load_format=load_format), config)
    torch.use_deterministic_algorithms(True)  # Then padding, which is never written, is the same.
    model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))
    return dict(model.named_parameters()), loader


if __name__ == "__main__":
    sys.exit(
        engines.sweep(engines.Engine(SETTINGS, start, all_cases, write, load), "sglang", __doc__)
    )
