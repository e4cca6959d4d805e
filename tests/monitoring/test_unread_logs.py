"""A process that serves others goes on when nobody reads its stderr, and counts what it drops."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request

import pytest

from tests.support.api import fails
from tests.support.command import read_until, run, started
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


class FullPipe:
    """Takes no byte until it is read."""

    def __init__(self):
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(self.writer, b"\n" * 4096)
        os.set_blocking(self.writer, True)

    def read_until(self, pattern):
        return read_until(self.reader, re.compile(pattern)).strip()


@pytest.fixture
def pipe():
    full = FullPipe()
    yield full
    os.close(full.reader)
    os.close(full.writer)


def dropped_lines(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as page:
        return int(re.search(rb"\nweightlift_log_dropped_lines_total (\d+)", page.read())[1])


def start_coordinator(cluster, pipe, *flags, env=None):
    command = ["weightlift", "coordinator", "--listen", cluster.address, *flags]
    process = cluster.enter(started(command, env, pipe.writer))
    eventually(lambda: cluster.cli("status").status, lambda status: status == 0)
    cluster.api = cluster.connect()
    return process


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_coordinator_drops_lines_and_says_how_many(empty_cluster, pipe, model, form):
    cluster, port = empty_cluster, empty_cluster.reserve_port()
    start_coordinator(cluster, pipe, "--metrics", port, "--log-format", form)
    cluster.add_workers(1)
    assert dropped_lines(port) == 0
    for _ in range(300):  # Each is logged with its path.
        with fails("NOT_FOUND"):
            cluster.api.load("absent", model.joinpath(*["x" * 200] * 15), hosts=1)
        if dropped_lines(port) > 0:
            break
    cluster.api.load("unlogged", model, hosts=1)
    dropped = dropped_lines(port)
    assert dropped > 0

    lines = pipe.read_until(r"not being read.*\n").splitlines()
    assert f"dropped {dropped} log lines" in lines[-1]
    assert "listening on" in lines[1]
    assert not any("unlogged" in line for line in lines)
    if form == "json":
        assert [json.loads(line)["level"] for line in lines][-1] == "warning"
    cluster.api.load("again", model, hosts=1)
    pipe.read_until("again version 1: ready")


def test_grpcs_own_log_holds_up_nobody(empty_cluster, pipe):
    env = {"GRPC_VERBOSITY": "info", "GRPC_TRACE": "api"}
    start_coordinator(empty_cluster, pipe, env=env)
    pipe.read_until("grpc_server_start")


def test_a_worker_serves_and_ends(cluster, pipe, model):
    command = cluster.command("worker", "--devices=cpu", "--socket", cluster.folder / "socket")
    with started([*command, "--allow", model], stderr=pipe.writer) as worker:
        cluster.api.load("m", model, hosts=1)
        worker.popen.terminate()
        assert worker.finish().status == 0


def job_command(cluster, model):
    return cluster.command("load", model, "--hosts=1", "--devices=cpu")


def test_a_host_of_a_job_runs_its_command(empty_cluster, pipe, model):
    command = [*job_command(empty_cluster, model), "--", "echo", "trained"]
    with started(command, stderr=pipe.writer) as host:
        result = host.finish()
    assert (result.status, result.stdout) == (0, "trained\n")


def test_a_host_outlives_the_reader_of_its_log(empty_cluster, model):
    reader, writer = os.pipe()
    os.close(reader)
    with started([*job_command(empty_cluster, model), "--json"], stderr=writer) as host:
        os.close(writer)
        assert host.finish().report()["hosts"]


def test_a_hosts_log_comes_before_its_commands(empty_cluster, model):
    result = run([*job_command(empty_cluster, model), "--", "sh", "-c", "echo its own >&2"])
    *_, ours, theirs = result.succeeded().stderr.splitlines()
    assert (ours.split()[1], theirs) == ("loaded", "its own")


def test_the_final_error_waits_for_a_late_reader(empty_cluster, pipe, model):
    command = ["weightlift", "load", model / "absent", "--coordinator", empty_cluster.address]
    command += ["--hosts=2", "--devices=cpu"]
    with started([*command, "--host-index=0"], stderr=pipe.writer) as host:
        run([*command, "--host-index=1"]).refused("absent")  # So host 0 has failed too.
        assert "listening on" in pipe.read_until(r"error: .*absent.*\n")
        assert host.finish().status == 2


def test_a_failure_ends_the_process_even_if_nobody_ever_reads(cluster, pipe):
    command = ["weightlift", "coordinator", "--listen", cluster.address]
    assert subprocess.run(command, stderr=pipe.writer, timeout=60, check=False).returncode == 2
