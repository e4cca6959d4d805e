"""Who may reach the coordinator, and what a bad request can do to it."""

import shutil
import socket
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.api import fails
from tests.support.attach import assert_exact, attach
from tests.support.certificates import Authority
from tests.support.checkpoints import MIB
from tests.support.command import run
from tests.support.namespaces import unshared
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow

TOKEN = "correct-horse-battery-staple"
METHODS = ["Plan", "Load", "Watch", "Get", "List", "Cancel", "Unload"]
JOIN = "/weightlift.internal.Fleet/Join"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def token_flag(tmp_path):
    def write(token=TOKEN):
        (tmp_path / token).write_text(token + "\n")
        return ["--token-file", tmp_path / token]

    return write


def send(api, method, *messages):
    """Sends bytes as they are to a method of any kind, and returns the replies."""
    path = method if "/" in method else f"/weightlift.v1.Coordinator/{method}"
    return list(api.channel.stream_stream(path)(iter(messages), timeout=PATIENCE))


def listening_on(daemon):
    """The addresses of its TCP listeners, as the kernel spells them."""
    tables = [Path(f"/proc/{daemon.pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    own = daemon.descriptors()
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


@pytest.mark.parametrize(
    ("flags", "port"), [([], 7717), (["--listen", "7000"], 7000), (["--listen", ":7001"], 7001)]
)
def test_listeners_default_to_loopback(cluster, flags, port):
    if not shutil.which("ip"):
        pytest.skip("ip is not installed")
    isolated = [*unshared("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    coordinator = cluster.spawn([*isolated, "weightlift", "coordinator", *flags])
    coordinator.wait_for(f"listening on 127.0.0.1:{port}")
    [address] = listening_on(coordinator)
    assert address.endswith(f"0100007F:{port:04X}")


def test_any_other_address_needs_tls_and_authentication(cluster, ours, token_flag):
    command = [*unshared("--net"), "weightlift", "coordinator", "--listen"]
    tls = ours.identity("server")
    for address in "0.0.0.0:7717", "[::]:7717":
        for flags in [], tls, token_flag():
            run([*command, address, *flags]).refused("--insecure")
    for flags in [*tls, *token_flag()], [*tls, *ours.trust()], ["--insecure"]:
        cluster.spawn([*command, "0.0.0.0:7717", *flags]).wait_for("listening on 0.0.0.0:7717")


def test_a_worker_opens_one_port_and_only_where_its_coordinator_is(cluster, model):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    [coordinators], [workers] = listening_on(cluster.coordinator), listening_on(worker)
    assert all("0100007F:" in address for address in (workers, coordinators))


def test_a_port_is_not_shared_with_a_second_coordinator(cluster):
    result = run(["weightlift", "coordinator", "--listen", cluster.address])
    assert result.status != 0
    assert cluster.address in result.messages("error")[0]


def test_bad_security_files_are_refused(ours, theirs, tmp_path):
    (tmp_path / "empty").touch()
    command = ["weightlift", "coordinator", "--listen", "127.0.0.1:0"]
    tls = ours.identity("server")
    for flags in (
        [*tls, "--token-file", tmp_path / "empty"],
        [*tls, "--token-file", tmp_path / "absent"],
        [*tls, "--tls-ca", tmp_path / "empty"],
        tls[:2],
        [*tls[:2], *theirs.identity("server")[2:]],
        ours.trust(),
    ):
        run([*command, *flags]).refused()


def assert_admitted(cluster, model, flags):
    worker = cluster.add_worker("insider", *flags)
    cluster.cli("load", model, "--name", "m", "--workers", "insider", *flags).succeeded()
    assert_exact(attach(worker, "m"), model)


def assert_shut_out(cluster, *flag_lists):
    """Neither a client nor a worker gets in with any of these."""
    workers = [cluster.spawn_worker(f"outsider{i}", *flags) for i, flags in enumerate(flag_lists)]
    clients = [cluster.start_cli("unload", "m", *flags) for flags in flag_lists]
    for worker, client in zip(workers, clients, strict=True):
        result = client.finish()
        assert result.status != 0
        [error] = result.messages("error")
        assert "TLS" in error or "token" in error
        assert "registered" not in worker.wait_for("trying again").log()
    assert [worker.id for worker in cluster.api.list().workers] == ["insider"]
    assert cluster.api.states() == {("m", 1): "READY"}


def test_tls_with_a_token(empty_cluster, model, ours, theirs, token_flag):
    cluster = empty_cluster
    cluster.start_coordinator(*ours.identity("server"), *token_flag())
    cluster.api = cluster.connect(ours.credentials(), TOKEN)
    assert_admitted(cluster, model, [*ours.trust(), *token_flag()])
    wrong = [*ours.trust(), *token_flag("wrong")]
    assert_shut_out(cluster, [], ours.trust(), wrong, [*theirs.trust(), *token_flag()])
    cluster.cli("status", *wrong).refused("token")

    for token in TOKEN[:-1], TOKEN + "x", TOKEN.upper():
        with fails("UNAUTHENTICATED"):
            cluster.connect(ours.credentials(), token).list()
    anonymous = cluster.connect(ours.credentials())
    for method in [*METHODS, JOIN]:
        with fails("UNAUTHENTICATED"):
            send(anonymous, method, b"")
    assert TOKEN not in cluster.coordinator.log()

    check = health_pb2_grpc.HealthStub(anonymous.channel).Check
    answer = check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert answer.status == answer.SERVING
    listed = run(["grpcurl", "-cacert", ours.ca, cluster.address, "list"]).succeeded()
    assert "weightlift.v1.Coordinator" in listed.stdout


def test_tls_with_client_certificates(empty_cluster, model, ours, theirs):
    cluster = empty_cluster
    cluster.start_coordinator(*ours.identity("server"), *ours.trust())
    cluster.api = cluster.connect(ours.credentials(client_of=ours))
    assert_admitted(cluster, model, [*ours.trust(), *ours.identity("client")])
    assert_shut_out(
        cluster,
        [],
        ours.trust(),
        [*ours.trust(), *theirs.identity("client")],
        [*theirs.trust(), *ours.identity("client")],
    )


def test_with_both_a_certificate_or_a_token_will_do(empty_cluster, ours, theirs, token_flag):
    cluster = empty_cluster
    cluster.start_coordinator(*ours.identity("server"), *ours.trust(), *token_flag())
    for flags in token_flag(), ours.identity("client"):
        assert cluster.status(*ours.trust(), *flags)["workers"] == []
    with fails("UNAUTHENTICATED"):
        cluster.connect(ours.credentials()).list()
    with pytest.raises(grpc.RpcError):
        cluster.connect(ours.credentials(client_of=theirs)).list()


def test_malformed_and_oversized_requests_harm_nothing(cluster, model, tuned):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    for method in [*METHODS, JOIN]:
        with pytest.raises(grpc.RpcError):
            send(cluster.api, method, b"\xff" * 100)
    # As frames: a whole message that is not one, and one that is no greeting.
    for frame in b"\x0a\x03\xff\xff\xff\x10\x01", b"\x10\x01":
        with pytest.raises(grpc.RpcError):
            send(cluster.api, JOIN, frame)
    with fails("RESOURCE_EXHAUSTED"):
        cluster.api.load("m", "x" * 5 * MIB, hosts=1)
    with fails("INVALID_ARGUMENT"):
        cluster.api.load("x" * 3 * MIB, model, hosts=1)

    for fields in (
        {"hosts": 2**32 - 1, "wait_seconds": 0},
        {"workers": ["x" * MIB], "wait_seconds": 0},
        {"workers": [f"w{i}" for i in range(100_000)], "wait_seconds": 0},
        {"hosts": 1, "checkpoint": f"{model}/{'x' * MIB}"},
        {"hosts": 1, "checkpoint": f"{tuned}\0"},
        {"hosts": 1, "spec": {"mesh": "a=4294967296,b=4294967296"}},
        {"hosts": 1, "spec": {"mesh": "x" * MIB}},
    ):
        with pytest.raises(grpc.RpcError) as caught:
            cluster.api.load(**{"name": "m", "checkpoint": tuned, **fields})
        # Not, say, the client's own refusal of an error message that repeats the request.
        assert caught.value.code().name in ("INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND")
    for size in {"hosts": 2**32 - 1, "cuda_devices": 8}, {"hosts": 1, "cpu_devices": 2**32 - 1}:
        with fails("INVALID_ARGUMENT"):
            cluster.api.plan(model, **size)

    with socket.create_connection(("127.0.0.1", cluster.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert cluster.api.states() == {("m", 1): "READY"}
    assert cluster.api.connected() == ["node0"]
    assert_exact(attach(worker, "m"), model)
    cluster.api.load("m", tuned, hosts=1)
