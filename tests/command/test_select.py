"""--select, and which of the command's two programs runs."""

import shutil

import pytest

from tests.support import checkpoints
from tests.support.checkpoints import KIB, Tensor, write_file
from tests.support.command import run
from tests.support.oracle import expected_shards


@pytest.fixture
def path(tmp_path):
    tensors = [Tensor(f"layer.{i}.{kind}", "F32", (64, 64)) for i in range(12) for kind in "wb"]
    checkpoints.make_cached(path := write_file(tmp_path / "model.safetensors", tensors))
    return path


@pytest.mark.parametrize("launcher", [[], ["mpirun", "-np", 2]])
def test_only_the_selected_tensors_are_read(path, launcher):
    flags = ["--select", r".*\.w", "--strategy", "exchange", "--digest", "--json"]
    report = run([*launcher, "weightlift", "load", path, *flags]).report()
    expected = {
        name: shard[2] for (name, _), shard in expected_shards(path).items() if name[-1] == "w"
    }
    assert {shard["name"]: shard["sha256"] for shard in report["shards"]} == expected
    assert int(report["skipped_tensors"]) == 12
    assert sum(int(host["storage_bytes"]) for host in report["hosts"]) == 12 * 16 * KIB


def test_plan_counts_only_the_selected_tensors(path):
    report = run(["weightlift", "plan", path, "--select", r"layer\.1\..*", "--json"]).report()
    assert (int(report["tensors"]), int(report["hosts"][0]["storage_bytes"])) == (2, 32 * KIB)


def test_a_pattern_that_cannot_be_meant_is_refused(path):
    run(["weightlift", "load", path, "--select", "layer.1"]).refused(
        "matches no tensor", "whole name"
    )
    run(["weightlift", "load", path, "--select", "("]).refused("not a regular expression")


def test_a_local_load_needs_no_network_library(path, tmp_path):
    alone = shutil.copy(shutil.which("weightlift"), tmp_path)
    libraries = run(["ldd", alone]).succeeded().stdout
    assert "libprotobuf" in libraries
    assert "grpc" not in libraries
    assert "curl" not in libraries
    run([alone, "load", path]).succeeded()
    run([alone, "load", "http://127.0.0.1:1/model"]).refused("weightlift-net", "same folder")
