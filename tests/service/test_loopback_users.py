"""On loopback, both ends admit only their own user and root, unless told otherwise."""

import os
import shutil
import socket
import sys

import pytest

from tests.support.attach import assert_exact, attach
from tests.support.certificates import Authority
from tests.support.command import run
from tests.support.namespaces import unshared
from tests.support.one_shot import Job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv"
    ),
]


def as_user(uid):
    """Words to put before a command. It keeps root's access to files, and so to the build."""
    keep = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *keep]


ALICE, BOB = as_user(4321), as_user(4322)
CURE = ("--token-file", "--insecure")


def start_coordinator(cluster, user, *flags, address=None):
    command = [*user, "weightlift", "coordinator", "--listen", address or cluster.address, *flags]
    coordinator = cluster.spawn(command).wait_for("listening on")
    cluster.api = cluster.connect()
    return coordinator


def grpcurl(user, cluster, method):
    return run([*user, shutil.which("grpcurl"), "-plaintext", cluster.address, method])


def test_another_user_can_neither_command_nor_join(cluster, model):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    for words in ["status"], ["unload", "m"], ["cancel", "m"], ["load", model, "--hosts=1"]:
        run([*BOB, *cluster.command(*words)]).refused("uid 4322", *CURE)
    # What the caller says of itself changes nothing.
    run([*BOB, *cluster.command("unload", "m", "--insecure")]).refused("uid 4322")
    assert "PermissionDenied" in grpcurl(BOB, cluster, "weightlift.v1.Coordinator/List").stderr
    cluster.spawn_worker("outsider", under=BOB).wait_for("refused by the coordinator")
    assert cluster.api.connected() == ["node0"]
    assert_exact(attach(worker, "m"), model)
    assert "SERVING" in grpcurl(BOB, cluster, "grpc.health.v1.Health/Check").succeeded().stdout


def test_a_users_coordinator_admits_that_user_and_root(empty_cluster, model):
    cluster = empty_cluster
    start_coordinator(cluster, ALICE)
    cluster.add_worker("hers", under=ALICE)
    run([*ALICE, *cluster.command("load", model, "--hosts=1", "--name=m")]).succeeded()
    for user in ALICE, []:
        assert "hers" in grpcurl(user, cluster, "weightlift.v1.Coordinator/List").succeeded().stdout
    run([*BOB, *cluster.command("status", "--insecure")]).refused("uid 4321", "uid 4322")

    # Root is admitted, but takes no orders from her unless it says so.
    cluster.spawn_worker("roots").wait_for("does not trust the coordinator")
    cluster.cli("status").refused("another user (uid 4321)", *CURE)
    assert [worker["id"] for worker in cluster.status("--insecure")["workers"]] == ["hers"]


LISTENS = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
while True:
    print("got", server.accept()[0].recv(100), flush=True)
"""
PYTHON_CLIENT = "import sys, weightlift; weightlift.Client(sys.argv[1]).status()"


def test_nothing_is_sent_to_another_users_listener(empty_cluster, model):
    cluster = empty_cluster
    listener = cluster.spawn([*BOB, sys.executable, "-c", LISTENS, cluster.port])
    listener.wait_for("listening")
    for host in "127.0.0.1", "127.1", "[::ffff:127.0.0.1]":
        command = ["weightlift", "load", model, "--coordinator", f"{host}:{cluster.port}"]
        run([*command, "--hosts=1"]).refused("uid 4322")
    assert "PermissionError" in run([sys.executable, "-c", PYTHON_CLIENT, cluster.address]).stderr
    assert set(listener.wait_for("got", 4).log().splitlines()) == {"listening", "got b''"}


@pytest.mark.parametrize("how", ["token", "insecure"])
def test_a_token_or_insecure_lets_users_work_together(empty_cluster, model, tmp_path, how):
    cluster = empty_cluster
    (tmp_path / "token").write_text("sesame")
    flags = ["--token-file", tmp_path / "token"] if how == "token" else ["--insecure"]
    coordinator = start_coordinator(cluster, ALICE, *flags)
    worker = cluster.spawn_worker("roots", *flags).registered()
    run([*BOB, *cluster.command("load", model, "--hosts=1", "--name=m", *flags)]).succeeded()
    assert_exact(attach(worker, "m"), model)
    assert ("any user of this machine" in coordinator.log()) == (how == "insecure")


def test_tls_alone_admits_no_other_user(empty_cluster, tmp_path):
    authority = Authority(tmp_path)
    start_coordinator(empty_cluster, ALICE, *authority.identity("server"))
    status = empty_cluster.command("status", *authority.trust())
    run([*ALICE, *status]).succeeded()
    run([*BOB, *status]).refused("uid 4322")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_other_spellings_of_loopback(empty_cluster, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("there is no IPv6")
    address = f"{host}:{empty_cluster.port}"
    start_coordinator(empty_cluster, [], address=address)
    status = ["weightlift", "status", "--coordinator", address]
    run(status).succeeded()
    run([*BOB, *status]).refused("uid 4322")


def test_users_that_a_namespace_cannot_tell_apart_are_not_admitted(empty_cluster):
    start_coordinator(empty_cluster, unshared("--user"))
    run([*BOB, *empty_cluster.command("status")]).refused("cannot identify", *CURE)


def test_a_job_takes_no_host_of_another_user(tmp_path, model):
    with Job(tmp_path, model, 2) as job:
        first = job.start(0).wait_for("listening")
        job.start(1, under=BOB, then=None).finish().refused("uid 4322", *CURE)
        job.assert_succeeds([first, job.start(1)])


def test_a_host_joins_no_job_of_another_user(tmp_path, model):
    with Job(tmp_path, model, 2) as job:
        job.start(0, under=BOB, then=None).wait_for("listening")
        job.start(1).finish().refused("another user (uid 4322)", *CURE)
