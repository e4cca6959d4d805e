"""A real sharded save of torch's, in which each tensor is spread over the ranks' files."""

import shutil
import sys

import pytest

from tests.support.checkpoints import files_of, split, write_layout
from tests.support.command import ROOT, load, run, weightlift
from tests.support.oracle import FSDP, assert_shards, expected_shards, mesh_flag, reported_shards

pytestmark = pytest.mark.slow

MESH = {"x": 2, "y": 2}
# The placements of save_with_torch.py: these over one axis of 4, and those over MESH.
FLAT_RULES = [split("rows|uneven_rows", 0, "x"), split("uneven_columns", 1, "x")]
MESH_RULES = [
    {"match": "tiles", "split": [{"dim": 0, "axes": ["x"]}, {"dim": 1, "axes": ["y"]}]},
    {"match": "crossed_tiles", "split": [{"dim": 2, "axes": ["x"]}, {"dim": 1, "axes": ["y"]}]},
    split("nested_rows", 0, "x", "y"),
    split("half_replicated", 0, "y"),
    {"match": "replicated"},
]
SKIP_THE_REST = {"match": ".*", "skip": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    run([sys.executable, ROOT / "tests/support/save_with_torch.py", folder]).succeeded()
    assert len(files_of(folder / "save")) == 4
    return folder


@pytest.mark.parametrize(("rules", "mesh"), [(FLAT_RULES, {"x": 4}), (MESH_RULES, MESH)])
def test_the_oracle_and_weightlift_split_as_dtensor_does(saved, tmp_path, rules, mesh):
    rules = [*rules, SKIP_THE_REST]
    from_torch = {
        (name, rank): shard
        for rank in range(4)
        for (name, _), shard in expected_shards(saved / f"rank{rank}.safetensors").items()
    }
    from_oracle = expected_shards(saved / "whole.safetensors", rules, mesh)
    assert len(from_oracle) >= 12
    assert from_oracle == {key: from_torch[key] for key in from_oracle}

    flags = [mesh_flag(mesh), "--layout", write_layout(tmp_path, rules)]
    assert (
        reported_shards(load(saved / "save", "--files=4", *flags, devices="4xcpu").report())
        == from_oracle
    )


def test_pieces_are_assembled_into_whole_tensors(saved):
    assert_shards(load(saved / "save", "--files=4").report(), saved / "whole.safetensors")


def test_resharding_onto_three_ranks(saved):
    report = load(saved / "save", "--files=4", "--layout", "fsdp", ranks=3).report()
    assert_shards(report, saved / "whole.safetensors", FSDP, {"fsdp": 3})


def test_resharding_across_the_saved_cuts_onto_gpus(saved, stand_in, tmp_path):
    rules = [split(".*", -1, "tp")]
    layout = write_layout(tmp_path, rules)
    report = load(
        saved / "save", "--files=4", "--layout", layout, devices="3xcuda", env=stand_in.env()
    ).report()
    assert_shards(report, saved / "whole.safetensors", rules, {"tp": 3})
    stand_in.assert_used_correctly()


def test_inspect_shows_whole_shapes_and_the_file_of_each_piece(saved):
    tensors = weightlift("inspect", saved / "save", "--files=4", "--json").report()["tensors"]
    tiles = next(tensor for tensor in tensors if tensor["name"] == "tiles")
    assert tiles["shape"] == ["37", "51"]
    assert sorted(tiles["files"]) == [path.name for path in files_of(saved / "save")]


@pytest.mark.parametrize("rank", range(4))
def test_a_save_that_lacks_a_rank_is_refused(saved, tmp_path, rank):
    copy = shutil.copytree(saved / "save", tmp_path / "save")
    files_of(copy)[rank].unlink()
    load(copy).refused("gap", "every rank")


def test_a_save_that_holds_a_piece_twice_is_refused(saved, tmp_path):
    copy = shutil.copytree(saved / "save", tmp_path / "save")
    first = files_of(copy)[0]
    shutil.copy(first, first.with_name(first.name.replace("shard-00001", "shard-00005")))
    load(copy).refused("overlap", "shard-00001", "shard-00005")
