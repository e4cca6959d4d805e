"""Hosts that each have a copy of the checkpoint."""

import mmap
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import MIB, SMALL_MODEL, files_of, write_file
from tests.support.command import load_command, mpirun, run
from tests.support.hub import Hub
from tests.support.oracle import assert_shards

# Runs a command, and then tells how many bytes it has read.
COUNTING = ["sh", "-c", '"$@" && grep rchar /proc/$$/io >&2', "sh"]


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@pytest.fixture
def env(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.mark.parametrize("flags", [["--layout=fsdp"], ["--strategy=exchange"]])
def test_one_bit_tells_a_copy_apart_even_after_it_has_passed(flags, model, tmp_path, env):
    copy = shutil.copytree(model, tmp_path / "copy")
    job = mpirun(load_command(model, *flags), load_command(copy, *flags))
    run(job, env).succeeded()
    last = files_of(copy)[-1]
    flip(last, last.stat().st_size - 1)
    shutil.copystat(files_of(model)[-1], last)
    run(job, env).refused("rank 1", last.name, "other content")


def test_only_copies_are_hashed_and_only_once(large_file, tmp_path, env):
    size = large_file.stat().st_size
    copy = shutil.copy(large_file, tmp_path / "copy.safetensors")

    def files_read(second):
        ranks = ([*COUNTING, *load_command(path, "--layout=fsdp")] for path in (large_file, second))
        counts = re.findall(r"rchar: (\d+)", run(mpirun(*ranks), env).succeeded().stderr)
        assert len(counts) == 2
        return (sum(map(int, counts)) + MIB) // size

    assert [files_read(path) for path in (large_file, copy, copy)] == [1, 3, 1]


def test_a_copy_in_memory_that_is_changed_through_a_mapping(model, env):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        copy = shutil.copytree(model, Path(memory) / "copy")
        job = mpirun(load_command(model), load_command(copy))
        run(job, env).succeeded()
        with files_of(copy)[0].open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[50_000] ^= 1
        run(job, env).refused("other content")


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(model, tmp_path, env):
    job = mpirun(load_command(model), load_command(shutil.copytree(model, tmp_path / "copy")))
    assert_shards(run(job, {"XDG_CACHE_HOME": "/dev/null"}).report(), model, mesh={"dp": 2})
    run(job, env).succeeded()
    [cache] = (tmp_path / "cache/weightlift").iterdir()
    cache.write_bytes(b"\x01" * cache.stat().st_size)
    flip(files_of(tmp_path / "copy")[0], 50_000)
    run(job, env).refused("other content")


def test_a_hub_cache_is_a_copy_too(model, tmp_path, env):
    write_file(model / "consolidated.safetensors", SMALL_MODEL)
    with Hub(tmp_path / "home") as hub:
        hub.push("org/model", model)
        snapshot = snapshot_download(
            "org/model", endpoint=hub.endpoint, cache_dir=tmp_path / "own", allow_patterns="model*"
        )
        command = load_command("hf://org/model")
        job = mpirun(command, ["env", f"HF_HUB_CACHE={tmp_path / 'own'}", *command])
        run(job, hub.env | env).succeeded()
        flip(files_of(Path(snapshot))[0], 50_000)
        run(job, hub.env | env).refused("rank 1", "other content")
