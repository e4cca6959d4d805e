"""Plays the kubelet and the cluster's DNS: runs the API server's pods in namespaces.

Each pod has a network namespace and an address. Each container has its own process, IPC, mount and
UTS namespaces, the user and capabilities that its manifest gives, and no io_uring.
"""

import base64
import http.client
import json
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.rig.network import Daemon
from tests.support.command import BUILT, TIMEOUT
from tests.support.image import DRIVER_FOLDER, READ_GATE

GPU, GPUS_PER_NODE = "nvidia.com/gpu", 8


def selects(labels, pod):
    return labels.items() <= pod["metadata"].get("labels", {}).items()


def expand(text, env):
    """Kubernetes would leave an unknown name as it is, which no manifest of ours intends."""
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)


def field_of(pod, path):
    if match := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return pod["metadata"][match[1]][match[2]]
    section, name = path.split(".")
    return pod[section][name]


def child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


class Pod:
    def __init__(self, kubelet, resource, machine):
        self._network, self.machine = kubelet.network, machine
        self.address = self._network.addresses[machine]
        self.resource = resource | {"status": {"podIP": self.address}}
        self.name, self.spec = resource["metadata"]["name"], resource["spec"]
        (self.container,) = self.spec["containers"]
        self.daemon = self._stdout = None

    def start(self, command, folder):
        self._stdout, log = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, log.open("w") as stderr:
            self.daemon = Daemon(self._network.popen(command, self.machine, stdout, stderr), log)

    def log(self):
        return self.daemon.log.read_text()

    def exit_status(self):
        return self.daemon.popen.wait(TIMEOUT)

    def output(self):
        """Of a pod that must succeed."""
        assert self.exit_status() == 0, self.log()
        return self._stdout.read_text()

    def pid(self):
        """Of the container's first process, which is below nsenter and unshare."""
        return child_of(child_of(self.daemon.popen.pid))

    def port(self, name_or_number):
        named = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return named.get(name_or_number, name_or_number)

    def probe(self, kind):
        """The HTTP status, or None if nothing listens. It is asked at the pod's address."""
        assert self.daemon.popen.poll() is None, self.log()
        target = self.container[f"{kind}Probe"]["httpGet"]
        holder = self._network.path(f"/run/pids/{self.machine}").read_text().strip()

        def ask():
            with self._network.path(f"/proc/{holder}/ns/net").open() as namespace:
                os.setns(namespace, os.CLONE_NEWNET)
            connection = http.client.HTTPConnection(
                self.address, self.port(target["port"]), TIMEOUT
            )
            try:
                connection.request("GET", target["path"])
                return connection.getresponse().status
            except ConnectionRefusedError:
                return None
            finally:
                connection.close()

        with ThreadPoolExecutor(1) as thread:  # A namespace belongs to a thread.
            return thread.submit(ask).result()

    def sockets(self):
        """The state, local port, remote address and remote port of each that is not on loopback."""
        rows = self._network.run(["ss", "-Htan"], self.machine).splitlines()
        for state, _, _, local, remote in (row.split()[:5] for row in rows):
            (here, port), (there, remote_port) = local.rsplit(":", 1), remote.rsplit(":", 1)
            if "127.0.0.1" not in here and here != "[::1]":
                there = there.strip("[]").removeprefix("::ffff:")
                yield state, int(port), there, 0 if state == "LISTEN" else int(remote_port)


class Kubelet:
    """For all nodes at once. `models` is the folder behind the claim of that name."""

    def __init__(self, kubectl, image, network, folder, models):
        self.network, self.pods = network, []
        self.default_runtime = "runc"
        self._kubectl, self._image, self._folder, self._models = kubectl, image, folder, models
        found = kubectl.get("secrets,services,networkpolicies,pvc,pv,nodes")
        self._resources = {(each["kind"], each["metadata"]["name"]): each for each in found}
        self._hosts, self._resolver = folder / "hosts", folder / "resolv.conf"
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._resolver.write_text("nameserver 127.0.0.1\n")  # The pod's own, where nothing listens.

    def all_of(self, kind):
        return [each for (its_kind, _), each in self._resources.items() if its_kind == kind]

    def start(self, resource, gate=None):
        """Runs the init containers and starts the other. With a ReadGate, its reads stop there."""
        pod = Pod(self, resource, self.network.hosts[len(self.pods)])
        self.pods.append(pod)
        volumes = {each["name"]: self._volume(pod, each) for each in pod.spec["volumes"]}
        for container in pod.spec.get("initContainers", []):
            self.network.run(self._command(pod, container, volumes, None), pod.machine)
        pod.start(self._command(pod, pod.container, volumes, gate), self._folder / pod.machine)
        return pod

    def report_end(self, pod):
        """Tells the API server how the pod has ended."""
        code = pod.exit_status()
        container = {key: pod.container[key] for key in ("name", "image")}
        container |= {"state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        patch = json.dumps({"status": status})
        self._kubectl("patch", "pod", pod.name, "--subresource=status", "--patch", patch)

    def publish(self, *pods):
        """Gives the names that the Services would give for these pods, and no others."""
        lines = ["127.0.0.1 localhost"]
        for service, pod in ((s, pod) for s in self.all_of("Service") for pod in pods):
            name, spec = service["metadata"]["name"], service["spec"]
            if not selects(spec["selector"], pod.resource):
                continue
            if not spec.get("publishNotReadyAddresses") and pod.probe("readiness") != 200:
                continue
            if spec["clusterIP"] != "None":  # No proxy stands between, so the ports must agree.
                assert all(pod.port(port["targetPort"]) == port["port"] for port in spec["ports"])
            elif pod.spec.get("subdomain") == name:
                name = f"{pod.spec['hostname']}.{name}"
            lines.append(f"{pod.address} {name}.{self._kubectl.namespace}.svc {name}")
        self._hosts.write_text("\n".join(lines) + "\n")

    def _volume(self, pod, volume):
        folder = self._folder / pod.machine / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            if claim["claimName"] == "models":
                return self._models
            bound = self._resources["PersistentVolumeClaim", claim["claimName"]]["spec"]
            path = self._resources["PersistentVolume", bound["volumeName"]]["spec"]["hostPath"]
            folder = self._folder / pod.spec["nodeName"] / path["path"][1:]
            folder.mkdir(0o755, parents=True, exist_ok=path["type"] == "DirectoryOrCreate")
            return folder
        folder.mkdir(parents=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
            return folder
        for secret in (source["secret"] for source in volume["projected"]["sources"]):
            data = self._resources["Secret", secret["name"]]["data"]
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
                (folder / item["path"]).chmod(volume["projected"]["defaultMode"])
        return folder

    def _gpus(self, pod, container, env):
        """The stand-in's settings. The device plugin hands out a node's last GPUs first."""
        nodes = [node["metadata"]["name"] for node in self.all_of("Node")]
        count = int(container["resources"]["limits"].get(GPU, 0))
        runtime = pod.spec.get("runtimeClassName", self.default_runtime)
        if runtime == "nvidia" and env.get("NVIDIA_VISIBLE_DEVICES") == "all":
            count = GPUS_PER_NODE
        end = (nodes.index(pod.spec["nodeName"]) + 1) * GPUS_PER_NODE
        visible = ",".join(map(str, range(end - count, end)))
        return {"STAND_IN_CUDA_DEVICES": str(end), "CUDA_VISIBLE_DEVICES": visible} if count else {}

    def _boot_id(self, pod):
        """By which weightlift tells machines apart."""
        path = self._folder / pod.machine / "boot_id"
        path.parent.mkdir(exist_ok=True)
        path.write_text(self._resources["Node", pod.spec["nodeName"]]["metadata"]["uid"])
        return path

    def _command(self, pod, container, volumes, gate):
        env = dict(self._image.env)
        for variable in container.get("env", []):
            if source := variable.get("valueFrom"):
                env[variable["name"]] = field_of(pod.resource, source["fieldRef"]["fieldPath"])
            else:
                env[variable["name"]] = expand(variable["value"], env)
        words = [expand(word, env) for word in container["command"] + container.get("args", [])]

        mounts = [(source, target, "ro") for source, target in self._image.mounts]
        mounts += [(self._hosts, "/etc/hosts", "ro"), (self._resolver, "/etc/resolv.conf", "ro")]
        for mount in container["volumeMounts"]:
            access = "ro" if mount.get("readOnly") else "rw"
            mounts.append((volumes[mount["name"]], mount["mountPath"], access))
        if gpus := self._gpus(pod, container, env):
            env |= gpus
            mounts.append((self._image.driver, DRIVER_FOLDER, "ro"))
        if gate:
            env |= dict(word.split("=", 1) for word in gate.everywhere()[1:])
            socket = Path(env["READ_GATE_SOCKET"])
            socket.chmod(0o777)
            mounts.append((socket, "/opt/gate/socket", "rw"))
            env |= {"LD_PRELOAD": READ_GATE, "READ_GATE_SOCKET": "/opt/gate/socket"}

        security = pod.spec["securityContext"] | container["securityContext"]
        script = self._setup(pod, mounts, security)
        enter = ["chroot", self._image.root, *as_user(security), "env", "-i"]
        enter += [f"{name}={value}" for name, value in env.items()]
        script.append(["exec", *enter, *words])
        text = "\n".join(shlex.join(map(str, line)) for line in script)
        namespaces = ["unshare", "--pid", "--fork", "--ipc", "--mount", "--uts"]
        return [str(BUILT / "tests/restrict"), "io_uring", "--", *namespaces, "sh", "-ec", text]

    def _setup(self, pod, mounts, security):
        root = self._image.root
        for source, target, _ in [*mounts, *((Path(p), p, "") for p in ("/dev", "/proc", "/sys"))]:
            point = root / target[1:]
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir(exist_ok=True) if source.is_dir() else point.touch()
        access = "ro" if security.get("readOnlyRootFilesystem") else "rw"
        return [
            ["hostname", pod.spec.get("hostname", pod.name)],
            ["mount", "--bind", "-o", access, root, root],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["mount", "--bind", self._boot_id(pod), root / "proc/sys/kernel/random/boot_id"],
            *(["mount", "--rbind", f"/{name}", root / name] for name in ("dev", "sys")),
            ["mount", "-t", "tmpfs", "-o", "size=64m", "shm", root / "dev/shm"],  # As runtimes do.
            *(["mount", "--bind", "-o", how, source, root / to[1:]] for source, to, how in mounts),
        ]


def as_user(security):
    """The words that apply a securityContext."""
    groups = [security["runAsGroup"], *security.get("supplementalGroups", [])]
    changes = [f"-{name}" for name in security["capabilities"]["drop"]]
    changes += [f"+{name}" for name in security["capabilities"].get("add", [])]
    return [
        "setpriv",
        f"--reuid={security['runAsUser']}",
        f"--regid={security['runAsGroup']}",
        f"--groups={','.join(map(str, groups))}",
        f"--bounding-set={','.join(changes).lower()}",
        *([] if security["allowPrivilegeEscalation"] else ["--no-new-privs"]),
    ]
