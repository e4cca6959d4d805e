"""weightlift.jax.save, on two processes of two CPU devices each."""

import jax
import jax.experimental.layout
import jax.numpy as jnp
import numpy as np
import pytest

import weightlift.jax
from tests.support.checkpoints import write_folder
from tests.support.jax_processes import (
    SQUARE_TENSORS,
    Processes,
    like,
    on,
    raises,
    reference,
    square,
)
from tests.support.python_package import stored_bytes


@pytest.fixture(scope="module")
def processes():
    pair = Processes(2, devices=2)
    yield pair
    pair.close()


def shard_and_save(source, folder, spec):
    tree = {
        name: jax.make_array_from_callback(whole.shape, on(square(), *spec), whole.__getitem__)
        for name, whole in sorted(reference(source).items())
    }
    report = weightlift.jax.save(tree, folder, max_shard_size="1MB")
    with raises(FileExistsError, "overwrite"):
        weightlift.jax.save(tree, folder)
    return {file["writer"] for file in report["files"]}


@pytest.mark.slow
@pytest.mark.parametrize("spec", [(), (("x", "y"),), ("y", "x"), (None, "y")], ids=str)
def test_two_processes_save_bit_for_bit(processes, tmp_path, spec):
    source = write_folder(tmp_path / "source", SQUARE_TENSORS, files=2)
    assert processes.run(shard_and_save, source, tmp_path / "saved", spec) == [{0, 1}] * 2
    assert stored_bytes(tmp_path / "saved") == stored_bytes(source)
    forms = [
        {k: (v.shape, v.dtype) for k, v in reference(one).items()}
        for one in (source, tmp_path / "saved")
    ]
    assert forms[0] == forms[1]


def test_a_tree_goes_round_trip(tmp_path):
    matrix = jnp.arange(12.0).reshape(3, 4)
    columns = jax.experimental.layout.Format(
        jax.experimental.layout.Layout((1, 0)), matrix.sharding
    )
    tree = {"layers": [{"w": matrix}, {"w": jax.device_put(matrix, columns)}], "step": 3}
    tree |= {"host": np.arange(6, dtype=np.int16).reshape(2, 3).T, "none": jnp.ones((0, 2))}
    weightlift.jax.save(tree, tmp_path, dtype=jnp.bfloat16, names={"step": "global_step"})
    assert reference(tmp_path)["layers.1.w"].dtype == jnp.bfloat16
    abstract = jax.tree.map(lambda leaf: like(jnp.asarray(leaf)), tree)
    loaded = weightlift.jax.load(tmp_path, abstract, names={"step": "global_step"})
    jax.tree.map(np.testing.assert_array_equal, loaded, tree)


@pytest.mark.parametrize(
    ("make", "mention"),
    [
        (lambda: jax.random.key(0), "key_data"),
        (lambda: "text", "str"),
        (lambda: jnp.ones(2, jnp.int4), "int4"),
    ],
)
def test_leaves_that_are_refused(tmp_path, make, mention):
    with raises(TypeError, "'a.b'", mention):
        weightlift.jax.save({"a": {"b": make()}}, tmp_path)
