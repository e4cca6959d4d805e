"""Checkpoints, good and bad, through the whole command. The scanner's own tests have more kinds."""

import hashlib
import os

import pytest

from tests.support import checkpoints
from tests.support.checkpoints import BITS, GIB, MIB, SMALL_MODEL, Tensor, write_file
from tests.support.command import load, plan, total, weightlift
from tests.support.oracle import FSDP, assert_shards, reported_shards

SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("devices", ["3xcpu", "3xcuda"])
def test_every_dtype(tmp_path, stand_in, devices):
    assert len(BITS) == 22
    path = write_file(tmp_path / "all.safetensors", [Tensor(t.lower(), t, (7, 12)) for t in BITS])
    report = load(path, "--layout", "fsdp", devices=devices, env=stand_in.env()).report()
    assert_shards(report, path, FSDP, {"fsdp": 3})


@pytest.mark.parametrize("edit", ["// mine\n{}", "{},"])
def test_json_that_was_edited_wrongly_is_refused_with_the_usual_causes(model, edit):
    (model / "config.json").write_text(edit.format('{"model_type": "llama"}'))
    load(model, "--layout", "tp").refused("config.json", "comments or trailing commas")
    index = model / "model.safetensors.index.json"
    index.write_text(edit.format(index.read_text()))
    load(model).refused(index, "comments or trailing commas")


def test_a_folder_its_index_or_one_of_its_files(model):
    assert_shards(load(model).report(), model)
    assert_shards(load(model / "model.safetensors.index.json").report(), model)
    assert_shards(load(model / SECOND).report(), model / SECOND)


def test_a_variant_is_loaded_only_when_asked_for(tmp_path):
    plain = write_file(tmp_path / "model.safetensors", [Tensor("w", "F32", (4, 4))])
    half = write_file(tmp_path / "model.fp16.safetensors", [Tensor("w", "F16", (4, 4))])
    assert_shards(load(tmp_path).report(), plain)
    assert_shards(load(tmp_path, "--variant", "fp16").report(), half)
    load(tmp_path, "--variant", "bf16").refused("bf16")


def test_trailing_bytes_are_loaded_only_when_allowed(tmp_path):
    clean = write_file(tmp_path / "clean.safetensors", SMALL_MODEL)
    padded = tmp_path / "padded.safetensors"
    padded.write_bytes(clean.read_bytes() + bytes(321))
    load(padded).refused("padded.safetensors", "321", "--allow-trailing-bytes")
    assert_shards(load(padded, "--allow-trailing-bytes").report(), clean)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n"
DAMAGE = {
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 777), ["truncated", "777"]),
    "absent": (lambda path: path.unlink(), []),
    "lfs_pointer": (lambda path: path.write_text(LFS_POINTER), ["git lfs pull"]),
    "other_tensors": (lambda path: write_file(path, [Tensor("other", "U8", (1,))]), [".weight"]),
    "named_pipe": (replace_with_pipe, ["regular file"]),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_refused_before_any_gpu_memory_is_taken(model, stand_in, kind):
    # A good load first, to show that the log would tell.
    load(model, devices="cuda", env=stand_in.env()).succeeded()
    assert stand_in.calls("cuMemCreate") > 0
    stand_in.clear_log()

    damage, mentions = DAMAGE[kind]
    damage(model / SECOND)
    error = load(model, devices="cuda", env=stand_in.env()).refused(SECOND, *mentions)
    assert stand_in.calls("cuMemCreate") == 0
    assert plan(model).refused() == error
    assert weightlift("inspect", model).refused() == error


def test_a_bad_checkpoint_is_refused_once_under_mpirun(model, stand_in):
    os.truncate(model / SECOND, 1000)
    load(model, devices="cuda", ranks=4, env=stand_in.env()).refused(SECOND, "truncated")
    assert stand_in.calls("cuMemCreate") == 0


@pytest.mark.slow
def test_a_tensor_over_4_gib(tmp_path):
    rows, width, lead = 4100, MIB, 4096
    tensors = [Tensor("lead", "U8", (lead,)), Tensor("huge", "U8", (rows, width))]
    path = tmp_path / "huge.safetensors"
    start = checkpoints.write_sparse(path, [*tensors, Tensor("tail", "U8", (8,))]) + lead
    marks = {0: b"first", 2047: b"below 2G", 2048: b"at 2G", 4096: b"at 4G", 4099: b"last"}
    with path.open("r+b") as file:
        for row, mark in {**marks, rows: b"the tail"}.items():
            file.seek(start + row * width)
            file.write(mark)
    expected = hashlib.sha256()
    for row in range(rows):
        expected.update(marks.get(row, b"").ljust(width, b"\0"))

    result = load(path)
    if result.status == 2 and "short" in result.stderr:
        pytest.skip(f"this machine lacks the memory: {result.stderr}")
    report = result.report()
    shards = reported_shards(report)
    assert shards["huge", 0] == ("U8", [rows, width], expected.hexdigest())
    assert shards["tail", 0][2] == hashlib.sha256(b"the tail").hexdigest()
    assert total(report, "storage_bytes") > 4 * GIB
