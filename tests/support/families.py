"""Checkpoints with a config.json, and the bytes that the layout tp leaves on each device."""

import json
import math
import os
import re
from types import SimpleNamespace

import numpy as np

from tests.support.attach import Wire
from tests.support.checkpoints import Tensor, write_folder
from tests.support.command import read_until, started
from tests.support.oracle import mesh_flag

# BF16 and FP8 are left as their bits.
STORED_AS = {"F32": "<f4", "F16": "<f2", "I32": "<i4", "BF16": "<u2", "F8_E4M3": "u1"}
READ_AS = STORED_AS | {"U8": "u1", "I8": "i1", "I64": "<i8"}

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 101,
}


def linear_shapes(config):
    """[outputs, inputs] of the linear modules in one of Llama's layers."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }


def llama_tensors(config=LLAMA, head=True):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens": table, "model.norm": table[1:]}
    shapes |= {"lm_head": table} if head else {}
    for layer in range(config["num_hidden_layers"]):
        modules = linear_shapes(config) | {"input_layernorm": table[1:]}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in modules.items()}
    return [Tensor(f"{name}.weight", "F32", shape) for name, shape in shapes.items()]


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_model(folder, config=LLAMA, tensors=None):
    return write_config(write_folder(folder, tensors or llama_tensors()), config)


def read_device(v1, socket, device):
    with Wire(v1, SimpleNamespace(socket=socket)) as wire:
        response, fds = wire.attach(name="model", local_device=device)
        assert not response.HasField("error"), response.error
        memory = b"".join(
            os.pread(fd, size, 0) for fd, size in zip(fds, response.buffers, strict=True)
        )
    shards = {}
    for shard in response.shards:
        form = response.forms[shard.form]
        values = np.frombuffer(memory, READ_AS[form.dtype], math.prod(form.shape), shard.offset)
        shards[shard.name] = values.reshape(form.shape).copy()
    return shards


def resident_shards(v1, checkpoint, **mesh):
    """For each device, its arrays by name, read from its memory. The load must give no warning."""
    devices = math.prod(mesh.values())
    command = ["weightlift", "load", checkpoint, "--layout", "tp", "--name", "model"]
    command += [mesh_flag(mesh), "--devices", f"{devices}xcpu"]
    command += ["--", "sh", "-c", 'echo "$WEIGHTLIFT_SOCKET"; exec sleep infinity']
    with started(command) as process:
        try:
            socket = read_until(process.popen.stdout.fileno(), re.compile("\n")).strip()
        except AssertionError as error:
            raise AssertionError(str(process.finish())) from error
        shards = [read_device(v1, socket, device) for device in range(devices)]
        process.popen.terminate()
        assert process.finish().messages("warning") == []
    return shards
