"""Compares the JAX arrays that the package delivers with the bytes that were stored.

python_package.py calls the functions that take a Task, under `weightlift load CHECKPOINT --`.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import weightlift
import weightlift.jax
from tools.gpu_kit_files import digests, models
from tools.gpu_kit_files.python_package import Task

DTYPES = {"U8": "uint8", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
STORED = digests.generate()
DONATED = "matrix.tall"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

jax.config.update("jax_enable_x64", True)


def check(title: str, arrays: Mapping[str, jax.Array], device: jax.Device) -> None:
    actual = {}
    for name, array in arrays.items():
        if array.devices() != {device} or array.dtype != DTYPES[STORED[name].dtype]:
            raise RuntimeError(f"{title}: {name} arrived as {array.dtype} on {array.devices()}")
        # Through a kernel of XLA's, which has its own demands on a buffer.
        bits = jax.jit(lambda array: jax.lax.bitcast_convert_type(array, "uint8"))(array)
        digest = hashlib.sha256(jax.device_get(bits).tobytes()).hexdigest()
        actual[name, 0] = (list(array.shape), digest)
    expected = {(name, 0): tensor.chunk(None, 0, 1) for name, tensor in STORED.items()}
    digests.compare(title, actual, expected)
    print(f"{title} on {device}: all {len(expected)} arrays are right")


def tree_on(device: jax.Device, leaves: Mapping[str, tuple[list[int], str]]) -> dict[str, Any]:
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("all",)), jax.P())
    return {
        name: jax.ShapeDtypeStruct(shape, DTYPES[dtype], sharding=sharding)
        for name, (shape, dtype) in leaves.items()
    }


def loads(task: Task) -> dict[str, Mapping[str, jax.Array]]:
    leaves = {name: (tensor.shape, tensor.dtype) for name, tensor in STORED.items()}
    tree = tree_on(jax.devices(task.kind)[0], leaves)
    return {
        "jax.load": weightlift.jax.load(task.checkpoint, tree),
        "load": weightlift.load(task.checkpoint, device=task.kind, framework="jax"),
    }


def check_calls(task: Task) -> None:
    for call, arrays in (loads(task) | {"attach": weightlift.attach(framework="jax")}).items():
        check(call, arrays, jax.devices(task.kind)[0])
    folder = f"{task.checkpoint}.saved"
    weightlift.jax.save(dict(loads(task)["jax.load"]), folder, overwrite=True)
    saved = weightlift.load(folder, device=task.kind, framework="jax")
    check("jax.save", saved, jax.devices(task.kind)[0])


def donate(array: jax.Array) -> bytes:
    """To a function whose result fits in the array's memory, so that XLA would write it there."""
    result = jax.jit(lambda donated: ~donated, donate_argnums=0)(array)
    return bytes(jax.device_get(result).tobytes())


def check_donation(task: Task) -> None:
    device = jax.devices(task.kind)[0]
    inverted = STORED[DONATED].data.translate(bytes(reversed(range(256))))

    def compare(call: str, result: bytes) -> None:
        if result != inverted:
            raise RuntimeError(f"{call}: the values of a donating jit are wrong")
        print(f"{call} on {device}: a donating jit gives the right values")

    for call, arrays in loads(task).items():
        compare(call, donate(arrays[DONATED]))
    attach = functools.partial(weightlift.attach, device=f"{task.kind}:0", framework="jax")
    attached = attach()[DONATED]
    try:
        result = donate(attached)
    except (RuntimeError, ValueError) as error:
        # So is a fault of the GPU, but after one the check below fails.
        print(f"attach on {device}: a donating jit is an error: {error}")
    else:
        compare("attach", result)
    check("attach, after the donation,", attach(), device)


def write_sparse(path: Path, size: int) -> dict[str, tuple[list[int], str]]:
    """A checkpoint of at least that size, which takes no room on the disk."""
    shapes = {f"part{index}": [1 << 14, 1 << 14] for index in range(1 + (size >> 30))}
    header = models.header_of(models.entries_of(shapes, "F32"))
    path.write_bytes(header)
    os.truncate(path, len(header) + (len(shapes) << 30))
    return {name: (shape, "F32") for name, shape in shapes.items()}


def check_pool(task: Task) -> None:
    """With JAX's default settings, under which it takes 75% of a GPU for itself."""
    device = jax.devices(task.kind)[0]
    jax.device_put(0, device).block_until_ready()
    check_calls(task)
    if task.kind == "cuda":
        # Half of the GPU: it would fit, but for the pool.
        size = device.memory_stats()["bytes_limit"] * 2 // 3
    else:
        size = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    path = task.checkpoint.with_name("too-large.safetensors")
    tree = tree_on(device, write_sparse(path, size))
    calls: dict[str, Callable[[], object]] = {
        "jax.load": lambda: weightlift.jax.load(path, tree),
        "load": lambda: weightlift.load(path, device=task.kind, framework="jax"),
    }
    for call, load in calls.items():
        try:
            load()
        except MemoryError as error:
            if task.kind == "cuda" and PREALLOCATE not in str(error):
                raise RuntimeError(f"{call}: the error does not name {PREALLOCATE}") from error
            print(f"{call} of {size / 1e9:.0f} GB is refused: {error}")
        else:
            raise RuntimeError(f"{call} of {size / 1e9:.0f} GB was not refused")
    path.unlink()
