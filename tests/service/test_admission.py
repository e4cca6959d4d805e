"""Loads that do not fit are refused before they take anything."""

import pytest

from tests.support.api import fails, ready, until
from tests.support.attach import Client, assert_exact, attach
from tests.support.checkpoints import MIB
from tests.support.cluster import IN_LARGE_FILE
from tests.support.oracle import FSDP
from tests.support.relay import Relay
from tests.support.waiting import eventually

# `large_file` fits under this once.
LIMITED = ["--memory-limit", 64 * MIB]


def bytes_of(report):
    return report.hosts[0].devices[0].bytes


def test_a_refusal_names_host_device_and_shortfall(cluster, model, large_file):
    cluster.add_workers(1)
    tight = cluster.add_worker("tight", "--memory-limit", 40 * MIB)
    resident = bytes_of(cluster.api.load("small", model, hosts=2).report)
    assert cluster.api.worker("tight").devices[0].free_bytes == 40 * MIB - resident
    needed = bytes_of(cluster.api.plan(large_file, hosts=2))

    shortfall = f"{resident + needed - 40 * MIB} bytes"
    with fails("RESOURCE_EXHAUSTED", "tight", "cpu:0", shortfall):
        cluster.api.load("large", large_file, hosts=2)
    cluster.cli("load", large_file, "--hosts", 2, "--name", "large").refused("tight", shortfall)
    assert cluster.api.held_bytes() == 2 * resident
    assert cluster.api.states() == {("small", 1): "READY"}
    assert_exact(attach(tight, "small"), model)

    cluster.api.load("large", large_file, {"preset": FSDP}, hosts=2)


def test_no_gpu_is_touched_by_a_load_that_does_not_fit_on_one(cluster, large_file, stand_in):
    workers = [
        cluster.add_worker(name, devices=devices, env=stand_in.env(memory=memory))
        for name, devices, memory in [("roomy", "cuda:0", 256 * MIB), ("tight", "cuda:1", 40 * MIB)]
    ]
    with fails("RESOURCE_EXHAUSTED", "tight", "cuda:1", f"{8 * MIB} bytes"):
        cluster.api.load("m", large_file, hosts=2)
    for worker in workers:
        worker.terminate()
        assert worker.exit_status() == 0
    assert stand_in.calls("cuMemCreate") == 0
    stand_in.assert_used_correctly()


def test_a_resident_model_leaves_less_of_a_gpu(cluster, large_file, stand_in):
    env = stand_in.env(memory=64 * MIB)
    [worker] = cluster.add_workers(1, devices="cuda:0", env=env)
    cluster.api.load("first", large_file, hosts=1)
    with fails("RESOURCE_EXHAUSTED", "cuda:0", f"{32 * MIB} bytes"):
        cluster.api.load("second", large_file, hosts=1)
    assert_exact(attach(worker, "first", "--device", "cuda:0", env=env), large_file)


def test_of_loads_that_fit_only_singly_exactly_one_is_admitted(cluster, large_file):
    cluster.add_workers(2, *LIMITED)
    orders = ["node0,node1", "node1,node0"] * 2
    commands = [
        cluster.start_cli("load", large_file, "--name", f"m{i}", "--workers", order)
        for i, order in enumerate(orders)
    ]
    _, *losers = sorted((command.finish() for command in commands), key=lambda r: r.status)
    for result in losers:
        result.refused("shortfall")
    assert list(cluster.api.states().values()) == ["READY"]


def test_memory_is_reserved_before_it_is_allocated(cluster, large_file):
    [worker] = cluster.add_workers(1, *LIMITED)
    relay = cluster.enter(Relay(cluster.port))
    cluster.add_worker("node1", via=relay.address)
    # This holds the load after its admission, since node1 is never told to prepare.
    relay.lose_replies()
    first = cluster.api.start("first", large_file, hosts=2)
    eventually(lambda: cluster.api.worker("node0").reserved_bytes >= 48 * MIB)
    assert worker.shared_memory() == []
    with fails("RESOURCE_EXHAUSTED", "node0"):
        cluster.api.load("second", large_file, hosts=1)

    relay.cut()
    ready(first)
    assert [worker.reserved_bytes for worker in cluster.api.list().workers] == [0, 0]


@pytest.mark.slow
def test_a_running_load_counts_once(cluster, model, large_file, gate):
    cluster.add_workers(1, *LIMITED, under=gate.at(IN_LARGE_FILE))
    first = cluster.api.start("first", large_file, hosts=1)
    until(first, "LOADING")
    read = gate.wait()
    with fails("RESOURCE_EXHAUSTED"):
        cluster.api.load("second", large_file, hosts=1)
    cluster.api.load("small", model, hosts=1)
    read.release()
    ready(first)


@pytest.mark.parametrize("ending", ["end", "kill"])
def test_memory_held_after_an_unload_stays_counted(cluster, large_file, ending):
    [worker] = cluster.add_workers(1, *LIMITED)
    size = bytes_of(cluster.api.load("first", large_file, hosts=1).report)
    with Client(worker, "first") as client:
        cluster.api.unload("first")
        assert cluster.api.held_bytes() == size
        assert cluster.api.states() == {("first", 1): "UNLOADED"}
        assert "first" in cluster.cli("status").succeeded().stdout
        with fails("RESOURCE_EXHAUSTED", "node0"):
            cluster.api.load("second", large_file, hosts=1)
        getattr(client, ending)()
    cluster.assert_all_freed()
    version = cluster.api.load("second", large_file, hosts=1).version
    assert cluster.api.states() == {("second", version): "READY"}
