"""Each byte is read once for the whole job, over MPI, TCP and shared memory."""

import errno
import os
import shutil
import signal

import pytest

from tests.support.api import ready
from tests.support.attach import assert_exact, attach
from tests.support.checkpoints import MIB, Tensor, make_cold, split, write_file, write_layout
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import load, load_command, mpirun, plan, run, started, total
from tests.support.oracle import FSDP, REPLICATE, assert_shards, mesh_flag
from tests.support.waiting import eventually

EXCHANGE = ["--strategy", "exchange"]
COLUMNS_AND_ROWS = [split("layer0", 0, "tp"), split("layer.", 1, "tp")]
LAYOUTS = [
    pytest.param(REPLICATE, {"replicate": 4}, id="replicate"),
    pytest.param(FSDP, {"fsdp": 4}, id="fsdp"),
    pytest.param(COLUMNS_AND_ROWS, {"tp": 4}, id="tp"),
    pytest.param(COLUMNS_AND_ROWS, {"dp": 2, "tp": 2}, id="dp-tp"),
]


def layout_flags(folder, layout, mesh):
    named = layout if isinstance(layout, str) else write_layout(folder, layout)
    return ["--layout", named, mesh_flag(mesh)]


def assert_read_once(report):
    assert report["strategy"] == "exchange"
    assert total(report, "storage_bytes") <= 1.02 * int(report["checkpoint_bytes"])
    assert total(report, "sent_bytes") == total(report, "received_bytes")
    for host in report["hosts"]:
        kept = sum(int(device["weight_bytes"]) for device in host["devices"])
        assert int(host["received_bytes"]) < kept
        assert int(host["storage_bytes"]) > 0


@pytest.mark.parametrize(("layout", "mesh"), LAYOUTS)
def test_over_mpi(large_file, tmp_path, layout, mesh):
    report = load(large_file, *EXCHANGE, *layout_flags(tmp_path, layout, mesh), ranks=4).report()
    assert_shards(report, large_file, layout, mesh)
    assert_read_once(report)


@pytest.mark.parametrize("transport", ["grpc", "shared memory"])
@pytest.mark.parametrize(("layout", "mesh"), LAYOUTS[::2])
def test_in_the_service(cluster, large_file, tmp_path, layout, mesh, transport):
    relayed = []

    def count(offset, data):
        relayed.append(len(data))
        return data

    if transport == "grpc":
        workers = [cluster.add_relayed_worker(f"node{i}", count) for i in range(4)]
    else:
        workers = cluster.add_workers(4)
    flags = ["--hosts", 4, "--name", "m", "--digest", "--json", *EXCHANGE]
    report = cluster.cli("load", large_file, *flags, *layout_flags(tmp_path, layout, mesh)).report()
    assert_shards(report, large_file, layout, mesh)
    assert_exact([attach(worker, "m") for worker in workers], large_file, layout, mesh)
    assert_read_once(report)
    if transport == "grpc":
        assert 1 <= sum(relayed) / total(report, "received_bytes") <= 1.02
    cluster.api.unload("m")
    cluster.assert_all_freed()


def test_workers_on_one_machine_read_each_others_memory(cluster, large_file, gate):
    first = cluster.add_worker("node0")
    cluster.add_worker("node1", under=gate.at(IN_LARGE_FILE))
    stream = cluster.api.start("m", large_file, {"strategy": "exchange"}, hosts=2)
    read = gate.wait()
    eventually(first.shared_memory, lambda entries: any(" r--s " in entry for entry in entries))
    read.release()
    ready(stream)


@pytest.mark.parametrize("transport", ["mpi", "grpc", "shared memory"])
def test_the_smallest_staging_budget(cluster, model, tmp_path, transport):
    layout = [split("(up|down).weight", 1, "tp")]
    flags = [*EXCHANGE, "--staging-bytes", "4K", *layout_flags(tmp_path, layout, {"tp": 3})]
    if transport == "mpi":
        report = load(model, *flags, ranks=3).report()
    else:
        for i in range(3):
            (cluster.add_relayed_worker if transport == "grpc" else cluster.add_worker)(f"node{i}")
        report = cluster.cli("load", model, "--hosts", 3, "--digest", "--json", *flags).report()
    assert_shards(report, model, layout, {"tp": 3})
    assert {host["staging_bytes"] for host in report["hosts"]} == {"4096"}


@pytest.mark.parametrize(("layout", "why"), [(REPLICATE, "local disks"), (FSDP, "disjoint")])
def test_auto_sends_nothing_from_a_local_disk(large_file, layout, why):
    for report in (
        plan(large_file, "--layout", layout, hosts=2).report(),
        load(large_file, "--layout", layout, ranks=2).report(),
    ):
        assert report["strategy"] == "local"
        assert why in report["strategy_reason"]
        assert total(report, "sent_bytes") == 0


@pytest.mark.parametrize(("layout", "direct"), [(REPLICATE, False), (FSDP, True)])
def test_neighbours_that_want_the_same_bytes_share_the_page_cache(large_file, layout, direct):
    make_cold(large_file)
    report = load(large_file, "--layout", layout, ranks=2).report()
    assert_shards(report, large_file, layout, {layout: 2})
    if not any("direct" in note for host in report["hosts"] for note in host["fallbacks"]):
        assert (total(report, "direct_bytes") > 0) == direct


@pytest.mark.parametrize("have", ["x..", ".x.", "..x", "x.x"])
def test_hosts_that_have_the_files_read_for_the_rest(model, tmp_path, have):
    (tmp_path / "empty").mkdir()
    elsewhere = [tmp_path / "empty", tmp_path / "absent", tmp_path / "absent"]
    paths = [model if mark == "x" else other for mark, other in zip(have, elsewhere, strict=True)]
    result = run(mpirun(*(load_command(path, "--layout", FSDP) for path in paths)))
    report = result.report()
    assert_shards(report, model, FSDP, {"fsdp": 3})
    assert report["strategy"] == "exchange"
    assert "".join(".x"[host["storage_bytes"] != "0"] for host in report["hosts"]) == have
    assert f"rank {have.index('.')}" in result.messages("warning")[0]


def test_a_host_that_lacks_one_file_reads_the_other(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    next(copy.glob("*00002-of*")).unlink()
    report = run(mpirun(load_command(model), load_command(copy))).report()
    assert_shards(report, model, mesh={"replicate": 2})
    assert all(int(host["storage_bytes"]) > 0 for host in report["hosts"])


def test_no_host_has_the_files(tmp_path):
    load(tmp_path / "absent", ranks=2).refused("rank 0", tmp_path / "absent")


def test_a_reader_with_another_fine_tune_is_refused(model, tuned):
    job = mpirun(*(load_command(path, *EXCHANGE) for path in (model, tuned)))
    run(job).refused("rank 1", "another fine-tune")


def gated_job(gate, path, *flags):
    """Three ranks, of which the second has `IN_LARGE_FILE` in its share."""
    command = load_command(path, *EXCHANGE, *flags)
    return started(mpirun(command, [*gate.at(IN_LARGE_FILE), *command], command))


@pytest.mark.slow
def test_a_rank_whose_read_hangs_is_relieved(large_file, gate):
    with gated_job(gate, large_file) as job:
        gate.wait()
        report = job.finish().report()
    assert_shards(report, large_file, mesh={"replicate": 3})
    assert int(report["reassigned_blocks"]) > 0


def test_a_slow_rank_gives_up_blocks(large_file, gate):
    command = load_command(large_file, *EXCHANGE)
    with gate.slowing(0.2):
        report = run(mpirun(command, [*gate.everywhere(), *command], command)).report()
    assert_shards(report, large_file, mesh={"replicate": 3})
    assert int(report["hosts"][1]["storage_bytes"]) < 12 * MIB  # Its share is 16.


def test_a_failed_read_ends_the_job(large_file, gate):
    with gated_job(gate, large_file) as job:
        gate.wait().fail(errno.EIO)
        job.finish().failed("rank 1", os.strerror(errno.EIO))


def test_a_killed_rank_ends_the_job(large_file, gate):
    with gated_job(gate, large_file) as job:
        os.kill(gate.wait().pid, signal.SIGKILL)
        result = job.finish()
    assert result.status != 0
    assert "rank 1" in " ".join((result.stdout + result.stderr).split())
    assert "shards" not in result.stdout


@pytest.mark.slow
def test_a_paused_rank_is_named(large_file, gate):
    with gated_job(gate, large_file, "--stall-timeout", 6) as job:
        os.kill(gate.wait().pid, signal.SIGSTOP)
        job.finish().failed("rank 1", "stalled")


def test_long_runs_that_one_host_wants_do_not_travel(tmp_path):
    """A smaller checkpoint has blocks that are too small to be worth dividing."""
    experts = [Tensor(f"expert{i}", "F16", (768, 2048)) for i in range(96)]
    path = write_file(tmp_path / "experts.safetensors", experts)
    report = load(path, *EXCHANGE, "--layout", "fsdp", ranks=4).report()
    assert_shards(report, path, FSDP, {"fsdp": 4})
    assert report["strategy"] == "exchange"
    # An idle rank may take blocks from one that has not had a core.
    stolen = int(report["reassigned_blocks"]) * (2 << 20)
    assert total(report, "sent_bytes") <= 0.1 * path.stat().st_size + stolen
    assert total(report, "storage_bytes") <= 1.02 * path.stat().st_size
