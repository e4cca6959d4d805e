"""Folders whose names leave open which files count, or whether all of them are there."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightlift
from tests.support.checkpoints import SMALL_MODEL, files_of, write_file
from tests.support.command import load, plan
from tests.support.command import weightlift as command
from tests.support.families import LLAMA, llama_tensors, write_config, write_model
from tests.support.hub import Hub
from tests.support.oracle import assert_shards

INDEX = "model.safetensors.index.json"
WHOLE = {"w": np.arange(32, dtype=np.float32).reshape(8, 4)}


@pytest.fixture(params=["disk", "web", "web with no index page", "s3", "hub"])
def load_from_store(request, tmp_path):
    """Loads a folder as it is now, from one kind of storage."""

    def from_store(folder):
        if request.param == "disk":
            return load(folder)
        if request.param == "s3":
            s3 = request.getfixturevalue("s3")
            return load(s3.upload(folder), env=s3.env)
        if request.param == "hub":
            with Hub(tmp_path / "home") as hub:
                hub.push("org/model", folder)
                return load("hf://org/model", env=hub.env)
        nginx = request.getfixturevalue("nginx")
        return load(nginx.serve(folder, autoindex=request.param == "web"))

    return from_store


def test_a_single_file_beside_shards(load_from_store, model):
    shards = files_of(model)
    sharded = load(model).report()["shards"]
    single = write_file(model / "model.safetensors", SMALL_MODEL, seed=1)
    load_from_store(model).refused("'model.safetensors'", INDEX, "give the path")

    write_config(model, {"transformers_weights": INDEX})
    assert load_from_store(model).report()["shards"] == sharded
    write_config(model, {"transformers_weights": single.name})
    assert_shards(load_from_store(model).report(), single)

    write_config(model, {})
    for shard in shards:
        shard.unlink()
    assert_shards(load_from_store(model).report(), single)


@pytest.mark.parametrize(
    "name", ["tuned.safetensors", "tuned/model.safetensors", "V1.5/model.safetensors"]
)
def test_the_config_may_name_any_file(name, load_from_store, model):
    named = write_file(model / name, SMALL_MODEL, seed=1)
    write_config(model, {"transformers_weights": name})
    assert_shards(load_from_store(model).report(), named)


def test_weights_that_the_config_names_must_be_there(load_from_store, model):
    write_config(model, {"transformers_weights": "converted.safetensors"})
    load_from_store(model).refused("converted.safetensors")


def save_by_rows(folder, tensors, ranks=4):
    """As torch saves what FSDP holds. Returns the ranks' files."""
    folder.mkdir()
    for rank in range(ranks):
        pieces, info = {}, {}
        for name, whole in tensors.items():
            rows = -(-len(whole) // ranks)
            pieces[name] = whole[rank * rows : (rank + 1) * rows]
            info[name] = {"saved_offsets": [rank * rows] + [0] * (whole.ndim - 1)}
        path = folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(pieces, path, {"DCP_SHARDING_INFO": json.dumps(info)})
    return files_of(folder)


def test_a_torch_save_needs_its_number_of_files(cluster, tmp_path):
    save = tmp_path / "save"
    files = save_by_rows(save, WHOLE)
    cluster.add_worker("node0")
    error = load(save).refused("4 ranks", "--files N")
    assert plan(save).refused() == command("inspect", save).refused() == error
    cluster.cli("load", save, "--hosts=1").refused("--files N")
    for call in weightlift.load, weightlift.stream:
        with pytest.raises(ValueError, match="files=N"):
            call(save, framework="numpy")

    cluster.cli("load", save, "--hosts=1", "--files=4").succeeded()
    assert np.array_equal(weightlift.load(save, framework="numpy", files=4)["w"], WHOLE["w"])
    files[-1].unlink()
    load(save).refused("3 ranks")
    load(save, "--files=4").refused("3 weight files", "says 4")


def test_a_wrong_number_is_refused_even_with_an_index(model):
    load(model, "--files=2").succeeded()
    load(model, "--files=3").refused("2 weight files")


def test_the_familys_config_proves_a_torch_save_whole(tmp_path):
    whole = write_model(tmp_path / "whole")
    files = save_by_rows(tmp_path / "save", load_file(whole / "model.safetensors"))
    save = write_config(tmp_path / "save", LLAMA)

    def digests(folder):
        report = load(folder, "--layout=tp", devices="2xcpu").report()
        return sorted((shard["name"], shard["sha256"]) for shard in report["shards"])

    assert digests(save) == digests(whole)
    files[-1].unlink()
    for devices in "cpu", "2xcpu":
        load(save, "--layout=tp", devices=devices).refused()


@pytest.mark.parametrize("last", ["layers.1.", "layers.1.mlp", "layers.1.input_layernorm"])
def test_the_familys_config_proves_a_series_whole(last, tmp_path):
    for part in 0, 1:
        tensors = [tensor for tensor in llama_tensors() if (last in tensor.name) == part]
        path = write_file(tmp_path / f"weights.0{part}.safetensors", tensors)
    write_config(tmp_path, LLAMA)
    load(tmp_path).refused("no count")
    load(tmp_path, "--layout=tp").succeeded()
    path.unlink()
    load(tmp_path, "--layout=tp").refused()


@pytest.mark.slow
def test_a_modules_shapes_prove_it_whole(tmp_path):
    import torch

    from weightlift.torch import load_into

    files = save_by_rows(tmp_path / "save", WHOLE)
    state = {"w": torch.zeros(8, 4)}
    load_into(state, tmp_path / "save")
    assert np.array_equal(state["w"], WHOLE["w"])

    # A key that is not stored may have been in a lost file.
    more = state | {"bias": torch.zeros(4)}
    with pytest.raises(ValueError, match=r"'bias'.*files=N"):
        load_into(more, tmp_path / "save", strict=False)
    assert load_into(more, tmp_path / "save", strict=False, files=4).missing_keys == ["bias"]
    files[-1].unlink()
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_into(state, tmp_path / "save")


@pytest.mark.slow
def test_a_trees_shapes_prove_it_whole(tmp_path):
    import jax

    import weightlift.jax

    files = save_by_rows(tmp_path / "save", WHOLE)
    tree = {"w": jax.ShapeDtypeStruct((8, 4), "float32")}
    assert np.array_equal(weightlift.jax.load(tmp_path / "save", tree)["w"], WHOLE["w"])
    files[-1].unlink()
    with pytest.raises(ValueError, match="its shape is"):
        weightlift.jax.load(tmp_path / "save", tree)
