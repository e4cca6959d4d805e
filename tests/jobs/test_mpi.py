"""Jobs of several ranks: what they share, and how they end when one of them cannot go on."""

import contextlib
import errno
import os
import shutil
import signal
import socket

import pytest

from tests.support.checkpoints import (
    MIB,
    SMALL_MODEL,
    Tensor,
    split,
    write_file,
    write_folder,
    write_layout,
)
from tests.support.command import devices_of, load, load_command, mpirun, run, started, total
from tests.support.oracle import FSDP, assert_shards

SECOND = "model-00002-of-00002.safetensors"


def rank(number):
    return f"rank {number} on {socket.gethostname()}"


def test_more_ranks_than_tensors_or_rows(tmp_path):
    path = write_file(tmp_path / "one.safetensors", [Tensor("only", "F32", (2, 3))])
    report = load(path, "--layout", "fsdp", ranks=5).report()
    assert_shards(report, path, FSDP, {"fsdp": 5})
    assert [int(device["weight_bytes"]) for device in devices_of(report)] == [12, 12, 0, 0, 0]
    assert [int(host["storage_bytes"]) for host in report["hosts"]][2:] == [0, 0, 0]


@pytest.mark.parametrize(("layout", "passes"), [("fsdp", 1), ("replicate", 2)])
def test_each_rank_reads_only_its_part_and_only_once(large_file, layout, passes):
    report = load(large_file, "--layout", layout, devices="2xcpu", ranks=2).report()
    assert_shards(report, large_file, layout, {layout: 4})
    assert report["strategy"] == "local"
    assert total(report, "storage_bytes") == passes * int(report["checkpoint_bytes"])
    assert total(report, "sent_bytes") == 0


def test_ranks_on_one_machine_divide_its_gpus(model, stand_in):
    report = load(model, "--layout", "fsdp", devices="cuda", ranks=2, env=stand_in.env()).report()
    assert [len(host["devices"]) for host in report["hosts"]] == [2, 2]
    assert len({device["uuid"] for device in devices_of(report)}) == 4
    assert_shards(report, model, FSDP, {"fsdp": 4})


def test_more_ranks_than_gpus(model, stand_in):
    load(model, devices="cuda", ranks=3, env=stand_in.env(devices=2)).refused("GPU")


def test_ranks_may_have_their_own_copies(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    job = mpirun(*(load_command(path, "--layout", "fsdp") for path in (model, copy)))
    assert_shards(run(job).report(), model, FSDP, {"fsdp": 2})


def test_a_copy_that_is_another_fine_tune_is_refused(model, stand_in, tmp_path):
    tuned = write_folder(tmp_path / "tuned", SMALL_MODEL, files=2, seed=1)
    job = mpirun(*(load_command(path, devices="cuda") for path in (model, model, tuned, model)))
    run(job, stand_in.env()).refused(rank(2), tuned)
    assert stand_in.calls("cuMemCreate") == 0


@pytest.mark.parametrize("difference", ["absent", "size", "header"])
def test_a_copy_with_a_different_file_is_refused(model, tmp_path, difference):
    file = shutil.copytree(model, tmp_path / "copy") / SECOND
    if difference == "absent":
        file.unlink()
    elif difference == "size":
        os.truncate(file, file.stat().st_size - 1)
    else:
        file.write_bytes(file.read_bytes().replace(b'"F32"', b'"I32"', 1))
    flags = ["--strategy", "local" if difference == "absent" else "auto"]
    job = mpirun(load_command(model, *flags), load_command(file.parent, *flags))
    run(job).refused(rank(1), file)


def test_ranks_with_different_layouts_are_refused(model):
    job = mpirun(load_command(model, "--layout", "fsdp"), load_command(model))
    run(job).refused("rank 1", "layout")


def test_layout_files_are_compared_by_content(model, tmp_path):
    def job(*rules):
        layouts = [write_layout(tmp_path, [rule], f"{i}.json") for i, rule in enumerate(rules)]
        return run(mpirun(*(load_command(model, "--layout", layout) for layout in layouts)))

    rows, columns = split("up.weight", 0, "tp"), split("up.weight", 1, "tp")
    assert_shards(job(rows, rows).report(), model, [rows], {"tp": 2})
    job(rows, columns).refused("rank 1", "layout")


def test_a_bad_flag_is_reported_once(model):
    load(model, "--staging-bytes", "lots", ranks=3).refused("lots")


def test_a_bad_flag_on_one_rank_ends_the_job(model):
    run(mpirun(load_command(model), load_command(model, "--no-such-flag"))).refused("no-such-flag")


@contextlib.contextmanager
def held_job(gate, path):
    """A running job of three ranks, and the read at which each is held, in rank order."""
    with started(mpirun(*[[*gate.at(29 * MIB), *load_command(path)]] * 3)) as job:
        yield job, sorted((gate.wait() for _ in range(3)), key=lambda read: read.rank)


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.slow
def test_a_failed_read_ends_all_ranks_even_those_stuck_in_theirs(large_file, gate, failing):
    with held_job(gate, large_file) as (job, reads):
        reads[failing].fail(errno.EIO)
        job.finish().failed(rank(failing), large_file, os.strerror(errno.EIO))


def test_a_failure_after_the_others_have_read_everything_is_no_success(large_file, gate):
    with held_job(gate, large_file) as (job, reads):
        reads[0].release()
        reads[2].release()
        reads[1].fail(errno.EIO)
        job.finish().failed(rank(1))


def test_of_several_failures_one_is_printed(large_file, gate):
    with held_job(gate, large_file) as (job, reads):
        for read in reads:
            with contextlib.suppress(BrokenPipeError):  # The job may have ended already.
                read.fail(errno.EIO)
        job.finish().failed(os.strerror(errno.EIO))


@pytest.mark.slow
def test_a_stalled_rank_0_is_named_by_another(large_file, gate):
    command = [*gate.at(29 * MIB), *load_command(large_file, "--stall-timeout", "3")]
    with started(mpirun(command, command)) as job:
        first = min((gate.wait() for _ in range(2)), key=lambda read: read.rank)
        os.kill(first.pid, signal.SIGSTOP)
        job.finish().failed("rank 0 has stalled")


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_ends_the_job(large_file, gate, killed):
    with held_job(gate, large_file) as (job, reads):
        os.kill(reads[killed].pid, signal.SIGKILL)
        result = job.finish()
        for read in reads:
            read.wait_for_exit()
    assert result.status != 0
    # The dead cannot speak, so it is mpirun that names the rank and its host.
    said = " ".join((result.stdout + result.stderr).split())
    assert f"rank {killed}" in said
    assert socket.gethostname() in said
    assert "shards" not in result.stdout
    assert len(result.messages("error")) <= 1


def test_ctrl_c_on_mpirun_ends_every_rank(large_file, gate):
    with held_job(gate, large_file) as (job, reads):
        job.popen.send_signal(signal.SIGINT)
        result = job.finish()
        for read in reads:
            read.wait_for_exit()
    assert result.status != 0
    assert "shards" not in result.stdout
