"""Hosts of a one-shot job that are lost: in mid-load, around the commit, and after it."""

import errno
import os
import signal

import pytest

from tests.support import checkpoints
from tests.support.one_shot import Job
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

REJOINED = "reading this host's part from storage"


@pytest.fixture
def job(tmp_path, large_file):
    with Job(tmp_path, large_file, 3, "--strategy", "local", "--metrics", "0") as job:
        yield job


def start_held(job, gate, index):
    """All hosts, and a read at which the one with this index is held."""
    hosts = [job.start(i, under=gate.everywhere() if i == index else ()) for i in range(job.size)]
    return hosts, gate.wait()


def await_staged(host):
    eventually(lambda: host.metric("worker_load_duration_seconds_count"))


@pytest.mark.parametrize("strategy", ["local", "exchange"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_host_is_killed_in_mid_load(tmp_path, large_file, gate, index, strategy):
    with Job(tmp_path, large_file, 3, "--strategy", strategy) as job:
        hosts, _ = start_held(job, gate, index)
        hosts[index].kill()
        assert [host.output() for host in hosts] == ["", "", ""]
        hosts[index] = job.start(index)
        job.assert_succeeds(hosts)
        assert REJOINED not in hosts[index].log()


@pytest.mark.parametrize("index", [0, 1])
def test_sigterm_ends_a_host_whose_read_hangs(job, gate, index):
    hosts, _ = start_held(job, gate, index)
    hosts[index].signal(signal.SIGTERM)
    hosts[index].finish().error(128 + signal.SIGTERM, "signal")
    hosts[index] = job.start(index)
    job.assert_succeeds(hosts)


def test_a_read_error_fails_every_host(job, gate):
    hosts, read = start_held(job, gate, 2)
    read.fail(errno.EIO)
    gate.close()
    for host in hosts:
        host.finish().failed("host 2 on", "Input/output error")


def test_a_host_that_is_lost_for_good_fails_the_others(tmp_path, large_file, gate):
    with Job(tmp_path, large_file, 2, "--strategy", "local", "--wait", 3) as job:
        hosts, _ = start_held(job, gate, 1)
        hosts[1].kill()
        hosts[0].finish().failed("host 1 on", "within 3s")


@pytest.mark.parametrize("lost", [{1}, {0}, {0, 1}])
def test_hosts_are_killed_when_only_some_have_committed(job, gate, lost):
    hosts, _ = start_held(job, gate, 2)
    await_staged(hosts[1])
    hosts[1].pause()
    gate.close()
    eventually(lambda: hosts[2].metric("worker_resident_bytes"))
    assert [host.output() for host in hosts] == ["", "", ""]
    for index in lost:
        hosts[index].kill()
    if 1 not in lost:
        hosts[1].signal(signal.SIGCONT)
    for index in lost:
        hosts[index] = job.start(index)
    job.assert_running(hosts)
    assert hosts[2].attached()["version"] == 2
    assert hosts[2].metric("worker_resident_bytes") < job.checkpoint.stat().st_size / 2


@pytest.mark.parametrize("index", [0, 2])
def test_a_host_that_restarts_while_the_commands_run_reads_its_own_part(job, index):
    hosts = job.start_all()
    job.assert_running(hosts)
    before = hosts[1].metric("worker_read_bytes_total"), hosts[1].metric("worker_resident_bytes")
    hosts[index].kill()
    hosts[index] = job.start(index).wait_for(REJOINED)
    job.assert_running(hosts)
    after = hosts[1].metric("worker_read_bytes_total"), hosts[1].metric("worker_resident_bytes")
    assert after == before
    job.assert_succeeds(hosts)


def test_it_is_refused_if_the_checkpoint_has_changed(tmp_path, model):
    with Job(tmp_path, model, 2) as job:
        hosts = job.start_all()
        job.assert_running(hosts)
        hosts[1].kill()
        os.utime(checkpoints.files_of(model)[0], ns=(1, 1))
        job.start(1).finish().refused("cannot rejoin", "has changed", "restart all")
        job.start(1, "--devices", "2xcpu").finish().refused("had 1 device, and now has 2")
        job.assert_running({0: hosts[0]})


def load_while_host_1_is_paused(job, gate, on_host_0):
    """That one has committed, and does not learn the outcome."""
    hosts = [job.start(0, then=on_host_0), job.start(1, under=gate.everywhere()), job.start(2)]
    gate.wait()
    await_staged(hosts[2])
    hosts[2].pause()
    gate.close()
    eventually(lambda: hosts[1].metric("worker_resident_bytes"))
    hosts[1].pause()
    hosts[2].signal(signal.SIGCONT)
    return hosts


def test_sigterm_during_its_command_keeps_host_0_from_waiting_for_the_absent(job, gate):
    command = ["sh", "-c", "trap 'exit 0' TERM; echo started; read line"]
    hosts = load_while_host_1_is_paused(job, gate, on_host_0=command)
    assert hosts[0].lines(1) == ["started"]
    hosts[1].kill()
    hosts[0].signal(signal.SIGTERM)
    assert hosts[0].popen.wait(PATIENCE) == 0
    assert "has not learned" not in hosts[0].log()


@pytest.mark.parametrize("restarts", [False, True])
def test_host_0_stays_for_a_host_that_has_not_learned_the_outcome(job, gate, restarts):
    hosts = load_while_host_1_is_paused(job, gate, on_host_0=None)
    hosts[0].wait_for("waiting for the other hosts")
    if restarts:
        hosts[1].kill()
        hosts[1] = job.start(1).wait_for(REJOINED)
    else:
        hosts[1].signal(signal.SIGCONT)
    hosts[0].finish().succeeded()
    job.assert_running({1: hosts[1], 2: hosts[2]})


def test_a_job_from_an_address_is_rejoined_too(tmp_path, large_file, nginx):
    address = nginx.serve(large_file)
    with Job(tmp_path, large_file, 2) as job:
        hosts = job.start_all(checkpoint=address)
        job.assert_running(hosts)
        hosts[0].kill()
        hosts[0] = job.start(0, checkpoint=address).wait_for(REJOINED)
        job.assert_succeeds(hosts)
