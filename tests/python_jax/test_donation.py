"""Donating JAX arrays that lie in resident memory.

On its CPU devices, XLA copies a buffer that it may not take, where on a GPU it raises an error. So
here an array that XLA has taken is told by its being deleted.
"""

import gc

import jax
import numpy as np
import pytest

import weightlift
import weightlift.jax
from tests.support.checkpoints import BITS, Tensor, write_file
from tests.support.command import run
from tests.support.python_package import address_of, bytes_of, program, stored_bytes

TENSORS = [Tensor("w", "I32", (8, 16)), Tensor("other", "I32", (8, 16))]


@pytest.fixture
def path(tmp_path):
    return write_file(tmp_path / "f.safetensors", TENSORS)


@pytest.fixture
def attach(cluster, path):
    [worker] = cluster.add_workers(1)
    weightlift.Client(cluster.address).load(path, "m", 1, alignment=64)
    gc.disable()  # A lease must not wait for the collector.
    yield lambda name="m", **options: weightlift.attach(
        name, socket=worker.socket, framework="jax", **options
    )
    gc.enable()


def is_taken(array):
    before = np.array(array, copy=True)
    result = jax.jit(lambda x: x[::-1], donate_argnums=0)(array)
    assert bytes_of(result) == before[::-1].tobytes()
    return array.is_deleted()


def mesh_of(weights):
    devices = np.reshape(jax.devices()[:1], list(weights.mesh.values()))
    return jax.sharding.Mesh(devices, tuple(weights.mesh))


def reassembled(array):
    sharding = jax.NamedSharding(jax.sharding.Mesh(list(array.devices()), ("x",)), jax.P("x"))
    return jax.make_array_from_single_device_arrays(
        array.shape, sharding, [array.addressable_data(0)]
    )


SOURCES = {
    "attach": lambda weights: weights["w"],
    "to_global": lambda weights: weightlift.jax.to_global([weights], mesh_of(weights))["w"],
}
ALIASES = [
    lambda array: array,
    lambda array: array.addressable_data(0),
    reassembled,
    lambda array: array.addressable_shards[0].data,
    lambda array: jax.device_put(array, jax.devices()[0], may_alias=True),
]


@pytest.mark.parametrize("source", SOURCES)
def test_the_guard_and_the_lease_last_as_long_as_any_array(cluster, attach, path, source):
    with attach() as weights:
        array, address = SOURCES[source](weights), weights.shards["w"].buffer.address
    for alias in ALIASES:
        array = alias(array)  # Which drops the one before.
        assert address_of(array) == address
        assert not is_taken(array)
    assert bytes_of(array) == stored_bytes(path)["w"]
    cluster.api.wait_for_clients("m", 1)
    del array
    cluster.api.wait_for_clients("m", 0)


@pytest.mark.parametrize("source", SOURCES)
def test_an_owners_arrays_can_be_donated(attach, source):
    assert is_taken(SOURCES[source](attach(mode="own")))


def test_guards_of_the_same_memory_neither_end_nor_keep_each_other(cluster, attach):
    with attach() as weights:
        first, second, third = (SOURCES[s](weights) for s in ["attach", "to_global", "to_global"])
    del second
    assert not is_taken(first)
    del first
    assert not is_taken(third)
    cycle = [third]
    cycle.append(cycle)
    del third, cycle
    gc.collect()
    cluster.api.wait_for_clients("m", 0)


def test_every_type_is_guarded_unless_it_is_copied(cluster, attach, tmp_path):
    tensors = [Tensor(dtype, dtype, (16, 4)) for dtype in BITS]
    tensors += [Tensor("empty", "F32", (0, 4)), Tensor("scalar", "F32", ())]
    path = write_file(tmp_path / "all.safetensors", tensors)
    weightlift.Client(cluster.address).load(path, "all", 1, alignment=64)
    with jax.enable_x64(True), attach("all") as weights:
        assert {n: a.shape for n, a in weights.items()} == {t.name: t.shape for t in tensors}
        taken = set()
        for dtype in (dtype for dtype in BITS if BITS[dtype] != 6):  # XLA computes with no F6.
            jax.jit(lambda x: x[::-1], donate_argnums=0)(weights[dtype]).block_until_ready()
            if weights[dtype].is_deleted():
                taken.add(dtype)
    assert taken == {"F4"}
    cluster.api.wait_for_clients("all", 0)


def test_a_program_may_delete_all_live_arrays_and_exit_with_others(cluster, path):
    [worker] = cluster.add_workers(1)
    weightlift.Client(cluster.address).load(path, "m", 1, alignment=64)
    code = """
        import jax
        def attach():
            return weightlift.attach("m", socket=sys.argv[1], framework="jax")["w"]
        for order in list, reversed:
            array = attach()
            for live in order(jax.live_arrays()):
                live.delete()
            print(array.is_deleted(), jax.live_arrays())
        array = attach()
    """
    result = run(program(code, worker.socket)).succeeded()
    assert (result.stdout, result.stderr) == ("True []\n" * 2, "")
