"""How each library loads one file, into memory that the process owns.

A way does its imports and first-use work, and returns the function to be timed. That returns once
every tensor is on the device. A way that iterates returns once every tensor has been there.
"""

import json
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Pairs = Iterable[tuple[str, Any]]
# The tensors or, from a way that keeps none, a function that goes through them once more.
Tensors = dict[str, Any] | Callable[[], Pairs]
Load = Callable[[], Tensors]


def shapes_in(path: str) -> dict[str, list[int]]:
    with Path(path).open("rb") as file:
        [size] = struct.unpack("<Q", file.read(8))
        return {name: entry["shape"] for name, entry in json.loads(file.read(size)).items()}


def with_torch(device: str, load: Load) -> Load:
    import torch

    torch.zeros(1 << 20).clone().to(device)  # Starts its threads, and makes the GPU's context.

    def finished() -> Tensors:
        tensors = load()
        if device != "cpu":
            torch.cuda.synchronize()
        return tensors

    return finished


def weightlift(path: str, device: str) -> Load:
    from weightlift import load

    return with_torch(device, lambda: dict(load(path, device=device)))


def iterating(device: str, iterate: Callable[[], Pairs]) -> Load:
    """A consumer that drops each tensor as the next comes."""

    def load() -> Tensors:
        for _ in iterate():
            pass
        return iterate

    return with_torch(device, load)


def weightlift_stream(path: str, device: str, keep: bool) -> Load:
    from weightlift import stream

    if keep:
        return with_torch(device, lambda: dict(stream(path, device)))
    return iterating(device, lambda: stream(path, device))


def streamer_iterator(path: str, device: str) -> Load:
    from runai_model_streamer import SafetensorsStreamer

    opened = SafetensorsStreamer().__enter__()

    def iterate() -> Pairs:
        opened.stream_file(path, device=device)
        return opened.get_tensors()  # type: ignore[no-any-return]

    return iterating(device, iterate)


def safetensors(path: str, device: str, backend: str) -> Load:
    from safetensors.torch import load_file

    def load() -> Tensors:
        tensors = load_file(path, device=device, backend=backend)
        if (device, backend) != ("cpu", "mmap"):
            return dict(tensors)
        # These are views of a mapping of the file, and nothing has been read.
        return {name: tensor.clone() for name, tensor in tensors.items()}

    return with_torch(device, load)


def fastsafetensors(path: str, device: str, threads: int, block_bytes: int) -> Load:
    from fastsafetensors import SafeTensorsFileLoader

    SafeTensorsFileLoader(None, device, nogds=True).close()  # Imports its torch support.
    kept = []

    def load() -> Tensors:
        loader = SafeTensorsFileLoader(None, device, nogds=True, max_threads=threads)
        loader.add_filenames({0: [path]})
        buffers = loader.copy_files_to_device(max_copy_block_size=block_bytes)
        kept.append((loader, buffers))
        return {name: buffers.get_tensor(name) for name in loader.get_keys()}

    return with_torch(device, load)


def streamer(path: str, device: str) -> Load:
    from runai_model_streamer import SafetensorsStreamer

    if "://" in path:
        import boto3

        boto3.Session().get_credentials()  # Imports what the streamer would on first use.
    opened = SafetensorsStreamer().__enter__()

    def load() -> Tensors:
        opened.stream_file(path, device=device, owned=True)
        return dict(opened.get_tensors())

    return with_torch(device, load)


def torch_reader(path: str, device: str, threads: int) -> Load:
    import torch
    import torch.distributed.checkpoint as dcp

    shapes = shapes_in(path)

    def load() -> Tensors:
        tensors = {
            name: torch.empty(shape, dtype=torch.bfloat16, device=device)
            for name, shape in shapes.items()
        }
        reader = dcp.HuggingFaceStorageReader(str(Path(path).parent), thread_count=threads)
        dcp.load(tensors, storage_reader=reader, no_dist=True)
        return tensors

    return with_torch(device, load)


def instanttensor(path: str, device: str) -> Load:
    from instanttensor import safe_open

    def load() -> Tensors:
        with safe_open(path, framework="pt", device=device) as file:
            return dict(file.tensors())

    return with_torch(device, load)


def orbax(path: str, device: str, **setting: int) -> Load:
    import jax

    from bench.orbax_peer import with_orbax

    jax.config.update("jax_platforms", device.partition(":")[0])
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    jax.device_put(0, sharding).block_until_ready()
    tree = {
        name: jax.ShapeDtypeStruct(shape, jax.numpy.bfloat16, sharding=sharding)
        for name, shape in shapes_in(path).items()
    }
    load = with_orbax()
    return lambda: dict(jax.block_until_ready(load(Path(path).parent, tree, setting)))
