"""The transports between real processes. Their other tests are in transport."""

import contextlib
import re
import signal
from pathlib import Path

import pytest

from tests.support.command import BUILT, run, started
from tests.support.transports import OVER_TCP, SUITE
from tests.support.waiting import eventually

THROUGHPUT = BUILT / "transport/throughput"


@pytest.mark.parametrize("way", [[], OVER_TCP], ids=["shared-memory", "tcp"])
def test_mpi_conforms(way):
    result = run(["mpirun", "-np", 3, *way, SUITE, "--gtest_filter=*/mpi", "--gtest_color=no"])
    assert result.status == 0, result.stdout + result.stderr
    assert len(re.findall(r"PASSED  \] [1-9]", result.stdout)) == 3


def test_throughput_under_mpirun():
    result = run(["mpirun", "-np", 2, THROUGHPUT, "mpi", "--seconds", 0.05]).succeeded()
    assert float(result.stdout.removesuffix(" GB/s\n")) > 0


def cpu_ticks(process):
    fields = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


@contextlib.contextmanager
def streaming(folder, transport):
    """A sender and a receiver that are well under way, and would go on for long."""
    words = [folder / transport, "--transport", transport, "--seconds", 1000]
    with (
        started([THROUGHPUT, "receive", *words]) as receiver,
        started([THROUGHPUT, "send", *words]) as sender,
    ):
        eventually(lambda: cpu_ticks(receiver), lambda ticks: ticks > 20)
        try:
            yield sender, receiver
        finally:
            receiver.popen.kill()


@pytest.mark.parametrize("transport", ["tcp", "tls", "shm"])
def test_a_receiver_that_dies_fails_the_link(tmp_path, transport):
    with streaming(tmp_path, transport) as (sender, receiver):
        receiver.popen.kill()
        result = sender.finish()
    assert result.status == 1, str(result)
    assert ("has gone" if transport == "shm" else "127.0.0.1:") in result.stderr


def test_a_receiver_outlives_the_neighbour_whose_memory_it_reads(tmp_path):
    with streaming(tmp_path, "shm") as (sender, receiver):
        maps = Path(f"/proc/{receiver.popen.pid}/maps")
        assert re.search(r" r--s .*memfd:", maps.read_text())
        sender.popen.kill()
        eventually(maps.read_text, lambda text: "memfd:" not in text)
        assert receiver.popen.poll() is None


@pytest.mark.slow
def test_a_receiver_that_is_paused_fails_a_tcp_link(tmp_path):
    with streaming(tmp_path, "tcp") as (sender, receiver):
        receiver.popen.send_signal(signal.SIGSTOP)
        result = sender.finish()
    assert result.status == 1, str(result)
    assert "127.0.0.1:" in result.stderr


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["--peer-listen", "no port"], "--peer-listen"),
        (["--peer-address", "host:99999"], "--peer-address"),
        (["--peer-address", "0.0.0.0:1"], "cannot dial"),
        (["--peer-listen", "0.0.0.0:0"], "--insecure"),
    ],
)
def test_a_worker_refuses_peer_flags_that_cannot_work(cluster, tmp_path, flags, mention):
    words = ["--devices", "cpu", "--socket", cluster.folder / "s", "--allow", tmp_path, *flags]
    cluster.cli("worker", *words).refused(mention)
