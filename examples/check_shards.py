"""Stands in for a trainer: attaches to resident weights, and compares them with the checkpoint.

    weightlift load /models/llama --layout fsdp -- python3 examples/check_shards.py /models/llama

It checks each device that both it and the worker have, and needs no framework. The checkpoint must
be a file or a folder, loaded with no cast, rename or join.
"""

import argparse
import ctypes
import itertools
import json
import math
import mmap
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import weightlift


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: mmap.mmap
    start: int


def read_headers(checkpoint: Path) -> dict[str, Stored]:
    paths = sorted(checkpoint.glob("*.safetensors")) if checkpoint.is_dir() else [checkpoint]
    if (index := checkpoint / "model.safetensors.index.json").is_file():
        paths = [
            checkpoint / name for name in {*json.loads(index.read_text())["weight_map"].values()}
        ]
    tensors = {}
    for path in paths:
        with path.open("rb") as opened:
            file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        data = 8 + int.from_bytes(file[:8], "little")
        for name, entry in json.loads(file[8:data]).items():
            if name != "__metadata__":
                start = data + entry["data_offsets"][0]
                tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), file, start)
    return tensors


def cuda(function: str, *args: object) -> None:
    if error := getattr(ctypes.CDLL("libcuda.so.1"), function)(*args):
        raise RuntimeError(f"{function} failed with CUDA error {error}")


def contents(shard: weightlift.ShardInfo) -> bytearray:
    """A copy in host memory. A real trainer takes the tensor weights[name], and copies nothing."""
    size, address = shard.buffer.nbytes, ctypes.c_void_p(shard.buffer.address)
    copy = bytearray(size)
    target = (ctypes.c_char * size).from_buffer(copy)
    kind, ordinal = shard.buffer.device.split(":")
    if kind == "cpu":
        ctypes.memmove(target, address, size)
        return copy
    device, context = ctypes.c_int(), ctypes.c_void_p()
    cuda("cuDeviceGet", ctypes.byref(device), int(ordinal))
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda("cuCtxPushCurrent_v2", context)
    cuda("cuMemcpyDtoH_v2", target, address, ctypes.c_size_t(size))
    cuda("cuCtxPopCurrent_v2", ctypes.byref(context))
    cuda("cuDevicePrimaryCtxRelease_v2", device)
    return copy


def position(shape: Sequence[int], corner: Sequence[int], row: Sequence[int]) -> int:
    """Of the element at `corner` + `row` in a row-major array. `row` may lack trailing zeros."""
    flat = 0
    for size, start, step in itertools.zip_longest(shape, corner, row, fillvalue=0):
        flat = flat * size + start + step
    return flat


def matches(shard: weightlift.ShardInfo, stored: Stored) -> bool:
    elements = math.prod(shard.shape)
    if sum(math.prod(box.shape) for box in shard.boxes) != elements:
        return False
    if elements == 0:
        return True
    held, bits = contents(shard), 8 * shard.buffer.nbytes // elements
    for box in shard.boxes:
        # From the last dimension that is cut, a box's elements are adjacent on both sides.
        cut = max((d for d, size in enumerate(box.shape) if size != stored.shape[d]), default=0)
        size = math.prod(box.shape[cut:]) * bits // 8
        for row in itertools.product(*map(range, box.shape[:cut])):
            here = position(shard.shape, box.local_offsets, row) * bits // 8
            there = stored.start + position(stored.shape, box.global_offsets, row) * bits // 8
            if held[here : here + size] != stored.file[there : there + size]:
                return False
    return True


def attach_when_resident(seconds: float) -> weightlift.Attachment:
    """The socket and the model's name come from $WEIGHTLIFT_SOCKET and $WEIGHTLIFT_NAME."""
    deadline, said = time.monotonic() + seconds, ""
    while True:
        try:
            # This process checks its own devices, so it need not agree with other ranks.
            return weightlift.attach(version=int(os.environ.get("WEIGHTLIFT_VERSION") or 0))
        except (FileNotFoundError, ConnectionError) as error:
            if time.monotonic() >= deadline:
                raise
            if str(error) != said:
                said = str(error)
                print(f"waiting: {said}", file=sys.stderr)
            time.sleep(0.25)


def attach_to_each_device(seconds: float) -> Iterator[weightlift.Attachment]:
    first = attach_when_resident(seconds)
    yield first
    kind, ordinal = first.device.split(":")
    count = ctypes.c_int(math.prod(first.mesh.values()))
    if kind == "cuda":
        cuda("cuDeviceGetCount", ctypes.byref(count))
    for other in range(int(ordinal) + 1, count.value):
        try:
            yield weightlift.attach(device=f"{kind}:{other}", version=first.version)
        except FileNotFoundError:  # Another worker has it.
            continue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--wait", type=float, default=0, help="seconds to wait for the weights")
    args = parser.parse_args()
    # A container's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    tensors = read_headers(args.checkpoint)
    for weights in attach_to_each_device(args.wait):
        for name, shard in weights.shards.items():
            stored = tensors.get(name)
            if not stored or (stored.dtype, stored.shape) != (shard.dtype, shard.global_shape):
                sys.exit(f"{args.checkpoint} has no {name} of that type and shape to compare with")
            if not matches(shard, stored):
                sys.exit(f"{name} on {weights.device} differs from {args.checkpoint}")
        print(
            f"{weights.device} is device {weights.global_device} of {weights.name}: "
            f"{len(weights)} shards match the checkpoint",
            flush=True,
        )


if __name__ == "__main__":
    main()
