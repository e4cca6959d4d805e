"""Which workers a load runs on, in what order, and what it says of those that are not there."""

import re
import time

import pytest

from tests.support.api import fails, ready, state_of, until
from tests.support.attach import assert_exact, attach, refused
from tests.support.checkpoints import KIB, Tensor, make_cached, write_folder
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import read_until
from tests.support.oracle import FSDP
from tests.support.read_gate import ReadGate
from tests.support.relay import Relay
from tests.support.waiting import eventually


def hosts_of(model):
    return [host.worker_id for host in model.hosts]


def assert_order(cluster, checkpoint, workers, /, **fields):
    model = cluster.api.load("m", checkpoint, {"preset": FSDP}, **fields)
    assert hosts_of(model) == [worker.id for worker in workers]
    seen = [attach(worker, "m") for worker in workers]
    assert [attachment["global_device"] for attachment in seen] == list(range(len(workers)))
    assert_exact(seen, checkpoint, FSDP, {"fsdp": len(workers)})


def test_workers_may_start_before_the_coordinator(empty_cluster, model):
    cluster = empty_cluster
    workers = [cluster.spawn_worker(name) for name in ("a", "b")]
    for worker in workers:
        worker.wait_for(cluster.address)
        assert "registered" not in worker.log()
    cluster.start_coordinator()
    assert_order(cluster, model, workers, hosts=2)


def test_order_by_flag_kubernetes_and_slurm(cluster, model):
    workers = [
        cluster.add_worker("a", "--host-index", 3),
        cluster.add_worker("b", env={"JOB_COMPLETION_INDEX": "2"}),
        cluster.add_worker("c", env={"SLURM_PROCID": "1"}),
        cluster.add_worker("d", "--host-index", 0, env={"JOB_COMPLETION_INDEX": "7"}),
    ]
    listed = [(worker.id, worker.host_index) for worker in cluster.api.list().workers]
    assert listed == [("d", 0), ("c", 1), ("b", 2), ("a", 3)]
    assert_order(cluster, model, workers[::-1], hosts=4)


def test_without_indexes_ids_go_in_natural_order(cluster, model):
    ten, two, _, nine = map(cluster.add_worker, ["node10", "node2", "node100", "node9"])
    assert_order(cluster, model, [two, nine, ten], hosts=3)


def test_a_load_may_list_its_workers(cluster, model):
    workers = cluster.add_workers(3)
    assert_order(cluster, model, [workers[2], workers[0]], workers=["node2", "node0"])
    refused("NOT_FOUND", workers[1], "m")
    report = cluster.cli(
        "load", model, "--name", "n", "--workers", "node1,node0", "--json"
    ).report()
    assert [host["worker_id"] for host in report["hosts"]] == ["node1", "node0"]


def test_hosts_may_have_different_numbers_of_devices(cluster, model):
    [one] = cluster.add_workers(1)
    three = cluster.add_worker("node1", devices="3xcpu")
    cluster.api.load("m", model, {"preset": FSDP}, hosts=2)
    seen = [attach(one, "m"), *(attach(three, "m", "--device", f"cpu:{i}") for i in range(3))]
    assert_exact(seen, model, FSDP, {"fsdp": 4})


def test_a_load_waits_for_its_hosts_and_says_which(cluster, model):
    cluster.add_workers(1)
    command = cluster.start_cli("load", model, "--name", "m", "--workers", "node0,late")
    read_until(command.popen.stderr.fileno(), re.compile("late"))
    waiting = cluster.api.get("m")
    assert state_of(waiting) == "WAITING"
    assert "late" in waiting.detail
    assert "node0" not in waiting.detail
    cluster.add_worker("late")
    command.finish().succeeded()


def test_hosts_that_stay_missing_are_named(cluster, model):
    for name, index in ("a", 0), ("b", 2), ("c", 4):
        cluster.add_worker(name, "--host-index", index)
    stream = cluster.api.start("m", model, hosts=4, wait_seconds=1)
    assert re.search(r"\b1\b.*\b3\b", until(stream, "WAITING").detail)
    cluster.cli("load", model, "--name", "n", "--workers", "a,gone", "--wait", 0).failed("gone")
    with fails("DEADLINE_EXCEEDED", "1", "3"):
        list(stream)


def test_a_second_process_with_an_id_waits_for_the_first_to_end(cluster, model):
    [first] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    incarnation = cluster.api.worker("node0").incarnation
    second = cluster.spawn_worker("node0", path=cluster.folder / "second.sock")
    second.wait_for("already")
    assert cluster.api.worker("node0").incarnation == incarnation
    assert cluster.api.states() == {("m", 1): "READY"}

    first.kill()
    second.registered()
    eventually(lambda: cluster.api.worker("node0").incarnation != incarnation)


def test_a_broken_connection_costs_a_worker_nothing(cluster, model, large_file, gate):
    relay = cluster.enter(Relay(cluster.port))
    worker = cluster.add_worker("node0", via=relay.address, under=gate.at(IN_LARGE_FILE))
    cluster.api.load("resident", model, hosts=1)
    stream = cluster.api.start("running", large_file, hosts=1)
    read = gate.wait()

    relay.cut()
    worker.registered(times=2)
    read.release()
    ready(stream)
    assert cluster.api.states() == {("resident", 1): "READY", ("running", 1): "READY"}
    assert_exact(attach(worker, "running"), large_file)


def test_loads_on_disjoint_and_overlapping_hosts_run_at_once(cluster, large_file, gate):
    workers = {worker.id: worker for worker in cluster.add_workers(4, under=gate.at(IN_LARGE_FILE))}
    jobs = {"left": ["node0", "node1"], "right": ["node2", "node3"], "middle": ["node1", "node2"]}
    streams = [cluster.api.start(name, large_file, workers=ids) for name, ids in jobs.items()]
    reads = [gate.wait() for _ in range(6)]
    assert cluster.api.states() == {(name, 1): "LOADING" for name in jobs}
    for read in reads:
        read.release()
    assert [hosts_of(ready(stream)) for stream in streams] == list(jobs.values())
    assert_exact([attach(workers[name], "middle") for name in jobs["middle"]], large_file)


@pytest.fixture
def second_gate():
    read_gate = ReadGate()
    yield read_gate
    read_gate.close()


@pytest.mark.slow
def test_a_stalled_host_is_named_and_a_slow_one_is_not(
    empty_cluster, large_file, gate, second_gate, tmp_path
):
    cluster = empty_cluster
    tensors = [Tensor(f"t{i}", "U8", (300 * KIB,)) for i in range(100)]
    many_files = write_folder(tmp_path / "files", tensors, files=len(tensors))
    make_cached(many_files)
    cluster.start_coordinator("--stall-timeout", 4)
    crawler = cluster.add_worker("crawler", under=second_gate.at(100 * KIB))
    cluster.add_worker("healthy")
    cluster.add_worker("wedged", under=gate.at(IN_LARGE_FILE))

    slow = cluster.api.start("slow", many_files, workers=["crawler"])
    slow_read = second_gate.wait()
    stuck = cluster.api.start("stuck", large_file, workers=["healthy", "wedged"])
    stuck_read = gate.wait()
    # The slow load began first, so by the end of this it has run for longer than the time-out.
    while cluster.api.get("stuck").error.code == 0:
        time.sleep(0.1)  # This is the storage being slow.
        slow_read.release()
        slow_read = second_gate.wait()
    assert state_of(cluster.api.get("slow")) == "LOADING"
    assert "healthy" not in cluster.api.get("stuck").error.message

    second_gate.open()
    slow_read.release()
    stuck_read.release()
    with fails("DEADLINE_EXCEEDED", "wedged", "stalled"):
        list(stuck)
    ready(slow)
    assert_exact(attach(crawler, "slow"), many_files)
