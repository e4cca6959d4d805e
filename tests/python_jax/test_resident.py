"""weightlift.jax.to_global, on two processes of two CPU devices each."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import weightlift.jax
from tests.support.checkpoints import Tensor, split, write_folder, write_layout
from tests.support.jax_processes import (
    SQUARE_TENSORS,
    Processes,
    addresses,
    assert_holds,
    mesh_of,
    on,
    raises,
    reference,
    save_q_and_k,
    square,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def processes():
    with contextlib.closing(Processes(2, devices=2)) as pair:
        yield pair


def attach_own(sockets, name, group=None):
    socket = sockets[jax.process_index()]
    attach = functools.partial(weightlift.attach, name, socket=socket, framework="jax")
    first = attach(device="cpu:1", group=group)
    return [first, attach(device="cpu:0", version=first.version)]


def becomes_global(folder, sockets):
    stored, mesh = reference(folder), mesh_of([[1, 0], [2, 3]], "x", "y")
    attachments = attach_own(sockets, "even", mesh)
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
    with raises(ValueError, "of even", "of odd"):
        attach_own(sockets, ["even", "odd"][jax.process_index()], mesh)
    with raises(ValueError, "'norm'", "equal", "'up'", "segments"):
        weightlift.jax.to_global(attach_own(sockets, "odd"), mesh)

    loose = attach_own(sockets, "loose")
    assert loose[0].shards["up"].buffer.address % 16
    for name, array in weightlift.jax.to_global(loose, mesh).items():
        assert_holds(array, stored[name], on(mesh))

    del attachments
    up = arrays.pop("up")
    parts = up.shape, up.sharding, [shard.data for shard in up.addressable_shards]
    del up, array
    for name in [*arrays]:
        assert_holds(arrays.pop(name), stored[name], on(mesh, *specs[name]))
    # Only those shards are left. XLA would delete a buffer that it was allowed to take.
    up = jax.make_array_from_single_device_arrays(*parts)
    del parts
    negated = jax.jit(jax.numpy.negative, donate_argnums=0)(up)
    assert_holds(negated, -stored["up"], on(mesh, "y", "x"))
    assert_holds(up, stored["up"], on(mesh, "y", "x"))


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


def test_transformed_shards_become_global_arrays_or_are_refused(processes, cluster, tmp_path):
    q_and_k = save_q_and_k(tmp_path)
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
    folder = write_folder(tmp_path / "model", [Tensor("norm", "F32", (5,)), *SQUARE_TENSORS])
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
