"""Applies the release's manifests to a real control plane, and runs the pods that it makes."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.command import ROOT, run
from tests.support.control_plane import control_plane, resource
from tests.support.image import Image
from tests.support.kubelet import GPU, GPUS_PER_NODE, Kubelet
from tests.support.network_policy import allowed_ports, listening_ports, ports_in_use
from tests.support.read_gate import ReadGate
from tests.support.release import machines
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NODES = ["node-a", "node-b", "node-c"]  # The first two have workers.
TENSORS = [
    *checkpoints.SMALL_MODEL,
    *(checkpoints.Tensor(f"layer{i}", "F16", (2048, 2048)) for i in range(3)),
]
COORDINATOR_PORT, PEER_PORT = 7717, 7718
RUNTIME_CLASS = resource("RuntimeClass", "nvidia", "node.k8s.io/v1", handler="nvidia")
STRICTLY = ["--validate=strict", "--warnings-as-errors"]
numbers = itertools.count()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    umask = os.umask(0o022)  # The pods' users read what these tests write.
    yield Image(folder)
    os.umask(umask)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def models(image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume") / "models"
    checkpoints.write_folder(folder / "model", TENSORS, files=2)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    room = {"cpu": "64", "memory": "512Gi", "pods": "100", GPU: str(GPUS_PER_NODE)}
    with control_plane(tmp_path_factory.mktemp("kube")) as kubectl:
        kubectl.create(
            RUNTIME_CLASS,
            *(resource("Node", name, status={"capacity": room}) for name in NODES),
        )
        kubectl("label", "nodes", *NODES[:2], "weightlift/worker=true")
        yield kubectl


@pytest.fixture
def namespace(admin, image):
    """Makes one at a level of Pod Security, with Secrets and a claim `models`, as the docs do."""
    kubectl = admin.within(f"test-{next(numbers)}")

    def make(level):
        name, modes = kubectl.namespace, {"accessModes": ["ReadOnlyMany"]}
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        size = {"storage": "1Gi"}
        volume = {"hostPath": {"path": "/models"}, "capacity": size, **modes}
        claim = {"volumeName": name, "resources": {"requests": size}, **modes}
        kubectl.create(
            resource("Namespace", name, labels=labels),
            resource("PersistentVolume", name, spec=volume),
            resource("PersistentVolumeClaim", "models", spec=claim),
        )
        run([image.release / "deploy/kubernetes/create-secrets", name], kubectl.env).succeeded()
        eventually(lambda: kubectl.get("serviceaccounts"))
        return kubectl

    yield make
    kubectl(
        "delete",
        "jobs,daemonsets,deployments,replicasets,pods,pvc,pv",
        "--all",
        "--force",
        "--wait=false",
    )


@pytest.fixture
def overlays(image):
    return image.release / "deploy/kubernetes"


@pytest.fixture
def kubelet_for(image, models, tmp_path):
    with machines([f"pod{i}" for i in range(6)]) as network:
        yield lambda kubectl: Kubelet(kubectl, image, network, tmp_path, models)


def customised(folder, overlay, spec):
    """An operator's own overlay, which renames the Job to "run" and merges `spec` into it."""
    patch = json.dumps(resource("Job", "run", "batch/v1", spec=spec))
    patches = [{"patch": patch, "target": {"kind": "Job"}, "options": {"allowNameChange": True}}]
    settings = {"resources": [os.path.relpath(overlay, folder)], "patches": patches}
    (folder / "kustomization.yaml").write_text(json.dumps(settings))
    return folder


def job_of(folder, overlay, hosts, **env):
    env = [{"name": name, "value": str(value)} for name, value in (env | {"HOSTS": hosts}).items()]
    template = {"spec": {"containers": [{"name": "weightlift", "env": env}]}}
    spec = {"completions": hosts, "parallelism": hosts, "template": template}
    return customised(folder, overlay, spec)


def checked_devices(pod):
    """Pairs of the trainer's name for a device and its number in the mesh."""
    output = pod.output()
    assert "stand-in" not in pod.log()  # It would name a violation.
    found = re.findall(
        rf"^(\S+) is device (\d+) of model: {len(TENSORS)} shards match", output, re.M
    )
    return [(name, int(number)) for name, number in found]


def wait_for_probe(pod, kind):
    eventually(lambda: pod.probe(kind), lambda status: status == 200)


def outcome_of_job(kubectl):
    def ends():
        conditions = kubectl.get("job", "run")["status"].get("conditions", [])
        return [(c["type"], c["reason"]) for c in conditions if c["type"] in ("Complete", "Failed")]

    return eventually(ends)[0]


@pytest.mark.parametrize("level", ["restricted", "baseline"])
def test_the_api_server_accepts_every_overlay_at_its_level(namespace, overlays, level):
    kubectl = namespace(level)
    folders = [path.parent for path in sorted(overlays.glob("*/*/kustomization.yaml"))]
    folders.remove(overlays / "service/socket-owner")
    with_chown = [overlays / "service" / kind for kind in ("cpu", "gpu", "gpu-default-runtime")]
    assert len(folders) == 10
    for folder in folders if level == "restricted" else with_chown:
        result = kubectl.attempt("apply", "--dry-run=server", *STRICTLY, "--kustomize", folder)
        if level == "restricted" and folder in with_chown:
            assert result.status == 1
            assert set(re.findall(r'container "(.*?)"', result.stderr)) == {"socket-owner"}
        else:
            assert "created" in result.succeeded().stdout


def test_the_api_server_refuses_broken_manifests(namespace, overlays, tmp_path):
    kubectl = namespace("restricted")
    rendered = kubectl("kustomize", overlays / "job/gpu")
    for right, wrong, complaint in [
        ("readinessProbe:", "readynessProbe:", "unknown field"),
        ("restartPolicy: Never", "restartPolicy: OnFailure", "podFailurePolicy"),
        ("enableServiceLinks: false", "hostIPC: true", "host namespaces"),
    ]:
        (tmp_path / "broken.yaml").write_text(rendered.replace(right, wrong))
        flags = ["--dry-run=server", *STRICTLY, "--filename", tmp_path / "broken.yaml"]
        result = kubectl.attempt("apply", *flags)
        assert result.status == 1
        assert complaint in result.stderr


def test_workers_get_their_gpus_in_a_cluster_with_no_runtime_class(
    admin, namespace, overlays, kubelet_for, request
):
    kubectl = namespace("baseline")
    admin("delete", "runtimeclass", "nvidia")
    request.addfinalizer(lambda: admin.create(RUNTIME_CLASS))
    kubectl("apply", "--kustomize", overlays / "service/gpu")
    eventually(lambda: kubectl("get", "events"), lambda text: '"nvidia" not found' in text)

    kubectl("apply", *STRICTLY, "--kustomize", overlays / "service/gpu-default-runtime")
    pods = {pod["spec"]["containers"][0]["name"]: pod for pod in kubectl.scheduled_pods(3)}
    kubelet = kubelet_for(kubectl)
    kubelet.default_runtime = "nvidia"
    worker, coordinator = kubelet.start(pods["worker"]), kubelet.start(pods["coordinator"])
    wait_for_probe(coordinator, "readiness")
    kubelet.publish(coordinator)
    wait_for_probe(worker, "readiness")  # It would have ended had it found no GPU.
    assert {"name": "DEVICES", "value": "cuda"} in worker.container["env"]
    assert GPU not in worker.container["resources"]["limits"]


def test_the_overlay_in_the_docs_is_accepted(namespace, overlays, tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)
    (tmp_path / "deploy").symlink_to(overlays.parent)
    (tmp_path / "my-job").mkdir()
    (tmp_path / "my-job/kustomization.yaml").write_text(text)
    flags = ["--dry-run=server", *STRICTLY, "--output=json", "--kustomize", tmp_path / "my-job"]
    made = json.loads(namespace("restricted")("apply", *flags))["items"]
    specs = {each["kind"]: each["spec"] for each in made}
    (container,) = specs["Job"]["template"]["spec"]["containers"]
    assert {"name": "HOSTS", "value": str(specs["Job"]["completions"])} in container["env"]
    assert "ports" not in specs["NetworkPolicy"]["ingress"][0]


@pytest.mark.parametrize(("kind", "victim"), [("cpu", 1), ("gpu", 0)])
def test_a_job_survives_disorder_late_names_and_a_restart(
    namespace, overlays, kubelet_for, gate, tmp_path, kind, victim
):
    kubectl = namespace("restricted")
    job = job_of(tmp_path, overlays / "job" / kind, hosts=3, STRATEGY="exchange")
    kubectl("apply", *STRICTLY, "--kustomize", job)
    resources = sorted(kubectl.scheduled_pods(3), key=lambda pod: pod["spec"]["hostname"])
    kubelet, pods = kubelet_for(kubectl), {}

    with contextlib.closing(ReadGate()) as victims_gate:
        for index in (2, 1, 0):
            pods[index] = kubelet.start(resources[index], victims_gate if index == victim else gate)
            wait_for_probe(pods[index], "liveness")
        for index in (1, 2):
            pods[index].daemon.wait_for("waiting for host 0 at run-0.*resolving")
        kubelet.publish(*pods.values())
        held = victims_gate.wait()
        assert held.pid == pods[victim].pid()
        assert [pod.probe("readiness") for pod in pods.values()] == [503] * 3
        assert listening_ports(pods[0]) == allowed_ports(kubelet, pods[0])
        assert listening_ports(pods[1]) == allowed_ports(kubelet, pods[1]) - {COORDINATOR_PORT}
        assert_confined(held.pid)
        os.kill(held.pid, signal.SIGKILL)
        assert pods[victim].exit_status() != 0
    gate.open()

    pods[victim] = kubelet.start(resources[victim])  # At another address.
    wait_for_probe(pods[victim], "liveness")
    kubelet.publish(*pods.values())
    for index, pod in pods.items():
        names = ["cpu:0"] if kind == "cpu" else [f"cuda:{i}" for i in range(GPUS_PER_NODE)]
        assert checked_devices(pod) == [
            (name, index * len(names) + i) for i, name in enumerate(names)
        ]
        kubelet.report_end(pod)
    assert ports_in_use(kubelet) == {COORDINATOR_PORT, PEER_PORT}
    assert outcome_of_job(kubectl) == ("Complete", "CompletionsReached")


def assert_confined(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    for line in (r"Uid:\t10001\t", r"NSpid:.*\t1$", r"CapEff:\t0+$", r"Seccomp:\t2$"):
        assert re.search(f"^{line}", status, re.M), status
    for kind in ("ipc", "mnt", "net", "pid", "uts"):
        assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")


def test_a_pod_of_a_deleted_job_is_no_host_of_the_next(namespace, overlays, kubelet_for, tmp_path):
    kubectl = namespace("restricted")
    job = job_of(tmp_path, overlays / "job/cpu", hosts=2)

    def apply():
        kubectl("apply", "--kustomize", job)
        return sorted(kubectl.scheduled_pods(2), key=lambda pod: pod["spec"]["hostname"])

    _, old = apply()
    kubectl("delete", "job", "run", "--wait=false")
    kubectl("delete", "pods", "--all", "--force", "--wait=false")
    eventually(lambda: not kubectl.get("pods"))
    created, kubelet = apply(), kubelet_for(kubectl)
    leftover, first = kubelet.start(old), kubelet.start(created[0])
    kubelet.publish(first)
    first.daemon.wait_for("host 1 on .* does not belong")
    second = kubelet.start(created[1])
    assert [checked_devices(pod) for pod in (first, second)] == [[("cpu:0", 0)], [("cpu:0", 1)]]
    assert leftover.probe("readiness") == 503


def test_a_waiting_pod_ends_on_sigterm(namespace, overlays, kubelet_for):
    """As a container's first process, it would ignore a signal that it left to the system."""
    kubectl = namespace("restricted")
    kubectl("apply", "--kustomize", overlays / "job/cpu")
    created, kubelet = kubectl.scheduled_pods(2), kubelet_for(kubectl)
    for pod in [kubelet.start(each) for each in created]:
        wait_for_probe(pod, "liveness")
        os.kill(pod.pid(), signal.SIGTERM)
        assert pod.exit_status() == 128 + signal.SIGTERM, pod.log()


def test_a_training_command_has_what_frameworks_count_on(namespace, overlays, kubelet_for):
    """NCCL and data loaders fill /dev/shm. Compilers name their caches by the user, or its home."""
    script = """if True:
        import getpass, os, pathlib, tempfile
        shared = tempfile.TemporaryFile(dir="/dev/shm")
        os.posix_fallocate(shared.fileno(), 0, 65 << 20)
        (pathlib.Path.home() / ".cache").mkdir()
        pathlib.Path(tempfile.gettempdir(), getpass.getuser()).mkdir()
    """
    kubectl = namespace("restricted")
    kubectl("apply", "--filename", overlays / "service/base/sockets.yaml")
    for folder in ("job/cpu", "trainer/cpu"):
        kubectl("apply", "--kustomize", overlays / folder)
    pods = {pod["spec"]["containers"][0]["name"]: pod for pod in kubectl.scheduled_pods(4)}
    kubelet = kubelet_for(kubectl)
    for pod in (pods["weightlift"], pods["trainer"]):
        pod["spec"]["containers"][0] |= {"command": ["python3", "-c", script], "args": []}
        assert kubelet.start(pod).output() == ""


def test_a_job_with_bad_input_is_not_retried(namespace, overlays, kubelet_for, tmp_path):
    kubectl = namespace("restricted")
    job = job_of(tmp_path, overlays / "job/cpu", hosts=1, CHECKPOINT="/models/absent")
    kubectl("apply", "--kustomize", job)
    (created,) = kubectl.scheduled_pods(1)
    kubelet = kubelet_for(kubectl)
    pod = kubelet.start(created)
    kubelet.publish(pod)
    kubelet.report_end(pod)
    assert "/models/absent" in pod.log()
    assert outcome_of_job(kubectl) == ("Failed", "PodFailurePolicy")


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_trainer_attaches_to_what_the_service_loads(
    namespace, overlays, kubelet_for, models, tmp_path, kind
):
    kubectl = namespace("baseline")
    args = ["/models/model", "--name=model", "--hosts=2", "--layout=fsdp", "--strategy=exchange"]
    spec = {"template": {"spec": {"containers": [{"name": "load", "args": args}]}}}
    example = customised(tmp_path, overlays / "trainer" / kind, spec)
    for folder in (overlays / "service" / kind, example):
        kubectl("apply", *STRICTLY, "--kustomize", folder)
    created = sorted(kubectl.scheduled_pods(5), key=lambda pod: pod["spec"]["nodeName"])
    kubelet = kubelet_for(kubectl)

    def start(role):
        return [
            kubelet.start(pod) for pod in created if pod["spec"]["containers"][0]["name"] == role
        ]

    (trainer,) = start("trainer")
    trainer.daemon.wait_for("waiting")
    workers = start("worker")
    for worker in workers:
        wait_for_probe(worker, "liveness")
        assert worker.probe("readiness") == 503
    (coordinator,) = start("coordinator")
    wait_for_probe(coordinator, "readiness")
    kubelet.publish(coordinator)
    (client,) = start("load")

    report = json.loads(client.output())
    assert [host["worker_id"] for host in report["hosts"]] == NODES[:2]
    # The trainer's one GPU is the last of its worker's, so an attach by ordinal would be the first.
    host = NODES.index(trainer.spec["nodeName"])
    expected = ("cpu:0", host) if kind == "cpu" else ("cuda:0", (host + 1) * GPUS_PER_NODE - 1)
    assert checked_devices(trainer) == [expected]

    assert ports_in_use(kubelet) == {COORDINATOR_PORT, PEER_PORT}
    for pod in [*workers, coordinator]:
        wait_for_probe(pod, "readiness")
        assert listening_ports(pod) == allowed_ports(kubelet, pod)
        assert_confined(pod.pid())
        os.kill(pod.pid(), signal.SIGTERM)
        assert pod.output() == ""
        assert {json.loads(line)["level"] for line in pod.log().splitlines()} == {"info"}
