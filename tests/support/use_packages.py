"""Imports packages in the order given and puts each to work, then all of them once more.

Usage: use_packages.py CHECKPOINT COORDINATOR PACKAGE[:global]...

Prints as JSON what weightlift did. It runs on Python 3.10, and needs nothing of the tests.
"""

import ctypes
import hashlib
import json
import os
import sys
from pathlib import Path

checkpoint, coordinator, *order = sys.argv[1:]
results = []


def use_weightlift():
    import weightlift

    arrays = weightlift.load(checkpoint, framework="numpy")
    client = weightlift.Client(coordinator)
    client.load(checkpoint, name="remote", hosts=1)
    models = [model["name"] for model in client.status()["models"]]
    client.unload("remote")
    try:
        weightlift.load(checkpoint + "/absent", framework="numpy")
    except FileNotFoundError as error:
        refusal = str(error)
    mapped = {
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    }
    results.append(
        {
            "digests": {
                name: hashlib.sha256(a.tobytes()).hexdigest() for name, a in arrays.items()
            },
            "models": models,
            "refusal": refusal,
            "files": [
                path for path in mapped if "libweightlift-" in path or "_engine.abi3" in path
            ],
        }
    )


def use_torch():
    import torch

    assert (torch.ones(8, 8) @ torch.ones(8, 8)).sum() == 512


def use_jax():
    import jax

    assert jax.jit(lambda x: (x @ x).sum())(jax.numpy.ones((8, 8))) == 512


def use_grpcio():
    import grpc

    with grpc.insecure_channel(coordinator, [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\x08\x01"


def use_protobuf():
    from google.protobuf import json_format, struct_pb2

    message = json_format.Parse('{"a": 1}', struct_pb2.Struct())
    assert struct_pb2.Struct.FromString(message.SerializeToString())["a"] == 1


def use_libgrpc():
    """The very release that weightlift bundles, as another package might bring it."""
    path = Path(os.environ["WEIGHTLIFT_TOOLCHAIN"], "lib/libgrpc++.so")
    ctypes.CDLL(str(path), sys.getdlopenflags()).grpc_init()


default_flags = sys.getdlopenflags()
for word in order * 2:
    name, _, scope = word.partition(":")
    sys.setdlopenflags(default_flags | (os.RTLD_GLOBAL if scope else 0))
    globals()[f"use_{name}"]()
print(json.dumps(results))
