"""The short version of `./run chaos`, and the faults that the long one has found."""

import contextlib
import resource
import signal

import grpc
import pytest

from bench import rig
from tests.chaos import machines, programs
from tests.chaos.faults import KINDS, MPIRUN, ONE_SHOT, SERVICE
from tests.chaos.pool import outcomes
from tests.chaos.scenario import scenario_of
from tests.chaos.trial import CLEAR_ERROR, EXACT
from tests.support.checkpoints import MIB
from tests.support.command import run, started
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# None of these waits for a time-out.
SEEDS = [3, 4, 8, 12, 15, 17, 18, 46]


def test_each_kind_of_fault_ends_with_exact_digests_or_a_clear_error():
    ended = list(outcomes(SEEDS, jobs=4))
    print(*ended, sep="\n")
    assert {outcome.verdict for outcome in ended} == {EXACT, CLEAR_ERROR}
    fired = {name for outcome in ended for name, did in outcome.fired if did}
    assert fired == {kind.name for kind in KINDS}
    assert any(scenario_of(seed).relays for seed in SEEDS) == machines.are_available()
    assert {scenario_of(seed).mode for seed in SEEDS} == {SERVICE, MPIRUN, ONE_SHOT}


def test_saves_leave_the_old_checkpoint_or_the_new():
    result = run(programs.saves(0, 12)).succeeded()
    assert ": old after" in result.stderr
    assert ": new after" in result.stderr


@pytest.mark.skipif(bool(rig.missing()), reason="it needs network namespaces")
def test_updates_leave_each_replica_a_whole_version():
    result = run(programs.updates(0, 5, 5)).succeeded()
    assert "clear error" in result.stderr
    assert "newest version" in result.stderr


@pytest.mark.parametrize("one_shot", [False, True])
def test_a_load_that_is_killed_leaves_no_socket(empty_cluster, large_file, gate, one_shot):
    (folder := empty_cluster.folder / "tmp").mkdir()
    command = ["weightlift", "load", large_file, "--devices", "cpu"]
    if one_shot:
        command += ["--coordinator", empty_cluster.address, "--hosts", 1, "--host-index", 0]
    with started([*gate.everywhere(), *command, "--", "true"], {"TMPDIR": str(folder)}) as load:
        gate.wait()
        load.popen.kill()
        assert load.finish().status == -signal.SIGKILL
    assert list(folder.iterdir()) == []


def test_running_out_of_memory_inside_grpc_is_said(cluster):
    cluster.api.list()
    resource.prlimit(cluster.coordinator.pid, resource.RLIMIT_AS, (0, 0))
    with contextlib.suppress(grpc.RpcError):
        cluster.api.get("m" * (3 * MIB))
    assert cluster.coordinator.exit_status() == 1
    assert "error: out of host memory" in cluster.coordinator.log()


def test_a_host_that_stalls_with_its_part_loaded_is_said_to(empty_cluster, large_file, gate):
    cluster = empty_cluster
    cluster.start_coordinator("--stall-timeout", 3)
    first = cluster.add_worker("node0")
    cluster.add_worker("node1", under=gate.everywhere())
    stream = cluster.api.start("m", large_file, {"strategy": "local"}, hosts=2)
    gate.wait()
    eventually(lambda: cluster.api.get("m").done_bytes, lambda done: done >= 48 * MIB)
    first.pause()
    gate.close()
    with pytest.raises(grpc.RpcError, match=r"node0 .*has stalled"):
        list(stream)
