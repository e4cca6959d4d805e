"""Long-lived JAX processes on CPU devices that run a test's functions, and checks for those."""

import contextlib
import multiprocessing
import os
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from safetensors.numpy import save_file

from bench.rig.s3_server import reserved_port
from tests.support.checkpoints import BITS, Tensor, files_of
from tests.support.command import TIMEOUT

DTYPES = {
    "BOOL": jnp.bool_,
    "F4": jnp.float4_e2m1fn,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "BF16": jnp.bfloat16,
    "C64": jnp.complex64,
    **{f"I{n}": f"int{n}" for n in (8, 16, 32, 64)},
    **{f"U{n}": f"uint{n}" for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
}
# Their first two dimensions divide by the four devices of `square`.
SQUARE_TENSORS = [
    Tensor("embed", "BF16", (2052, 768)),
    Tensor("up", "F32", (260, 384)),
    Tensor("experts", "F8_E4M3", (4, 12, 20)),
]


class Processes:
    """Under jax.distributed, unless there is only one."""

    def __init__(self, count, devices):
        context = multiprocessing.get_context("spawn")
        self._stack = contextlib.ExitStack()
        address = f"127.0.0.1:{self._stack.enter_context(reserved_port())}"
        self._pipes, self._children = [], []
        for index in range(count):
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(theirs, address, count, index, devices))
            child.start()
            theirs.close()
            self._pipes.append(ours)
            self._children.append(child)

    def run(self, function, *args, only=None):
        """Each process's result of a module's function. `only` lists those that run it."""
        pipes = self._pipes if only is None else [self._pipes[index] for index in only]
        for pipe in pipes:
            pipe.send((function, args))
        results, failures = [], []
        for pipe in pipes:
            if not pipe.poll(TIMEOUT):
                self.close()
                raise TimeoutError("\n".join([f"{function.__name__} hangs", *failures]))
            failed, result = pipe.recv()
            (failures if failed else results).append(result)
        assert not failures, "\n".join(failures)
        return results

    def close(self):
        for child in reversed(self._children):
            child.kill()
            child.join()
        self._stack.close()


def _serve(pipe, address, count, index, devices):
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if count > 1:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    jax.devices()  # All processes take part in this.
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((False, function(*args)))
            except BaseException:  # pytest's failures are not Exceptions.
                pipe.send((True, f"process {index}: {traceback.format_exc()}"))


def save_q_and_k(folder):
    q, k = np.random.default_rng(0).normal(size=(2, 256, 512)).astype(np.float32)
    save_file({"q": q, "k": k}, folder / "f")
    return folder / "f"


def reference(checkpoint):
    """The tensors as the safetensors package reads them."""
    arrays = {}
    for path in files_of(checkpoint):
        for name, tensor in safetensors.deserialize(path.read_bytes()):
            data = np.frombuffer(tensor["data"], np.uint8)
            if BITS[tensor["dtype"]] == 4:
                data = np.stack([data & 15, data >> 4], axis=1).ravel()
            arrays[name] = data.view(DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    return arrays


def mesh_of(numbers, *axes):
    """Devices are numbered process by process."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return jax.sharding.Mesh(np.array(devices)[np.array(numbers)], axes)


def square():
    return mesh_of([[0, 1], [2, 3]], "x", "y")


def on(mesh, *spec):
    return jax.NamedSharding(mesh, jax.P(*spec))


def like(array, sharding=None):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def assert_holds(array, whole, sharding):
    """Each local shard is that part of `whole`, bit for bit, and lies on its own device."""
    assert (array.shape, array.dtype) == (whole.shape, whole.dtype), (array, whole.dtype)
    assert array.sharding == sharding, (array.sharding, sharding)
    indices = sharding.addressable_devices_indices_map(whole.shape)
    assert {shard.device for shard in array.addressable_shards} == set(indices)
    for shard in array.addressable_shards:
        assert shard.data.devices() == {shard.device}
        assert np.asarray(shard.data).tobytes() == whole[indices[shard.device]].tobytes(), shard


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


@contextlib.contextmanager
def raises(kind, *mentions):
    try:
        yield
    except kind as error:
        assert all(str(word) in str(error) for word in mentions), (mentions, str(error))  # noqa: PT017
    else:
        raise AssertionError(f"no {kind.__name__} that mentions {mentions}")
