"""Coordinators and workers that are killed, restarted or told to stop."""

import os
import signal

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.api import fails, ready, until
from tests.support.attach import Client, assert_exact, attach, probe_command, refused
from tests.support.checkpoints import MIB
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import run
from tests.support.namespaces import unshared
from tests.support.oracle import FSDP, assert_shards
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def workers(cluster, gate):
    """Two, of which the second is held part way through `large_file`."""
    return [*cluster.add_workers(1), cluster.add_worker("node1", under=gate.at(IN_LARGE_FILE))]


def test_a_restarted_coordinator_loses_no_resident(cluster, workers, model, tuned):
    cluster.api.load("a", tuned, hosts=2)
    cluster.api.load("a", model, {"preset": FSDP}, workers=["node1", "node0"], request_id="id")
    cluster.api.load("b", tuned, hosts=1)
    with Client(workers[0], "a", "--version", 2):
        cluster.api.wait_for_clients("a", 1)
        before = eventually(cluster.api.list, lambda listed: len(listed.models) == 2)
        for listed in before.models:
            listed.mesh = ""  # None was asked for, and the plan is lost with the report.
        cluster.coordinator.kill()
        assert_exact(attach(workers[1], "a", "--version", 2), model, FSDP, {"fsdp": 2}, devices=[0])

        cluster.start_coordinator()
        after = eventually(cluster.api.list, lambda listed: listed.models == before.models)
    assert [w.incarnation for w in after.workers] == [w.incarnation for w in before.workers]

    again = {"workers": ["node1", "node0"], "request_id": "id"}
    assert cluster.api.load("a", model, {"preset": FSDP}, **again).version == 2
    assert cluster.api.load("a", tuned, hosts=2).version == 3
    for name in "a", "b":
        cluster.api.unload(name)
    cluster.assert_all_freed()


def test_a_restarted_coordinator_counts_memory_that_only_a_client_holds(cluster, large_file):
    [worker] = cluster.add_workers(1, "--memory-limit", 64 * MIB)
    cluster.api.load("old", large_file, hosts=1)
    with Client(worker, "old"):
        cluster.api.unload("old")
        cluster.coordinator.kill()
        cluster.start_coordinator()
        with fails("RESOURCE_EXHAUSTED"):
            cluster.api.load("new", large_file, hosts=1)
        refused("NOT_FOUND", worker, "old")
    cluster.assert_all_freed()


def test_a_load_that_a_killed_coordinator_left_is_freed(cluster, workers, model, large_file, gate):
    cluster.api.load("m", model, hosts=2)
    resident = cluster.api.held_bytes()
    stream = cluster.api.start("m", large_file, hosts=2)
    read = gate.wait()
    cluster.coordinator.kill()
    with fails("UNAVAILABLE"):
        list(stream)
    read.release()

    cluster.start_coordinator()
    eventually(cluster.api.states, lambda states: states == {("m", 1): "READY"})
    cluster.api.wait_for_held_bytes(resident)
    assert_exact([attach(worker, "m") for worker in workers], model)


def test_the_command_rides_out_a_coordinator_restart(cluster, workers, large_file, gate):
    command = cluster.start_cli(
        "load", large_file, "--hosts", 2, "--name", "m", "--digest", "--json"
    )
    read = gate.wait()
    cluster.coordinator.kill()
    gate.open()
    read.release()
    cluster.start_coordinator()
    assert_shards(command.finish().report(), large_file, mesh={"replicate": 2})
    eventually(cluster.api.states, lambda states: list(states.values()) == ["READY"])
    assert_exact([attach(worker, "m") for worker in workers], large_file)


def test_a_restarted_coordinator_finishes_a_commit(cluster, model, large_file, gate):
    [first] = cluster.add_workers(1)
    relay = cluster.enter(Relay(cluster.port))
    second = cluster.add_worker("node1", via=relay.address, under=gate.at(IN_LARGE_FILE))
    cluster.api.load("m", model, hosts=2)
    stream = cluster.api.start("m", large_file, hosts=2)
    read = gate.wait()
    relay.lose_replies()
    read.release()
    until(stream, "COMMITTING")
    eventually(lambda: run(probe_command(first, "m", "--version", 2, "--no-digest")).status == 0)
    with fails("FAILED_PRECONDITION"):
        cluster.api.cancel("m")

    cluster.coordinator.kill()
    assert relay.lost_bytes > 0
    assert attach(second, "m")["version"] == 1
    cluster.start_coordinator()
    eventually(cluster.api.states, lambda states: states == {("m", 2): "READY"})
    assert_exact([attach(worker, "m", "--version", 2) for worker in (first, second)], large_file)


def test_a_restarted_worker_leaves_its_models_incomplete(cluster, workers, model):
    cluster.api.load("both", model, {"preset": FSDP}, hosts=2)
    cluster.api.load("elsewhere", model, hosts=1)
    former = cluster.api.worker("node1").incarnation
    workers[1].kill()
    assert "node1" in cluster.api.wait_for_state("both", 1, "INCOMPLETE").detail

    workers[1] = cluster.add_worker("node1")
    assert cluster.api.worker("node1").incarnation != former
    assert cluster.api.states() == {("both", 1): "INCOMPLETE", ("elsewhere", 1): "READY"}
    assert "node1" in cluster.api.get("both").detail
    assert "incomplete" in cluster.cli("status").succeeded().stdout.lower()
    refused("NOT_FOUND", workers[1], "both")

    assert cluster.api.load("both", model, {"preset": FSDP}, hosts=2).version == 2
    assert_exact([attach(worker, "both") for worker in workers], model, FSDP, {"fsdp": 2})
    eventually(cluster.api.states, lambda s: s == {("both", 2): "READY", ("elsewhere", 1): "READY"})


def test_a_model_is_not_ready_when_a_worker_and_the_coordinator_restart(cluster, workers, model):
    cluster.api.load("m", model, hosts=2)
    cluster.coordinator.kill()
    workers[1].kill()
    cluster.start_coordinator()
    cluster.add_worker("node1")
    assert "node1" in cluster.api.wait_for_state("m", 1, "INCOMPLETE").detail


def test_an_unload_reaches_a_worker_that_was_away(cluster, model):
    cluster.add_workers(1)
    relay = cluster.enter(Relay(cluster.port))
    away = cluster.add_worker("node1", via=relay.address)
    cluster.api.load("m", model, hosts=2)
    away.pause()
    relay.cut()
    cluster.api.wait_for_state("m", 1, "INCOMPLETE")
    cluster.api.unload("m")
    assert away.shared_memory()
    away.popen.send_signal(signal.SIGCONT)
    cluster.assert_all_freed()
    assert cluster.api.states() == {}


def test_sigterm_drains_the_coordinator(cluster, workers, model, large_file, gate):
    stream = cluster.api.start("running", large_file, hosts=2)
    read = gate.wait()
    cluster.coordinator.terminate()
    check = health_pb2_grpc.HealthStub(cluster.api.channel).Check
    eventually(
        lambda: check(health_pb2.HealthCheckRequest(), timeout=PATIENCE),
        lambda answer: answer.status == answer.NOT_SERVING,
    )
    with fails("UNAVAILABLE"):
        cluster.api.load("late", model, hosts=2)

    read.release()
    ready(stream)
    assert cluster.coordinator.exit_status() == 0
    assert_exact([attach(worker, "running") for worker in workers], large_file)


def test_sigterm_drains_a_worker(cluster, workers, model, large_file, gate):
    stream = cluster.api.start("running", large_file, hosts=2)
    read = gate.wait()
    workers[1].terminate()
    eventually(lambda: cluster.api.worker("node1").draining)
    with fails("DEADLINE_EXCEEDED", "node1"):
        cluster.api.load("late", model, workers=["node1"], wait_seconds=0)

    read.release()
    ready(stream)
    assert workers[1].exit_status() == 0
    assert not workers[1].socket.exists()


@pytest.mark.parametrize("first_process", [False, True])
def test_a_second_sigterm_ends_a_worker_that_drains(cluster, large_file, gate, first_process):
    container = unshared("--pid", "--fork", "--kill-child") if first_process else []
    worker = cluster.add_worker("node", under=[*container, *gate.at(IN_LARGE_FILE)])
    stream = cluster.api.start("running", large_file, hosts=1)
    read = gate.wait()
    os.kill(read.pid, signal.SIGTERM)
    worker.wait_for("draining")
    os.kill(read.pid, signal.SIGTERM)
    assert worker.exit_status() == (143 if first_process else -signal.SIGTERM)
    with fails("ABORTED", "worker node", "connection was lost"):
        ready(stream)


def test_sigterm_ends_a_worker_that_has_no_coordinator(empty_cluster):
    cluster = empty_cluster
    worker = cluster.spawn_worker("alone").wait_for(cluster.address)
    worker.terminate()
    assert worker.exit_status() == 0
