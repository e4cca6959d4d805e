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
from safetensors.numpy import load_file

import weightlift.jax
from tests.support.checkpoints import make_cached, write_folder
from tests.support.jax_processes import (
    SQUARE_TENSORS,
    Processes,
    assert_holds,
    like,
    mesh_of,
    on,
    raises,
    reference,
    save_q_and_k,
    square,
)
from weightlift import _fill, _jax_group

pytestmark = pytest.mark.slow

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
    make_cached(folder := write_folder(tmp_path / "model", SQUARE_TENSORS, files=2))
    return folder


def load_and_check(folder, shardings, **options):
    stored = reference(folder)
    tree = {name: like(stored[name], sharding) for name, sharding in shardings.items()}
    loaded = weightlift.jax.load(folder, tree, **options)
    for name, sharding in shardings.items():
        assert_holds(loaded[name], stored[name], sharding)
    return tree, loaded


def all_with(spec):
    return {tensor.name: on(square(), *spec) for tensor in SQUARE_TENSORS}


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
    size = sum(tensor.size for tensor in SQUARE_TENSORS)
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


def is_left_waiting(folder):
    with raises(TimeoutError, "2 processes", "within 0.1 s", "same processes"):
        load_and_check(folder, all_with(()), wait=0.1)


def comes_too_late(folder):
    with raises(TimeoutError, "within 0.1 s"):
        load_and_check(folder, all_with(()))
    distributed.global_state.client.key_value_delete("weightlift")  # For the other tests.


@pytest.mark.parametrize("early", [0, 1])
def test_a_process_whose_mesh_the_other_does_not_pass_gives_up(processes, folder, early):
    processes.run(is_left_waiting, folder, only=[early])
    processes.run(comes_too_late, folder, only=[1 - early])
    processes.run(equals_the_reference, folder, (), "exchange")


def scans_for_longer_than_the_wait(folder):
    """Process 0 reads the headers only when the other has run out of patience, had it any limit."""
    scan, check = _fill.scan, _jax_group.StoreGroup._check_patience
    client = distributed.global_state.client

    def check_much_later(group, deadline):
        check(group, deadline - 3600)
        client.key_value_set("waited", "yes", allow_overwrite=True)

    def slow_scan(group, source):
        if group.rank == 0:
            client.blocking_key_value_get("waited", 60_000)
        with mock.patch.object(type(group), "_check_patience", check_much_later):
            return scan(group, source)

    with mock.patch.object(_fill, "scan", slow_scan):
        load_and_check(folder, all_with(()))
    client.key_value_delete("waited")


def test_slow_storage_is_not_taken_for_a_missing_process(processes, folder):
    processes.run(scans_for_longer_than_the_wait, folder)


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
        group = _jax_group.StoreGroup(watched, f"weightlift/test{size}", number, size, None, 60)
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


def test_processes_that_want_a_tensor_in_several_types(processes, tmp_path):
    processes.run(casts, save_q_and_k(tmp_path))
