"""A published model on four workers, driven by the command, by grpcurl and by grpcio."""

import json

import pytest
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.api import fails, state_of
from tests.support.attach import assert_exact, attach, refused
from tests.support.checkpoints import Tensor, split, write_file, write_layout
from tests.support.cluster import Cluster
from tests.support.command import devices_of, run
from tests.support.oracle import FSDP, assert_shards, mesh_flag, reported_shards
from tests.support.published import MINILM, download
from tests.support.waiting import PATIENCE

SERVICE = "weightlift.v1.Coordinator"
RULES = [
    split(r".*\.(query|key|value)\.(weight|bias)", 0, "tp", granule=32),
    split(r".*intermediate\.dense\.weight", 0, "tp", "dp", segments=[512, 1024]),
    {
        "match": r".*(dense|_embeddings)\.weight",
        "split": [{"dim": 0, "axes": ["dp"]}, {"dim": 1, "axes": ["tp"]}],
    },
    {"match": r"pooler\..*", "skip": True},
]


@pytest.fixture(scope="module")
def minilm():
    return download(MINILM)


@pytest.fixture(scope="module")
def running(v1, minilm, tmp_path_factory):
    # The snapshot's files are links into the blobs beside it.
    allow = [minilm.parents[1], tmp_path_factory.getbasetemp()]
    with Cluster(v1) as cluster:
        cluster.start_coordinator()
        yield cluster, cluster.add_workers(4, devices="2xcpu", allow=allow)


@pytest.fixture
def cluster(running):
    yield running[0]
    for name in {name for name, _ in running[0].api.states()}:
        running[0].api.unload(name)


@pytest.fixture
def workers(running):
    return running[1]


def attach_all(workers, name):
    return [attach(w, name, "--device", f"cpu:{i}") for w in workers for i in range(2)]


def as_json(message):
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def grpcurl(cluster, *words, request=None):
    data = [] if request is None else ["-d", json.dumps(request)]
    return run(["grpcurl", "-plaintext", *data, cluster.address, *words])


def replies(result):
    """The JSON objects that grpcurl printed one after another."""
    return json.loads("[" + result.succeeded().stdout.replace("\n}\n{", "\n},{") + "]")


def test_the_command(cluster, workers, minilm, tmp_path):
    mesh = {"dp": 2, "tp": 4}
    flags = ["--hosts", 4, mesh_flag(mesh), "--layout", write_layout(tmp_path, RULES), "--json"]
    plan = cluster.cli("plan", minilm, *flags).report()
    assert cluster.status()["models"] == []

    report = cluster.cli("load", minilm, "--name", "minilm", "--digest", *flags).report()
    assert (report["name"], int(report["version"])) == ("minilm", 1)
    assert [host["worker_id"] for host in report["hosts"]] == [worker.id for worker in workers]
    assert devices_of(report) == devices_of(plan)
    for field in "strategy", "checkpoint_bytes", "tensors", "skipped_tensors", "files", "mesh":
        assert report[field] == plan[field]
    assert_shards(report, minilm, RULES, mesh)
    assert_exact(attach_all(workers, "minilm"), minilm, RULES, mesh)

    status = cluster.status()
    assert [(model["name"], model["state"]) for model in status["models"]] == [("minilm", "READY")]
    resident = [d["resident_bytes"] for worker in status["workers"] for d in worker["devices"]]
    assert resident == [device["bytes"] for device in devices_of(report)]
    table = cluster.cli("status").succeeded().stdout
    assert all(word in table for word in ("minilm", "node0", "node3"))

    cluster.cli("unload", "minilm").succeeded()
    assert cluster.status()["models"] == []
    refused("NOT_FOUND", workers[0], "minilm")
    cluster.assert_all_freed()


def test_grpcurl_can_describe_every_service_and_check_health(cluster):
    services = grpcurl(cluster, "list").succeeded().stdout.split()
    assert {SERVICE, "grpc.health.v1.Health"} <= set(services)
    for service in services:
        grpcurl(cluster, "describe", service).succeeded()
    assert replies(grpcurl(cluster, "grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]


def test_grpcurl_needs_only_reflection(cluster, workers, minilm):
    request = {"name": "curled", "hosts": 4, "spec": {"checkpoint": str(minilm), "preset": FSDP}}
    events = replies(grpcurl(cluster, f"{SERVICE}/Load", request=request))
    assert events[-1]["model"]["state"] == "READY"
    assert_exact(attach_all(workers, "curled"), minilm, FSDP, {"fsdp": 8})

    [listed] = replies(grpcurl(cluster, f"{SERVICE}/List"))
    assert [model["name"] for model in listed["models"]] == ["curled"]
    [unloaded] = replies(grpcurl(cluster, f"{SERVICE}/Unload", request={"name": "curled"}))
    assert unloaded["state"] == "UNLOADED"
    assert "NotFound" in grpcurl(cluster, f"{SERVICE}/Get", request={"name": "other"}).stderr


def test_grpcio(cluster, workers, minilm):
    spec = {"preset": FSDP, "digest": True}
    plan = cluster.api.plan(minilm, spec, hosts=4)
    events = list(cluster.api.start("python", minilm, spec, hosts=4))

    models = [event.model for event in events if event.HasField("model")]
    for field in "state", "done_bytes":
        values = [getattr(model, field) for model in models]
        assert values == sorted(values), field
    last = events[-1].model
    assert (state_of(last), last.version, last.checkpoint) == ("READY", 1, str(minilm))
    assert last.done_bytes == last.total_bytes >= plan.checkpoint_bytes
    assert [host.devices for host in last.report.hosts] == [host.devices for host in plan.hosts]
    assert cluster.api.get("python") == last

    shards = [as_json(shard) for event in events for shard in event.shards]
    assert_shards({"shards": shards}, minilm, FSDP, {"fsdp": 8})
    assert_exact(attach_all(workers, "python"), minilm, FSDP, {"fsdp": 8})


def test_health(cluster):
    check = health_pb2_grpc.HealthStub(cluster.api.channel).Check
    for service in "", SERVICE:
        answer = check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE)
        assert answer.status == answer.SERVING
    with fails("NOT_FOUND"):
        check(health_pb2.HealthCheckRequest(service="other"), timeout=PATIENCE)


def test_a_plan_for_imagined_hosts(cluster, minilm):
    plan = cluster.api.plan(minilm, {"preset": FSDP}, hosts=16, cuda_devices=8)
    assert [len(host.devices) for host in plan.hosts] == [8] * 16
    weights = sum(device.weight_bytes for host in plan.hosts for device in host.devices)
    assert weights == plan.checkpoint_bytes
    assert cluster.api.held_bytes() == 0


@pytest.mark.slow
def test_100_000_tensors_pass_a_client_with_default_limits(cluster, workers, tmp_path):
    names = (f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.weight" for i in range(100_000))
    path = write_file(tmp_path / "many.safetensors", [Tensor(n, "F16", (2, 4)) for n in names])
    events = list(cluster.api.start("many", path, {"digest": True}, hosts=1))
    assert events[-1].model.report.tensors == 100_000
    assert sum(event.ByteSize() for event in events) > 4 << 20

    seen = attach(workers[0], "many")
    assert_exact(seen, path)
    digests = {name: shard[2] for (name, _), shard in reported_shards(seen).items()}
    shards = [shard for event in events for shard in event.shards]
    assert len({(shard.name, shard.global_device) for shard in shards}) == len(shards) == 200_000
    assert all(shard.sha256 == digests[shard.name] for shard in shards)


@pytest.mark.parametrize("method", ["watch", "get", "cancel", "unload"])
def test_an_unknown_name(cluster, method):
    with fails("NOT_FOUND", "nothing"):
        list(getattr(cluster.api, method)("nothing"))  # A stream fails only when it is read.
    if method in ("cancel", "unload"):
        cluster.cli(method, "nothing").refused("nothing")


@pytest.mark.parametrize(
    "fields",
    [
        {"name": ""},
        {"name": "x" * 129},
        {"name": "two words"},
        {"name": "escape\x1b[2J"},
        {"checkpoint": ""},
        {"hosts": 0},
        {"workers": ["node0"]},
        {"hosts": 0, "workers": ["node0", "node0"]},
        {"spec": {"preset": "diagonal"}},
        {"spec": {"strategy": "teleport"}},
        {"spec": {"mesh": "dp=3"}},
        {"spec": {"mesh": "dp="}},
        {"spec": {"staging_bytes": 0}},
        {"spec": {"max_buffer_bytes": 0}},
        {"spec": {"rules": {"rules": [{"match": "("}]}}},
        {"spec": {"rules": {"rules": [split("up.weight", 7, "tp")]}}},
    ],
    ids=lambda fields: ascii(fields)[:60],
)
def test_a_bad_request(cluster, model, fields):
    with fails("INVALID_ARGUMENT"):
        cluster.api.load(**{"name": "bad", "checkpoint": model, "hosts": 2, **fields})
    cluster.assert_all_freed()


def test_a_bad_checkpoint_fails_plan_and_load_alike(cluster, tmp_path):
    missing, broken = tmp_path / "missing", tmp_path / "broken.safetensors"
    broken.write_bytes(b"not a safetensors file")
    for code, path in ("NOT_FOUND", missing), ("INVALID_ARGUMENT", broken):
        with fails(code, path.name):
            cluster.api.plan(path, hosts=4)
        with fails(code, path.name):
            cluster.api.load("broken", path, hosts=4)
        cluster.cli("load", path, "--hosts", 4, "--name", "broken").refused(path.name)
        model = cluster.api.get("broken")
        assert state_of(model) == "FAILED"
        assert path.name in model.error.message
    assert cluster.api.states() == {}
