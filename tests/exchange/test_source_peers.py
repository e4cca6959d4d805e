"""Resident weights as the source of another load."""

import os
import re

import pytest

from tests.support.api import fails
from tests.support.attach import Client, assert_exact, attach
from tests.support.checkpoints import (
    SMALL_MODEL,
    Tensor,
    files_of,
    split,
    write_folder,
    write_layout,
)
from tests.support.oracle import FSDP, REPLICATE, mesh_flag

pytestmark = pytest.mark.slow

OLD, NEW = ["node0", "node1"], ["node2", "node3"]
COLUMNS = [split(r"(embed|up|down)\.weight", 1, "tp")]


@pytest.fixture
def workers(cluster):
    return cluster.add_workers(4, devices="2xcpu")


def assert_holds(workers, name, checkpoint, layout=REPLICATE, mesh=None):
    seen = [attach(worker, name, "--device", f"cpu:{i}") for worker in workers for i in (0, 1)]
    assert_exact(seen, checkpoint, layout, mesh or {layout: len(seen)})


def from_storage(report):
    return sum(host.storage_bytes for host in report.hosts)


@pytest.mark.parametrize(
    ("old", "new"), [(FSDP, FSDP), (REPLICATE, FSDP), (FSDP, COLUMNS), (COLUMNS, REPLICATE)]
)
def test_a_new_replica_reads_nothing_from_storage(cluster, workers, model, tmp_path, old, new):
    def load(name, ids, layout):
        mesh = {layout: 4} if isinstance(layout, str) else {"dp": 2, "tp": 2}
        named = layout if isinstance(layout, str) else write_layout(tmp_path, layout)
        flags = ["--name", name, "--workers", ",".join(ids), "--layout", named, mesh_flag(mesh)]
        return cluster.cli("load", model, "--json", *flags).report(), mesh

    load("old", OLD, old)
    report, mesh = load("new", NEW, new)
    assert_holds(workers[2:], "new", model, new, mesh)
    assert report["strategy"] == "exchange"
    assert [host["storage_bytes"] for host in report["hosts"]] == ["0", "0"]
    assert [lender["worker_id"] for lender in report["lenders"]] == OLD
    for name in "old", "new":
        cluster.api.unload(name)
    cluster.assert_all_freed()


def test_the_table_shows_what_resident_weights_gave(cluster, workers, large_file):
    cluster.api.load("old", large_file, workers=["node0"])
    text = cluster.cli("load", large_file, "--name", "new", "--workers", "node1").succeeded().stdout
    [given] = re.findall(
        r"Resident weights on node0 gave ([1-9]\S* MiB), at [1-9]\S* [MG]B/s", text
    )
    assert re.search(rf"^node0 +resident .* {given} ", text, re.M)
    assert "read no weights from storage" in text
    assert " 0.0 MB/s" not in text


@pytest.mark.parametrize(("layout", "share"), [(REPLICATE, 0), (FSDP, 0.25)])
def test_a_replaced_worker_is_refilled(cluster, workers, large_file, layout, share):
    cluster.api.load("m", large_file, {"preset": layout}, hosts=4)
    workers[1].kill()
    workers[1] = cluster.add_worker("node1", devices="2xcpu")
    report = cluster.api.load("m", large_file, {"preset": layout}, hosts=4).report
    assert_holds(workers, "m", large_file, layout)
    assert from_storage(report) == share * report.checkpoint_bytes


def test_what_the_resident_layout_skipped_comes_from_storage(cluster, workers, model):
    rules = {"rules": [{"match": r"up\.weight", "skip": True}]}
    cluster.api.load("old", model, {"rules": rules}, workers=OLD)
    report = cluster.api.load("new", model, workers=NEW).report
    assert_holds(workers[2:], "new", model)
    assert from_storage(report) == SMALL_MODEL[2].size


def test_weights_that_a_trainer_owns_are_no_source(cluster, workers, large_file):
    cluster.api.load("old", large_file, {"preset": FSDP}, workers=OLD)
    with Client(workers[0], "old", "--mode", "own", "--device", "cpu:0") as trainer:
        trainer.ask("scribble")
        report = cluster.api.load("new", large_file, workers=NEW).report
    assert_holds(workers[2:], "new", large_file)
    assert [lender.worker_id for lender in report.lenders] == ["node1"]
    assert from_storage(report) == report.checkpoint_bytes / 2


def test_a_checkpoint_that_was_rewritten_is_read_again(cluster, workers, model):
    cluster.api.load("old", model, workers=OLD)
    times = {path: path.stat() for path in files_of(model)}
    write_folder(model, SMALL_MODEL, files=2, seed=1)
    for path, before in times.items():
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    report = cluster.api.load("new", model, workers=NEW).report
    assert_holds(workers[2:], "new", model)
    assert not report.lenders


def test_a_link_that_is_turned_after_the_scan_fails_the_load(cluster, tmp_path, gate):
    tensors = [Tensor(f"{i}{'x' * 1000}", "F16", (64,)) for i in range(600)]  # A large header.
    first, second = (write_folder(tmp_path / f"v{seed}", tensors, seed=seed) for seed in (1, 2))
    current = tmp_path / "current"
    current.symlink_to(first)
    cluster.add_worker("node0", under=gate.at(400_000))
    stream = cluster.api.start("m", current, hosts=1)
    read = gate.wait()
    gate.open()
    current.unlink()
    current.symlink_to(second)
    read.release()
    with fails("DATA_LOSS", "changed after its header was read"):
        list(stream)


def test_the_strategy_local_borrows_nothing(cluster, workers, model):
    cluster.api.load("old", model, workers=OLD)
    report = cluster.api.load("new", model, {"strategy": "local"}, workers=NEW).report
    assert (report.strategy, list(report.lenders)) == ("local", [])


def test_a_restarted_coordinator_finds_the_lenders(cluster, workers, model):
    cluster.api.load("old", model, {"preset": FSDP}, workers=OLD)
    cluster.coordinator.kill()
    cluster.start_coordinator()
    cluster.api.wait_for_state("old", 1, "READY")
    assert from_storage(cluster.api.load("new", model, workers=NEW).report) == 0
    assert_holds(workers[2:], "new", model)


def test_peers_give_a_worker_nothing_that_it_may_not_read(cluster, model, tuned):
    cluster.add_worker("node0")
    cluster.add_worker("node1", allow=[tuned])
    cluster.api.load("old", model, workers=["node0"])
    with fails("PERMISSION_DENIED", "node1"):
        cluster.api.load("new", model, hosts=2)


def test_a_lender_that_dies_is_stood_in_for_by_storage(cluster, large_file):
    lender = cluster.add_worker("node0")

    def kill_the_lender(offset, data):
        if offset > 1 << 20:
            lender.kill()
        return data

    borrower = cluster.add_relayed_worker("node1", kill_the_lender)
    cluster.api.load("old", large_file, workers=["node0"])
    report = cluster.api.load("new", large_file, workers=["node1"]).report
    assert_exact(attach(borrower, "new"), large_file)
    assert not lender.is_running()
    assert from_storage(report) > 0
