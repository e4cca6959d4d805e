"""What the trainer's and the replicas' ranks do in update.py and in the chaos run."""

import functools
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

import weightlift.torch

own = SimpleNamespace()


@functools.lru_cache(maxsize=1)
def _first(width: int) -> torch.Tensor:
    """Each tensor is this one with other low bits, which is quicker than drawing it."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 14, (width, width), dtype=torch.int16, generator=generator)


@functools.lru_cache(maxsize=1)
def _some(width: int, share: float) -> torch.Tensor:
    return torch.rand(width, width, generator=torch.Generator().manual_seed(1)) < share


def piece(name: str, step: int, share: float) -> torch.Tensor:
    """This rank's piece of a tensor, of which that share of the values changes with each step."""
    size, dim = dist.get_world_size(), own.dims[name]
    first, some = (
        one.chunk(size, dim)[dist.get_rank()]
        for one in (_first(own.width), _some(own.width, share))
    )
    return (first ^ int(name) ^ (some.short() * (step << 7))).contiguous().view(torch.bfloat16)


def build(tensors: int, width: int, by_columns: bool) -> None:
    """By rows as under FSDP2, or every third by columns as under tensor parallelism. All zeros."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    own.width = width
    own.dims = {str(i): int(by_columns and i % 3 == 0) for i in range(tensors)}
    own.pieces = {name: torch.zeros_like(piece(name, 0, 1)) for name in own.dims}
    own.state = {
        name: DTensor.from_local(one, mesh, [Shard(own.dims[name])])
        for name, one in own.pieces.items()
    }


def train(step: int, share: float) -> None:
    for name, one in own.pieces.items():
        one.copy_(piece(name, step, share))


def holds(step: int, share: float) -> bool:
    return all(
        torch.equal(one.view(torch.int16), piece(name, step, share).view(torch.int16))
        for name, one in own.pieces.items()
    )


def open_publisher() -> str:
    own.publisher = weightlift.torch.Publisher(dist.group.WORLD)
    return str(own.publisher.address)


def subscribe(address: str) -> None:
    own.subscriber = weightlift.torch.Subscriber(address, dist.group.WORLD)


def _timed(call: Callable[[], object]) -> tuple[float, float]:
    """Its start and its end, by a clock that all ranks share."""
    dist.barrier()
    start = time.monotonic()
    call()
    return start, time.monotonic()


def publish() -> tuple[float, float]:
    return _timed(lambda: own.publisher.publish(own.state))


def update(version: int) -> tuple[float, float]:
    return _timed(lambda: own.subscriber.update(own.state, version))


def stage() -> None:
    own.subscriber.stage(own.state)


def commit() -> tuple[float, float]:
    return _timed(own.subscriber.commit)


def copy() -> tuple[float, float]:
    """From other memory that is resident already."""
    sources = {name: one.clone() for name, one in own.pieces.items()}
    return _timed(lambda: [one.copy_(sources[name]) for name, one in own.pieces.items()])


def join_all(store: str, first: int, size: int) -> None:
    """A group of the trainer's rank 0 and the replicas' ranks, which begin at `first`."""
    if first > 0 or dist.get_rank() == 0:
        own.all = dist.ProcessGroupGloo(dist.FileStore(store, size), first + dist.get_rank(), size)


def gather_and_broadcast() -> tuple[float, float]:
    def send() -> None:
        sent: list[Any] = []
        for tensor in own.state.values():
            whole = tensor.full_tensor()
            sent += [own.all.broadcast(whole, 0)] if dist.get_rank() == 0 else []
        for one in sent:
            one.wait()

    return _timed(send)


def take_broadcast(_version: int) -> tuple[float, float]:
    def take() -> None:
        whole = torch.empty(own.width, own.width, dtype=torch.bfloat16)
        for name, one in own.pieces.items():
            own.all.broadcast(whole, 0).wait()
            one.copy_(whole.chunk(dist.get_world_size(), own.dims[name])[dist.get_rank()])

    return _timed(take)


def save(folder: str) -> tuple[float, float]:
    return _timed(lambda: weightlift.torch.save(own.state, folder, dist.group.WORLD))


def load(path: str) -> tuple[float, float]:
    path = os.environ["MACHINE_ROOT"] + path
    return _timed(lambda: weightlift.torch.load_into(own.state, path, dist.group.WORLD))
