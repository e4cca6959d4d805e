"""What --metrics serves, against the loads' reports and the checkpoints' sizes."""

import contextlib
import http.client
import re
import socket
import subprocess

import pytest

from tests.support.api import fails, ready
from tests.support.attach import Client, attach, refused
from tests.support.checkpoints import MIB
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import ROOT, weightlift
from tests.support.faulty_proxy import FaultyProxy, answer, first
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, eventually

METRICS = ("--metrics", "0")
EXCHANGE = {"strategy": "exchange"}
LARGE_BYTES = 48 * MIB
OK = (200, "ok\n")


class Port:
    """The one that a daemon has picked for --metrics."""

    def __init__(self, daemon):
        log = daemon.wait_for("serving metrics on ").log()
        self.address = ("127.0.0.1", int(re.search(r"metrics on 127\.0\.0\.1:(\d+)", log)[1]))

    def get(self, path, method="GET"):
        # Less than the server waits for a silent client.
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=20)) as client:
            client.request(method, path)
            response = client.getresponse()
            return response.status, response.read().decode()

    def series(self):
        """By name and labels, less the prefix of the role."""
        status, text = self.get("/metrics")
        assert status == 200
        lines = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
        return {re.fullmatch(r"weightlift_[a-z]+_(.*)", key)[1]: float(v) for key, v in lines}

    def by(self, name):
        """The series of a metric that has one label, by its value."""
        found = [(re.fullmatch(rf'{name}{{\w+="(.*)"}}', k), v) for k, v in self.series().items()]
        return {match[1]: value for match, value in found if match}

    def wait_for(self, key, value):
        """None waits for the series to go."""
        eventually(lambda: self.series().get(key), lambda seen: seen == value)

    def wait_for_readiness(self, status, reason):
        eventually(lambda: self.get("/readyz"), lambda seen: seen == (status, f"{reason}\n"))


@pytest.fixture
def watched(empty_cluster):
    """A cluster whose coordinator has the Port `metrics`."""
    empty_cluster.metrics = Port(empty_cluster.start_coordinator(*METRICS))
    return empty_cluster


def by_source(*hosts):
    fields = {
        "page_cache": "cached",
        "direct": "direct",
        "buffered": "buffered",
        "peer": "received",
    }
    counts = {s: sum(getattr(host, f"{f}_bytes") for host in hosts) for s, f in fields.items()}
    return counts | {"remote": 0}


def test_the_figures_are_those_of_the_report(watched, large_file):
    workers = watched.add_workers(2, *METRICS, devices="2xcpu")
    report = watched.api.load("m", large_file, EXCHANGE, hosts=2).report
    coordinator = watched.metrics.series()
    assert watched.metrics.by("loads_total") == {"succeeded": 1, "failed": 0, "cancelled": 0}
    limits = watched.metrics.by("limited_loads_total")
    assert {stage: count for stage, count in limits.items() if count} == {report.limited_by: 1}
    read = watched.metrics.by("read_bytes_total")
    assert read == by_source(*report.hosts)
    assert read["peer"] == read["page_cache"] == LARGE_BYTES
    assert coordinator["load_duration_seconds_count"] == 1
    assert coordinator["load_duration_seconds_sum"] == pytest.approx(report.seconds)
    rate = coordinator["last_load_bytes_per_second"]
    assert rate == pytest.approx(4 * LARGE_BYTES / report.seconds)
    assert watched.metrics.by("workers") == {"ready": 2, "draining": 0, "disconnected": 0}
    assert coordinator['models{state="ready"}'] == coordinator['model_ready{model="m"}'] == 1

    for worker, host in zip(workers, report.hosts, strict=True):
        port = Port(worker)
        held = {device.name: device.bytes for device in host.devices}
        assert min(held.values()) >= LARGE_BYTES
        assert port.by("resident_bytes") == held
        assert port.by("reserved_bytes") == dict.fromkeys(held, 0)
        for name, size in held.items():
            assert coordinator[f'resident_bytes{{worker="{worker.id}",device="{name}"}}'] == size
        assert port.by("read_bytes_total") == by_source(host)
        series = port.series()
        assert series["sent_bytes_total"] == host.sent_bytes > 0
        assert series["load_duration_seconds_count"] == 1
        assert series["load_duration_seconds_sum"] == pytest.approx(host.seconds)
        assert host.seconds > 0
    assert coordinator['model_bytes{model="m"}'] == 2 * sum(held.values())

    with Client(workers[1], "m"):
        port.wait_for("attached_programs", 1)
    port.wait_for("attached_programs", 0)

    # What has gone takes its series along, and leaves the counters.
    watched.api.unload("m")
    workers[0].kill()
    watched.metrics.wait_for('model_bytes{model="m"}', None)
    watched.metrics.wait_for('resident_bytes{worker="node0",device="cpu:0"}', None)
    watched.metrics.wait_for('resident_bytes{worker="node1",device="cpu:0"}', 0)
    assert watched.metrics.by("workers") == {"ready": 1, "draining": 0, "disconnected": 1}
    assert watched.metrics.by("read_bytes_total") == read
    assert watched.metrics.by("loads_total") == {"succeeded": 1, "failed": 0, "cancelled": 0}


def test_a_running_load_and_a_drain(watched, large_file, gate):
    worker = watched.add_worker("node0", *METRICS, under=gate.at(IN_LARGE_FILE))
    port = Port(worker)
    stream = watched.api.start("m", large_file, hosts=1)
    read = gate.wait()
    size = watched.api.get("m").report.hosts[0].devices[0].bytes
    port.wait_for('reserved_bytes{device="cpu:0"}', size)
    watched.metrics.wait_for('reserved_bytes{worker="node0",device="cpu:0"}', size)
    assert port.by("resident_bytes") == {"cpu:0": 0}
    series = watched.metrics.series()
    assert (series["running_loads"], series['model_ready{model="m"}']) == (1, 0)

    for daemon, probed in (worker, port), (watched.coordinator, watched.metrics):
        assert probed.get("/readyz") == OK
        daemon.terminate()
        probed.wait_for_readiness(503, "draining")
        assert probed.get("/healthz") == OK
    watched.metrics.wait_for('workers{state="draining"}', 1)
    gate.open()
    read.release()
    ready(stream)
    assert worker.exit_status() == watched.coordinator.exit_status() == 0


def test_loads_that_fail_or_are_cancelled_and_plans(watched, model):
    watched.add_worker("node0")
    watched.api.plan(model, hosts=1)
    with fails("NOT_FOUND"):
        list(watched.api.start("missing", model / "missing", hosts=1))
    stream = watched.api.start("waiting", model, hosts=2)
    next(stream)
    watched.api.cancel("waiting")
    assert watched.metrics.by("loads_total") == {"succeeded": 0, "failed": 1, "cancelled": 1}
    assert watched.metrics.series()["load_duration_seconds_count"] == 0
    assert not any(watched.metrics.by("read_bytes_total").values())


def test_requests_that_are_retried(watched, nginx, large_file):
    with FaultyProxy(nginx.port, first(2, answer(503))) as proxy:
        port = Port(watched.add_worker("node0", *METRICS, allow=[f"{proxy.url}/"]))
        watched.api.load("m", proxy.address(nginx.serve(large_file)), hosts=1)
    assert proxy.faults == {"503": 2}
    assert port.by("retries_total") == {"request": 2, "corrupt_message": 0, "reconnection": 0}
    for probed in port, watched.metrics:
        assert probed.by("read_bytes_total") == by_source() | {"remote": LARGE_BYTES}


def test_a_corrupt_message_and_a_replaced_worker(watched, large_file, gate):
    contents, flipped = large_file.read_bytes(), []

    def flip_a_bit_of_the_weights(offset, data):
        if flipped or offset < MIB or len(data) < 64 or data[:64] not in contents:
            return data
        flipped.append(offset)
        return bytes([data[0] ^ 1]) + data[1:]

    peer_port = watched.reserve_port()
    relay = watched.enter(Relay(peer_port, flip_a_bit_of_the_weights))
    flags = ["--peer-listen", f"127.0.0.1:{peer_port}", "--peer-address", relay.address]
    port = Port(watched.add_worker("node0", *METRICS, *flags))
    lost = watched.add_worker("node1", under=gate.everywhere())
    stream = watched.api.start("m", large_file, {"strategy": "local"}, hosts=2)
    gate.wait()
    lost.kill()
    watched.add_worker("node1")
    ready(stream)
    watched.api.unload("m")
    report = watched.api.load("other", large_file, EXCHANGE, hosts=2).report
    assert flipped
    assert port.by("retries_total")["corrupt_message"] == 1
    assert watched.metrics.by("retries_total") == {
        "corrupt_message": 1,
        "replaced_worker": 1,
        "reassigned_block": report.reassigned_blocks,
    }


@pytest.mark.slow
def test_blocks_that_are_taken_from_a_hung_reader(watched, large_file, gate):
    for i in range(3):
        watched.add_worker(f"node{i}", under=gate.at(IN_LARGE_FILE) if i == 1 else ())
    stream = watched.api.start("m", large_file, EXCHANGE, hosts=3)
    gate.wait()
    report = ready(stream).report
    assert watched.metrics.by("retries_total")["reassigned_block"] == report.reassigned_blocks > 0


def test_a_worker_is_ready_while_it_is_registered(empty_cluster, model):
    port = Port(empty_cluster.spawn_worker("node0", *METRICS))
    for reconnections in range(2):
        port.wait_for_readiness(503, "cannot reach the coordinator")
        assert port.get("/healthz") == OK
        assert port.series()["connected"] == 0
        coordinator = Port(empty_cluster.start_coordinator(*METRICS))
        assert coordinator.get("/readyz") == coordinator.get("/healthz") == OK
        port.wait_for_readiness(200, "ok")
        assert port.series()["connected"] == 1
        assert port.by("retries_total")["reconnection"] == reconnections
        if reconnections == 0:
            empty_cluster.api.load("m", model, hosts=1)
            empty_cluster.coordinator.kill()
    # The successor has the model, but did not load it.
    coordinator.wait_for('model_ready{model="m"}', 1)
    assert not any(coordinator.by("loads_total").values())

    twin = empty_cluster.spawn_worker("node0", *METRICS, path=empty_cluster.folder / "twin.sock")
    Port(twin).wait_for_readiness(503, "refused by the coordinator")


def test_silent_and_mistaken_clients_keep_no_probe_waiting(watched):
    port = watched.metrics
    with contextlib.ExitStack() as stack:

        def connect(request):
            client = stack.enter_context(socket.create_connection(port.address, PATIENCE))
            client.sendall(request)
            return client

        silent = [connect(b"GET /met" * (i % 2)) for i in range(100)]
        assert port.get("/healthz?verbose") == OK
        assert silent[0].recv(1) == b""  # It has made room.
        silent[-1].sendall(b"rics HTTP/1.0\r\n\r\n")
        assert silent[-1].recv(12) == b"HTTP/1.1 200"
        assert connect(b"PRI * HTTP/2.0\r\n\r\n").recv(12) == b"HTTP/1.1 400"
        assert connect(b"x" * 20_000).recv(12) == b"HTTP/1.1 431"
    assert port.get("/")[0] == 404
    assert port.get("/metrics", "POST")[0] == 405
    assert port.get("/readyz", "HEAD") == (200, "")


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_a_bad_or_busy_address_is_refused_first(role, empty_cluster, tmp_path):
    path = empty_cluster.folder / "socket"
    flags = ["--listen", "0"]
    if role == "worker":
        flags = ["--coordinator", empty_cluster.address, "--socket", path, "--allow", tmp_path]
    weightlift(role, *flags, "--metrics", "9x").refused("--metrics", "'9x' is not an address")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        result = weightlift(role, *flags, "--metrics", address)
    result.refused("--metrics", address, "in use")
    assert len(result.stderr.splitlines()) == 1
    assert not path.exists()


@pytest.mark.slow
def test_promtool_accepts_both_roles(watched, model):
    def check(text):
        command = [ROOT / "run", "promtool", "check", "metrics"]
        return subprocess.run(command, input=text, text=True, capture_output=True, check=False)

    port = Port(watched.add_worker("node0", *METRICS, devices="2xcpu"))
    watched.api.load("org/model:v1@main", model, hosts=1)
    for probed in watched.metrics, port:
        text = probed.get("/metrics")[1]
        assert "load_duration_seconds_count 1" in text
        result = check(text)
        assert result.returncode == 0, result.stderr
    assert "_total" in check(text.replace("_total", "")).stderr


def test_a_dirty_model_whose_files_are_gone_is_not_ready(watched, model, tmp_path):
    [worker] = watched.add_workers(1)
    watched.api.load("m", model, hosts=1)
    attach(worker, "m", "--mode", "own")
    moved = model.rename(tmp_path / "moved")
    refused("FAILED_PRECONDITION", worker, "m")
    watched.metrics.wait_for('model_ready{model="m"}', 0)
    assert watched.metrics.by("models")["incomplete"] == 1
    [row] = [line for line in watched.cli("status").stdout.splitlines() if line.startswith("m ")]
    assert all(word in row for word in ("incomplete", str(model), "load it again"))
    watched.coordinator.wait_for("m version 1: incomplete: worker node0")

    moved.rename(model)
    attach(worker, "m")
    watched.metrics.wait_for('model_ready{model="m"}', 1)
