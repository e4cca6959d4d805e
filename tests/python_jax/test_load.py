"""weightlift.jax.load on one process of four CPU devices."""

import gc
import re
import warnings
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from safetensors.numpy import save_file

import weightlift.jax
from tests.support.checkpoints import MIB, Tensor, write_file, write_folder, write_sparse
from tests.support.jax_processes import (
    DTYPES,
    Processes,
    addresses,
    assert_holds,
    like,
    mesh_of,
    on,
    raises,
    reference,
)
from weightlift import _fill, _jax_leaves

TENSORS = [
    Tensor("embed", "BF16", (64, 48)),
    Tensor("layers.0.up", "F32", (8, 12, 16)),
    Tensor("layers.1.up", "F32", (8, 12, 16)),
    Tensor("step", "I32", ()),
    Tensor("empty", "F16", (0, 4)),
    Tensor("count", "I64", (4,)),
]
Layer = namedtuple("Layer", "up")


@pytest.fixture(scope="module")
def process():
    processes = Processes(1, devices=4)
    yield processes
    processes.close()


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", TENSORS, files=2, misalignment=3)


def single(number):
    return jax.sharding.SingleDeviceSharding(jax.devices()[number])


def keeps_the_tree_and_names_tensors_by_path(folder):
    stored, rows = reference(folder), on(mesh_of([0, 1, 2, 3], "x"), "x")
    tree = {
        "layers": [Layer(like(stored["layers.0.up"], rows)), Layer(stored["layers.1.up"])],
        "embed": jax.device_put(jnp.zeros_like(stored["embed"]), rows),
        "step": like(stored["step"], single(2)),
        "empty": like(stored["empty"], rows),
        "absent": None,
    }
    loaded = weightlift.jax.load(folder, tree)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert_holds(loaded["layers"][0].up, stored["layers.0.up"], rows)
    assert_holds(loaded["layers"][1].up, stored["layers.1.up"], single(0))
    assert_holds(loaded["embed"], stored["embed"], rows)
    assert_holds(loaded["step"], stored["step"], single(2))
    assert_holds(loaded["empty"], stored["empty"], rows)
    assert weightlift.jax.load(folder, {}) == {}


def follows_the_default_device_and_the_current_mesh(folder):
    embed = reference(folder)["embed"]
    with jax.default_device(jax.devices()[3]):
        assert_holds(weightlift.jax.load(folder, {"embed": like(embed)})["embed"], embed, single(3))
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    tree = {"embed": like(embed, on(mesh.abstract_mesh, "y", "x"))}
    with jax.set_mesh(mesh):
        loaded = weightlift.jax.load(folder, tree)
    assert_holds(loaded["embed"], embed, on(mesh, "y", "x"))
    with raises(ValueError, "'embed'", "abstract"):
        weightlift.jax.load(folder, tree)


def fills_random_shardings_of_one_tensor_at_once(folder):
    whole, generator = reference(folder)["layers.0.up"], np.random.default_rng(0)
    shardings = []
    for _ in range(40):
        shape = [(1,), (2,), (4,), (2, 2), (1, 2), (4, 1)][generator.integers(6)]
        numbers = generator.permutation(4)[: np.prod(shape)].reshape(shape)
        mesh = mesh_of(numbers, *"xy"[: len(shape)])
        spec = [(), (), (), ()]  # Axes in the last one are left out.
        for axis in generator.permutation(mesh.axis_names):
            spec[generator.integers(4)] += (str(axis),)
        shardings.append(on(mesh, *spec[:3]))
    tree = [like(whole, sharding) for sharding in shardings]
    loaded = weightlift.jax.load(folder, tree, names=lambda _: "layers.0.up")
    for array, sharding in zip(loaded, shardings, strict=True):
        assert_holds(array, whole, sharding)


def maps_names(folder):
    stored = reference(folder)
    tree = {"head": like(stored["embed"]), "step": like(stored["step"])}
    loaded = weightlift.jax.load(folder, tree, names={"head": "embed"})
    assert_holds(loaded["head"], stored["embed"], single(0))
    assert_holds(loaded["step"], stored["step"], single(0))
    with raises(ValueError, "'haed'"):
        weightlift.jax.load(folder, tree, names={"haed": "embed"})
    with raises(ValueError, "'head'", "'embedding'", "the closest is 'embed'"):
        weightlift.jax.load(folder, tree, names={"head": "embedding"})


def gives_every_dtype_without_a_copy(folder):
    path = write_file(folder / "all.safetensors", [Tensor(d, d, (6, 12)) for d in DTYPES])
    stored, sharding = reference(path), on(mesh_of([[3, 1], [0, 2]], "x", "y"), "x", "y")
    tree = {name: like(whole, sharding) for name, whole in stored.items()}
    with jax.enable_x64(), mock.patch.object(_fill, "fill", wraps=_fill.fill) as fill:
        loaded = weightlift.jax.load(path, tree)
    for name, whole in stored.items():
        assert_holds(loaded[name], whole, sharding)
        written = {shard.address for shard in fill.call_args.args[3][name]}
        assert name == "F4" or set(addresses(loaded[name])) == written, name


def donating_an_array_leaves_its_replicas_and_twins_alone(folder):
    mesh = mesh_of([[0, 1], [2, 3]], "x", "y")
    whole = reference(folder)["layers.0.up"]
    tree = [like(whole, on(mesh, "x"))] * 2
    donated, twin = weightlift.jax.load(folder, tree, names=lambda _: "layers.0.up")
    assert len({*addresses(donated), *addresses(twin)}) == 2
    with warnings.catch_warnings(action="error"):
        negated = jax.jit(jnp.negative, donate_argnums=0)(donated).block_until_ready()
    assert donated.is_deleted()
    assert_holds(negated, -whole, on(mesh, "x"))
    assert_holds(twin, whole, on(mesh, "x"))


def frees_large_arrays_one_by_one(folder):
    def resident():
        gc.collect()
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    write_sparse(path := folder / "large.safetensors", [Tensor(n, "U8", (64 * MIB,)) for n in "ab"])
    tree = dict.fromkeys("ab", jax.ShapeDtypeStruct((64 * MIB,), "uint8"))
    loaded = weightlift.jax.load(path, tree)
    for name in "ab":
        before = resident()
        del loaded[name]
        assert before - resident() > 60 * MIB, name


def casts_to_each_leafs_type(folder):
    whole = np.random.default_rng(0).normal(0, 1e5, (64, 36)).astype(np.float32)
    save_file({"w": whole}, path := folder.parent / "f")
    mesh = mesh_of([0, 1, 2, 3], "x")
    tree = {
        dtype: jax.ShapeDtypeStruct(whole.shape, dtype, sharding=on(mesh, *spec))
        for dtype, spec in [("float16", [None, "x"]), ("bfloat16", []), ("float32", [])]
    }
    with pytest.warns(UserWarning, match="infinite") as caught:
        loaded = weightlift.jax.load(path, tree, names=lambda _: "w", allow_overflow=True)
    assert [warning.filename for warning in caught] == [__file__]
    for dtype, leaf in tree.items():
        with np.errstate(over="ignore"):
            assert_holds(loaded[dtype], whole.astype(leaf.dtype), leaf.sharding)


def refuses_leaves_by_name_before_reading(folder):
    stored, mesh = reference(folder), mesh_of([0, 1, 2], "x")
    embed, struct = stored["embed"], jax.ShapeDtypeStruct
    transposed = Format(Layout((1, 0)), single(0))
    cases = [
        ({"embedd": like(embed)}, ValueError, "no such tensor"),
        ({"embed": like(embed.T)}, ValueError, "(48, 64)", "(64, 48)"),
        ({"embed": struct(embed.shape, "int16")}, TypeError, "int16", "bfloat16"),
        ({"step": struct((), "float32")}, TypeError, "float32", "int32"),
        ({"embed": 3}, TypeError, "not int"),
        ({"count": like(stored["count"])}, ValueError, "X64"),
        ({"count": struct((4,), "int32")}, ValueError, "X64"),
        ({"embed": like(embed, on(mesh).with_memory_kind("pinned_host"))}, ValueError, "pinned"),
        ({"embed": like(embed, transposed)}, ValueError, "row-major"),
        ({"embed": like(embed, on(mesh, "x"))}, ValueError, "64"),
    ]
    with mock.patch.object(_fill, "fill") as fill:
        for tree, kind, *mentions in cases:
            with raises(kind, repr(*tree), *mentions):
                weightlift.jax.load(folder, {"step": like(stored["step"])} | tree)
        with raises(ValueError, "'w.0'", "'w.9'", "and 2 more"):
            weightlift.jax.load(folder, {"w": [like(embed)] * 12})
        with raises(FileNotFoundError, "nowhere"):
            weightlift.jax.load(folder / "nowhere", {"embed": like(embed)})
    fill.assert_not_called()


@pytest.mark.parametrize(
    "check",
    [
        keeps_the_tree_and_names_tensors_by_path,
        follows_the_default_device_and_the_current_mesh,
        fills_random_shardings_of_one_tensor_at_once,
        maps_names,
        gives_every_dtype_without_a_copy,
        donating_an_array_leaves_its_replicas_and_twins_alone,
        frees_large_arrays_one_by_one,
        casts_to_each_leafs_type,
        refuses_leaves_by_name_before_reading,
    ],
)
def test_load(process, folder, check):
    process.run(check, folder)


def test_only_cpu_and_cuda_devices_are_filled():
    def device(platform, version):
        client = SimpleNamespace(platform_version=version)
        return SimpleNamespace(platform=platform, client=client, local_hardware_id=3)

    assert _jax_leaves.engine_device(device("gpu", "PJRT C API\ncuda 12090")) == "cuda:3"
    for platform, version in [("tpu", "TPU v5"), ("gpu", "PJRT C API\nrocm 70000")]:
        with raises(ValueError, f"the platform {platform}"):
            _jax_leaves.engine_device(device(platform, version))
