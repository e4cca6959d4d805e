"""Requests that repeat, conflict, lose their client or are cancelled."""

import errno
import os
import re
import signal

import pytest

from tests.support.api import fails, ready, state_of, until
from tests.support.attach import assert_exact, attach, refused
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import read_until


@pytest.fixture
def workers(cluster, gate):
    """Two, of which the second is held part way through `large_file`."""
    return [*cluster.add_workers(1), cluster.add_worker("node1", under=gate.at(IN_LARGE_FILE))]


@pytest.fixture
def api(cluster, workers):
    return cluster.api


def test_a_repeated_request_joins_and_a_different_one_is_refused(api, large_file, model, gate):
    first = api.start("m", large_file, hosts=2)
    read = gate.wait()
    second = api.start("m", large_file, hosts=2)
    until(second, "LOADING")
    with fails("ALREADY_EXISTS"):
        api.load("m", model, hosts=2)
    with fails("ALREADY_EXISTS"):
        api.load("m", large_file, {"preset": "fsdp"}, hosts=2)
    assert api.states() == {("m", 1): "LOADING"}

    read.release()
    assert ready(first).version == ready(second).version == 1
    assert api.states() == {("m", 1): "READY"}


def test_a_request_id_joins_a_load_that_is_over(api, model, tuned):
    first = api.load("m", model, hosts=2, request_id="one")
    assert api.load("m", model, hosts=2, request_id="one") == first
    with fails("ALREADY_EXISTS"):
        api.load("m", tuned, hosts=2, request_id="one")
    assert api.load("m", model, hosts=2, request_id="two").version == 2
    assert api.load("m", model, hosts=2).version == 3


def test_a_late_retry_does_not_bring_back_an_unloaded_model(cluster, api, model):
    api.load("m", model, hosts=2, request_id="one")
    api.unload("m")
    with fails("ABORTED"):
        api.load("m", model, hosts=2, request_id="one")
    cluster.assert_all_freed()


def test_a_client_that_disconnects_resumes_watching(cluster, api, workers, large_file, gate):
    leaving = cluster.connect()
    stream = leaving.start("m", large_file, hosts=2)
    until(stream, "LOADING")
    read = gate.wait()
    leaving.channel.close()

    stream = api.watch("m")
    moving = next(event.model for event in stream if event.model.done_bytes > 0)
    assert moving.done_bytes < moving.total_bytes
    refused("NOT_FOUND", workers[0], "m")
    read.release()
    assert ready(stream) == ready(api.watch("m", version=1))
    assert_exact(attach(workers[1], "m"), large_file)


def test_ctrl_c_on_the_command_leaves_the_load_running(cluster, api, large_file, gate):
    command = cluster.start_cli("load", large_file, "--hosts", 2, "--name", "m")
    read = gate.wait()
    command.popen.send_signal(signal.SIGINT)
    result = command.finish()
    assert result.status != 0
    assert result.stdout == ""
    read.release()
    ready(api.watch("m"))


def test_cancel_frees_what_the_load_took(cluster, api, workers, large_file, gate):
    stream = api.start("m", large_file, hosts=2)
    read = gate.wait()
    assert workers[1].shared_memory()
    assert api.held_bytes() > 0

    cancel = cluster.start_cli("cancel", "m")
    until(stream, "RELEASING")
    assert cancel.popen.poll() is None, "it returned while a host still held memory"
    read.release()
    cancel.finish().succeeded()
    assert api.held_bytes() == 0
    with fails("CANCELLED"):
        list(stream)
    assert state_of(api.get("m")) == "CANCELLED"
    cluster.assert_all_freed()

    gate.open()
    api.load("m", large_file, hosts=2)


def test_a_load_that_waits_for_hosts_can_be_cancelled(cluster, api, model):
    command = cluster.start_cli("load", model, "--workers", "node0,absent", "--name", "m")
    read_until(command.popen.stderr.fileno(), re.compile("absent"))
    assert state_of(api.cancel("m")) == "CANCELLED"
    command.finish().failed("cancel")


def test_cancel_leaves_a_finished_load_alone(api, model):
    api.load("m", model, hosts=2)
    with fails("FAILED_PRECONDITION"):
        api.cancel("m")
    assert api.states() == {("m", 1): "READY"}


def test_unload_ends_the_running_load_too(cluster, api, model, large_file, gate):
    api.load("m", model, hosts=2)
    stream = api.start("m", large_file, hosts=2)
    read = gate.wait()
    unload = cluster.start_cli("unload", "m")
    until(stream, "RELEASING")
    read.release()
    unload.finish().succeeded()
    with fails("CANCELLED"):
        list(stream)
    assert api.states() == {}
    cluster.assert_all_freed()


def test_a_failed_read_frees_every_host(cluster, api, workers, large_file, gate):
    stream = api.start("m", large_file, hosts=2)
    gate.wait().fail(errno.EIO)
    for failed in stream, api.watch("m"):
        with fails("DATA_LOSS", "node1", large_file.name, os.strerror(errno.EIO)):
            list(failed)
    refused("NOT_FOUND", workers[0], "m")
    cluster.assert_all_freed()


def test_hosts_that_see_different_files_are_refused(cluster, model, tuned):
    for name, folder in ("node0", model), ("node1", tuned):
        cluster.add_worker(name, under=["env", "--chdir", folder])
    with fails("FAILED_PRECONDITION", "node1"):
        cluster.api.load("m", "/proc/self/cwd", hosts=2)
    cluster.assert_all_freed()
