"""Layout files and meshes, as the command takes and refuses them."""

import pytest

from tests.support.checkpoints import Tensor, split, write_file, write_layout
from tests.support.command import load, plan, total
from tests.support.oracle import FSDP, assert_shards, mesh_flag, reported_shards


@pytest.fixture
def weights(tmp_path):
    tensors = [
        Tensor("five", "F32", (5, 3)),
        Tensor("ten", "F32", (10,)),
        Tensor("nibbles", "F4", (2, 12)),
    ]
    return write_file(tmp_path / "weights.safetensors", tensors)


def lengths(report, name):
    shards = reported_shards(report)
    return [shards[name, device][1][0] for device in range(4)]


def test_the_documented_uneven_splits(weights, tmp_path):
    report = load(weights, "--layout", "fsdp", devices="4xcpu").report()
    assert lengths(report, "five") == [2, 2, 1, 0]
    layout = write_layout(tmp_path, [split("ten", 0, "a", "b")])
    report = load(weights, "--layout", layout, "--mesh", "a=2,b=2", devices="4xcpu").report()
    assert lengths(report, "ten") == [3, 2, 3, 2]


@pytest.mark.parametrize("mesh", [{"dp": 2, "fsdp": 3}, {"fsdp": 3, "dp": 2}])
def test_fsdp_replicates_over_other_axes(model, mesh):
    report = load(model, "--layout", "fsdp", mesh_flag(mesh), devices="6xcpu").report()
    assert_shards(report, model, FSDP, mesh)


def test_the_first_rule_that_matches_the_whole_name_wins(weights, tmp_path):
    rules = [
        {"match": "fiv", "skip": True, "optional": True},
        split("ten", 0, "x"),
        {"match": "t.*|n.*", "skip": True},
    ]
    report = load(weights, "--layout", write_layout(tmp_path, rules), devices="4xcpu").report()
    assert lengths(report, "five") == [5, 5, 5, 5]
    assert lengths(report, "ten") == [3, 3, 3, 1]
    assert (int(report["tensors"]), int(report["skipped_tensors"])) == (2, 1)


def test_skipped_tensors_are_not_read(large_file, tmp_path):
    rules = [{"match": "layer[01]", "skip": True}]
    report = load(large_file, "--layout", write_layout(tmp_path, rules)).report()
    assert_shards(report, large_file, rules)
    assert 3 * total(report, "storage_bytes") == int(report["checkpoint_bytes"])


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_rule_that_matches_nothing_is_refused_unless_optional(weights, tmp_path, ranks):
    rules = [split("ten", 0, "x"), split("elevn", 0, "x")]
    layout = write_layout(tmp_path, rules)
    load(weights, "--layout", layout, devices="2xcpu", ranks=ranks).refused("elevn", '"optional"')
    layout = write_layout(tmp_path, [rules[0], rules[1] | {"optional": True}])
    report = load(weights, "--layout", layout, devices="2xcpu", ranks=ranks).report()
    assert_shards(report, weights, rules, {"x": 2 * (ranks or 1)})
    assert report["warnings"] == []


BAD_RULES = {
    "cut_inside_a_byte": (split("nibbles", 1, "x"), ["nibbles", "byte"]),
    "cut_inside_a_granule": (split("ten", 0, "x", granule=4), ["ten", "granule"]),
    "granule_of_zero": (split("ten", 0, "x", granule=0), ["granule"]),
    "segments_do_not_add_up": (split("ten", 0, "x", segments=[4, 4]), ["ten", "segments"]),
    "no_such_dimension": (split("five", 2, "x"), ["five", "dim"]),
    "no_such_axis": (split("ten", 0, "pipeline"), ["pipeline"]),
    "axis_used_twice": (split("ten", 0, "x", "x"), ["'x'"]),
    "bad_pattern": (split("ten(", 0, "x"), ["ten("]),
    "unknown_field": (split("ten", 0, "x", granularity=2), ["granularity"]),
}


@pytest.mark.parametrize("kind", BAD_RULES)
def test_a_bad_rule_is_refused_by_plan_and_load_alike(weights, tmp_path, kind):
    rule, mentions = BAD_RULES[kind]
    flags = ["--layout", write_layout(tmp_path, [rule]), "--mesh", "x=4"]
    error = load(weights, *flags, devices="4xcpu").refused(*mentions)
    assert plan(weights, *flags, devices="4xcpu").refused() == error


@pytest.mark.parametrize(
    ("text", "mention"), [('{"rules": [', "JSON"), ('{"version": 2}', "version"), ("", "")]
)
def test_a_bad_layout_file_is_named(weights, tmp_path, text, mention):
    (tmp_path / "my.rules").write_text(text)
    load(weights, "--layout", tmp_path / "my.rules").refused("my.rules", mention)


def test_a_layout_that_is_neither_preset_nor_file(weights):
    load(weights, "--layout", "fdsp").refused("fdsp", "fsdp")


@pytest.mark.parametrize(
    ("mesh", "mention"),
    [("fsdp=3", "devices"), ("dp=4", "fsdp"), ("fsdp=2,fsdp=2", "fsdp"), ("fsdp", "mesh")],
)
def test_a_bad_mesh_is_refused(weights, mesh, mention):
    load(weights, "--layout", "fsdp", "--mesh", mesh, devices="4xcpu").refused(mention)
