"""Machines made of namespaces, on one bridge that leads nowhere else.

All of them live in one process namespace, whose first process ends when our end of its stdin
closes. The kernel then ends the others, and with them goes every namespace, link and mount.
"""

import contextlib
import os
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

from bench.settings import ROOT

SUBNET = "10.77.0"
SWITCH = "switch"  # Where the bridge is. It has no address.
PATIENCE = 120  # Seconds.

# This /run is seen by every machine, and by nothing outside.
SWITCH_SETUP = """
[ -e /etc/resolv.conf ] && mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs rig /run
mkdir /run/logs /run/pids
ip link add bridge0 up type bridge
echo ready
exec cat
"""

# A boot id of its own keeps programs from taking the others for the same machine.
MACHINE_SETUP = """
echo {name} > /proc/sys/kernel/hostname
mount -t tmpfs rig /dev/shm
cat /proc/sys/kernel/random/uuid > /dev/shm/boot_id
mount --bind /dev/shm/boot_id /proc/sys/kernel/random/boot_id
mount --bind /run/hosts /etc/hosts
ip -batch - <<END
link add eth0 address {mac} type veth peer name {name} netns 1
address add {address}/24 dev eth0
link set eth0 addrgenmode none
link set eth0 up
link set lo up
{neighbours}
END
nsenter --target 1 --net ip link set {name} master bridge0 up
echo $$ > /run/pids/{name}
echo ready
exec sleep infinity
"""

# Takes the arguments of ssh, so that mpirun can launch through it.
AGENT = "/run/agent"
AGENT_SCRIPT = """#!/bin/sh
pid=$(cat "/run/pids/$1") || exit
shift
exec nsenter --target "$pid" --net --uts --mount --ipc --wd sh -c "$*"
"""


class Daemon:
    """A process that runs until the network ends, with its output in a file."""

    def __init__(self, popen: subprocess.Popen[str], log: Path) -> None:
        self.popen = popen
        self.log = log

    def tell(self, line: str) -> None:
        print(line, file=self.popen.stdin, flush=True)

    def wait_for(self, pattern: str, seconds: float = PATIENCE) -> re.Match[str]:
        deadline = time.monotonic() + seconds
        while True:
            over = self.popen.poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, said := self.log.read_text()):
                return match
            if over:
                raise RuntimeError(f"no {pattern!r} from {self.popen.args!r}:\n{said}")
            time.sleep(0.01)


class Network:
    """A context manager. Each machine has its own name, address, mounts, /dev/shm and boot id."""

    def __init__(self, hosts: Sequence[str], others: Sequence[str] = ()) -> None:
        self.hosts = list(hosts)
        self.addresses = {name: f"{SUBNET}.{i + 1}" for i, name in enumerate([*hosts, *others])}
        self._children: list[subprocess.Popen[str]] = []
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self._env = inherited | {"TMPDIR": "/dev/shm"}

    def __enter__(self) -> Self:
        namespaces = ["--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._switch = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-ec", SWITCH_SETUP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            start_new_session=True,
        )
        with contextlib.ExitStack() as stack:
            stack.push(self)
            if not (self._switch.stdout and self._switch.stdout.readline()):
                raise RuntimeError("the network's namespaces could not be made")
            self._add_machines()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._switch.communicate()
        for child in self._children:
            with contextlib.suppress(BrokenPipeError), child:
                pass

    def _add_machines(self) -> None:
        names = "".join(f"{address} {name}\n" for name, address in self.addresses.items())
        self.path("/run/hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.path(AGENT).write_text(AGENT_SCRIPT)
        self.path(AGENT).chmod(0o755)
        macs = {a: f"02:00:00:00:00:{i + 1:02x}" for i, a in enumerate(self.addresses.values())}
        neighbours = "\n".join(f"neigh add {a} lladdr {mac} dev eth0" for a, mac in macs.items())
        machines = []
        for name, address in self.addresses.items():
            script = MACHINE_SETUP.format(
                name=name, address=address, mac=macs[address], neighbours=neighbours
            )
            command = ["unshare", "--net", "--uts", "--mount", "--ipc", "sh", "-ec", script]
            machines.append(self.start(command, SWITCH))
        for machine in machines:
            machine.wait_for("ready")

    def path(self, inside: str) -> Path:
        """How this process reaches a path under the machines' /run."""
        return Path(f"/proc/{self._switch.pid}/root{inside}")

    def process_of(self, machine: str) -> Path:
        """The folder under /proc that leads to its namespaces and its mounts."""
        return self.path(f"/proc/{self.path(f'/run/pids/{machine}').read_text().strip()}")

    def popen(
        self, command: Sequence[str], on: str, stdout: IO[str] | int, stderr: IO[str] | int
    ) -> subprocess.Popen[str]:
        """Its stdin is a pipe."""
        pid = self._switch.pid
        words = ["nsenter", f"--target={pid}", "--net", "--mount", "--wd"]
        words += [f"--pid=/proc/{pid}/ns/pid_for_children"]
        words += command if on == SWITCH else [AGENT, on, "exec", shlex.join(command)]
        self._children.append(
            subprocess.Popen(
                words, env=self._env, text=True, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr
            )
        )
        return self._children[-1]

    def start(self, command: Sequence[str], on: str) -> Daemon:
        log = self.path(f"/run/logs/{len(self._children)}")
        with log.open("w") as file:
            return Daemon(self.popen(command, on, file, file), log)

    def run(self, command: Sequence[str], on: str | None = None, seconds: float = PATIENCE) -> str:
        """The stdout of a command that must succeed. By default it runs on the first host."""
        child = self.popen(command, on or self.hosts[0], subprocess.PIPE, subprocess.PIPE)
        stdout, stderr = child.communicate(timeout=seconds)
        if child.returncode != 0:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{stdout[-2000:]}{stderr[-4000:]}")
        return stdout

    def mpirun(self, ranks: int, command: Sequence[str]) -> list[str]:
        """A command line with one rank on each of the first hosts, and TCP between them."""
        words = ["mpirun", "--host", ",".join(self.hosts[:ranks]), "-np", str(ranks)]
        words += ["--bind-to", "none", "--prtemca", "plm_ssh_agent", AGENT]
        return [*words, "--mca", "pml", "ob1", "--mca", "btl", "self,tcp", *command]

    def received_bytes(self) -> dict[str, int]:
        """What each host's link has carried to it so far, packet headers included."""
        return self._counters(8)

    def sent_bytes(self) -> dict[str, int]:
        """The same, from it."""
        return self._counters(0)

    def _counters(self, column: int) -> dict[str, int]:
        """Of the switch's end of each link."""
        lines = Path(f"/proc/{self._switch.pid}/net/dev").read_text().splitlines()[2:]
        rows = {name.strip(): rest.split() for name, rest in (line.split(":") for line in lines)}
        return {host: int(rows[host][column]) for host in self.hosts}
