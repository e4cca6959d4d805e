"""weightlift.jax under jax.distributed, on two processes of two CPU devices each."""

import contextlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import distributed
from safetensors.numpy import load_file, save_file

import weightlift.jax
from tests.support.checkpoints import Tensor, make_cached, split, write_folder, write_layout
from tests.support.jax_processes import (
    Processes,
    addresses,
    assert_holds,
    like,
    mesh_of,
    on,
    raises,
    reference,
)
from weightlift import _jax_group

TENSORS = [
    Tensor("embed", "BF16", (2052, 768)),
    Tensor("up", "F32", (260, 384)),
    Tensor("experts", "F8_E4M3", (4, 12, 20)),
]
SPECS = {
    "replicated": (),
    "leading": (("x", "y"),),
    "inner": (None, ("x", "y")),
    "2-D": ("x", "y"),
    "2-D, transposed": ("y", "x"),
    "half replicated": (None, "y"),
}


@pytest.fixture(scope="module")
def processes():
    pair = Processes(2, devices=2)
    yield pair
    pair.close()


@pytest.fixture
def folder(tmp_path):
    make_cached(folder := write_folder(tmp_path / "model", TENSORS, files=2))
    return folder


def square():
    return mesh_of([[0, 1], [2, 3]], "x", "y")


def load_and_check(folder, shardings, **options):
    stored = reference(folder)
    tree = {name: like(stored[name], sharding) for name, sharding in shardings.items()}
    loaded = weightlift.jax.load(folder, tree, **options)
    for name, sharding in shardings.items():
        assert_holds(loaded[name], stored[name], sharding)
    return tree, loaded


def all_with(spec):
    return {tensor.name: on(square(), *spec) for tensor in TENSORS}


def equals_the_reference(folder, spec, strategy):
    load_and_check(folder, all_with(spec), strategy=strategy)


@pytest.mark.parametrize("strategy", ["local", "exchange"])
@pytest.mark.parametrize("spec", SPECS)
def test_arrays_equal_the_reference(processes, folder, spec, strategy):
    processes.run(equals_the_reference, folder, SPECS[spec], strategy)


def equals_orbax(folder, spec):
    from orbax.checkpoint import v1 as ocp

    tree, ours = load_and_check(folder, all_with(spec), strategy="exchange")
    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    with context:
        theirs = ocp.load(folder, tree)

    def contents(array):
        shards = {
            s.device: (s.index, np.asarray(s.data).tobytes()) for s in array.addressable_shards
        }
        return array.shape, array.dtype, array.sharding, shards

    for name in tree:
        assert contents(ours[name]) == contents(theirs[name]), name


@pytest.mark.parametrize("spec", SPECS)
def test_arrays_equal_orbaxs(processes, folder, spec):
    processes.run(equals_orbax, folder, SPECS[spec])


def bytes_read(folder, spec, strategy):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    tree = {name: like(whole, on(square(), *spec)) for name, whole in reference(folder).items()}
    before = so_far()
    weightlift.jax.load(folder, tree, strategy=strategy)
    return so_far() - before


@pytest.mark.parametrize("spec", ["replicated", "inner"])
def test_an_exchange_reads_once_by_the_kernels_count(processes, folder, spec):
    size = sum(tensor.size for tensor in TENSORS)
    assert sum(processes.run(bytes_read, folder, SPECS[spec], "local")) > 1.9 * size
    assert size <= sum(processes.run(bytes_read, folder, SPECS[spec], "exchange")) < 1.1 * size


def mixes_meshes(folder):
    shardings = {
        "embed": on(mesh_of([[3, 0], [1, 2]], "x", "y"), "y", "x"),
        "up": on(mesh_of([2, 1], "x"), None, "x"),
        "experts": on(mesh_of([3, 2], "x"), "x"),
    }
    load_and_check(folder, shardings, strategy="exchange")
    own = jax.sharding.SingleDeviceSharding(jax.local_devices()[1])
    load_and_check(folder, shardings | {"up": own}, strategy="exchange")
    remote = jax.sharding.SingleDeviceSharding(square().devices[1, 0])
    load_and_check(folder, shardings | {"up": remote}, strategy="exchange")


def loads_onto_the_second_process(folder):
    load_and_check(folder, {"up": on(mesh_of([3, 2], "x"), "x")})


def test_meshes_may_be_permuted_partial_and_different(processes, folder):
    processes.run(mixes_meshes, folder)


def test_a_process_without_devices_need_not_call_but_may(processes, folder):
    processes.run(loads_onto_the_second_process, folder, only=[1])
    processes.run(loads_onto_the_second_process, folder)
    processes.run(equals_the_reference, folder, (), "exchange")


def loads_onto(folder, numbers):
    load_and_check(folder, {"up": on(mesh_of(numbers, "x"), None, "x")}, strategy="exchange")


@pytest.mark.slow
def test_overlapping_subgroups_load_without_the_other_process(folder):
    with contextlib.closing(Processes(3, devices=1)) as three:
        for members in ([2, 1], [0, 1, 2], [0, 2], [1, 2]):
            three.run(loads_onto, folder, members, only=members)
        assert three.run(keys_left) == [[], [], []]


def lacks_the_files(folder, lacking):
    whole, sharding = reference(folder)["up"], on(square(), "x", "y")
    path = folder / "nowhere" if jax.process_index() == lacking else folder
    with pytest.warns(UserWarning) if jax.process_index() == 0 else contextlib.nullcontext():  # noqa: PT030
        loaded = weightlift.jax.load(path, {"up": like(whole, sharding)})
    assert_holds(loaded["up"], whole, sharding)


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_process_without_the_files_is_fed_by_the_other(processes, folder, lacking):
    processes.run(lacks_the_files, folder, lacking)


def fails_on_one(folder, culprit):
    whole, rows = reference(folder)["up"], on(square(), "x")
    good = {"path": folder, "abstract_tree": {"up": like(whole, rows)}}

    def broken(_):
        raise ZeroDivisionError("in the caller's function")

    faults = [
        ({"abstract_tree": {"up": like(whole.T, rows)}}, ValueError, "'up'", "shape"),
        ({"abstract_tree": {"up": like(whole, on(square(), "y"))}}, ValueError, "'up'", "differ"),
        ({"names": broken}, ZeroDivisionError, "in the caller's function"),
        ({"path": folder / "nowhere"}, OSError, "nowhere"),
    ]
    guilty = jax.process_index() == culprit
    for fault, kind, *mentions in faults:
        with raises(kind, *mentions):
            weightlift.jax.load(**(good | fault if guilty else good), strategy="local")
    variables = {"WEIGHTLIFT_IFNAME": "absent0"} if guilty else {}
    with mock.patch.dict(os.environ, variables), raises(ValueError, "absent0"):
        weightlift.jax.load(**good)
    assert_holds(weightlift.jax.load(**good)["up"], whole, rows)


def keys_left():
    return distributed.global_state.client.key_value_dir_get_bytes("weightlift")


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_on_one_process_is_raised_on_both(processes, folder, culprit):
    processes.run(fails_on_one, folder, culprit)
    assert processes.run(keys_left) == [[], []]


def gathers_on_threads(size):
    client, timed_out = distributed.global_state.client, threading.Event()

    def get(*args):
        try:
            return client.blocking_key_value_get_bytes(*args)
        except jax.errors.JaxRuntimeError:
            timed_out.set()
            raise

    def rank(number):
        watched = mock.Mock(wraps=client, blocking_key_value_get_bytes=get)
        group = _jax_group.StoreGroup(watched, f"weightlift/test{size}", number, size, None)
        if number == size - 1:
            assert timed_out.wait(60)
        return [group.all_gather(bytes([255 - number]) * turn) for turn in range(3)]

    with mock.patch.object(_jax_group, "WAIT_MILLISECONDS", 100), ThreadPoolExecutor(size) as pool:
        results = list(pool.map(rank, range(size)))
    assert results == [[[bytes([255 - n]) * turn for n in range(size)] for turn in range(3)]] * size
    assert keys_left() == []


def test_a_large_group_outwaits_a_late_rank_and_leaves_no_keys(processes):
    processes.run(gathers_on_threads, 20, only=[1])


def casts(path):
    whole, columns = load_file(path)["q"], on(square(), None, ("x", "y"))
    own = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    own_type = ["float16", "float32"][jax.process_index()]
    tree = {
        "shared": jax.ShapeDtypeStruct(whole.shape, "bfloat16", sharding=columns),
        "own": jax.ShapeDtypeStruct(whole.shape, own_type, sharding=own),
    }
    loaded = weightlift.jax.load(path, tree, names=lambda _: "q", strategy="exchange")
    for key, leaf in tree.items():
        assert_holds(loaded[key], whole.astype(leaf.dtype), leaf.sharding)
    with raises(ValueError, "'q'", "dtype"):
        weightlift.jax.load(path, {"q": like(whole.astype(own_type), columns)})


@pytest.fixture
def q_and_k(tmp_path):
    q, k = np.random.default_rng(0).normal(size=(2, 256, 512)).astype(np.float32)
    save_file({"q": q, "k": k}, tmp_path / "f")
    return tmp_path / "f"


def test_processes_that_want_a_tensor_in_several_types(processes, q_and_k):
    processes.run(casts, q_and_k)


def attach_own(sockets, name):
    socket = sockets[jax.process_index()]
    return [
        weightlift.attach(name, socket=socket, device=f"cpu:{n}", framework="jax") for n in (1, 0)
    ]


def becomes_global(folder, sockets):
    stored, mesh = reference(folder), mesh_of([[1, 0], [2, 3]], "x", "y")
    attachments = attach_own(sockets, "even")
    arrays = weightlift.jax.to_global(attachments, mesh)
    specs = {"embed": [("y", "x")], "up": ["y", "x"], "experts": [None, None, "y"], "norm": []}
    assert arrays.keys() == specs.keys()
    for name, array in arrays.items():
        assert set(addresses(array)) == {one.shards[name].buffer.address for one in attachments}

    with raises(ValueError, "the mesh", "'y': 2"):
        weightlift.jax.to_global(attachments, mesh_of([0, 1, 2, 3], "x"))
    with raises(ValueError, "attachments to the devices"):
        weightlift.jax.to_global(attachments, mesh_of([[0, 2], [1, 3]], "x", "y"))
    with raises(ValueError, "devices [2, 3]", "devices [3]"):
        weightlift.jax.to_global(attachments[: 2 - jax.process_index()], mesh)
    with raises(ValueError, "of even", "of odd"):
        weightlift.jax.to_global(attach_own(sockets, ["even", "odd"][jax.process_index()]), mesh)
    with raises(ValueError, "'norm'", "equal", "'up'", "segments"):
        weightlift.jax.to_global(attach_own(sockets, "odd"), mesh)

    loose = attach_own(sockets, "loose")
    assert loose[0].shards["up"].buffer.address % 16
    for name, array in weightlift.jax.to_global(loose, mesh).items():
        assert_holds(array, stored[name], on(mesh))

    del attachments
    # The memory is sealed, so a write would end the process.
    negated = jax.jit(jax.numpy.negative, donate_argnums=0)(arrays.pop("up"))
    assert_holds(negated, -stored["up"], on(mesh, "y", "x"))
    for name, array in arrays.items():
        assert_holds(array, stored[name], on(mesh, *specs[name]))


def transformed_become_global(path, sockets):
    stored, mesh = load_file(path), square()
    [array] = weightlift.jax.to_global(attach_own(sockets, "joined"), mesh).values()
    assert_holds(
        array, np.concatenate([stored["q"], stored["k"]]).astype("f2"), on(mesh, None, "y")
    )
    with raises(ValueError, "'q': it is placed"):
        weightlift.jax.to_global(attach_own(sockets, "placed"), mesh)
    # Two heads over y and x are 0, 0, 1, 1: split by y, and the same along x.
    arrays = weightlift.jax.to_global(attach_own(sockets, "repeated"), mesh)
    assert_holds(arrays["k"], stored["k"], on(mesh, None, "y"))


def test_transformed_shards_become_global_arrays_or_are_refused(processes, cluster, q_and_k):
    sockets = [worker.socket for worker in cluster.add_workers(2, devices="2xcpu")]
    concat = {"rename": "qk", "concat": {"part": r"\1", "order": ["q", "k"]}, "dtype": "f16"}
    layouts = {
        "joined": [split("(q|k)", 1, "y") | concat],
        "placed": [{"match": "q", "place": [{"axis": "x", "at": ["1"]}]}],
        "repeated": [
            split("k", 1, "y", "x", granule=256, repeat=True),
        ],
    }
    for name, rules in layouts.items():
        weightlift.Client(cluster.address).load(
            q_and_k, name, 2, layout={"rules": rules}, mesh="x=2,y=2"
        )
    processes.run(transformed_become_global, q_and_k, sockets)


def test_attached_shards_become_global_arrays(processes, cluster, tmp_path):
    folder = write_folder(tmp_path / "model", [Tensor("norm", "F32", (5,)), *TENSORS])
    sockets = [worker.socket for worker in cluster.add_workers(2, devices="2xcpu")]
    both = {"match": "up", "split": [{"dim": 0, "axes": ["y"]}, {"dim": 1, "axes": ["x"]}]}
    layouts = {
        "even": [split("embed", 0, "y", "x"), both, split("experts", 2, "y")],
        "odd": [split("norm", 0, "x"), split("up", 1, "y", segments=[128, 256])],
    }
    for name, rules in layouts.items():
        flags = ["--hosts=2", "--mesh=x=2,y=2", "--layout", write_layout(tmp_path, rules)]
        cluster.cli("load", folder, "--name", name, "--alignment=64", *flags).succeeded()
    cluster.cli("load", folder, "--name=loose", "--hosts=2", "--mesh=x=2,y=2").succeeded()
    processes.run(becomes_global, folder, sockets)
