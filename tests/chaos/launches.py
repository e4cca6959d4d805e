"""The three ways to run a load, as processes that the faults can get at."""

import contextlib
import os
import shlex
import signal
from pathlib import Path

from tests.chaos import leaks, machines
from tests.chaos.faults import MPIRUN, ONE_SHOT, SERVICE, CutControl, GpuMemory, Pause
from tests.chaos.hardware import Disk, Link
from tests.chaos.scenario import RULES
from tests.support import checkpoints, oracle
from tests.support.attach import attach
from tests.support.command import BUILT, mpirun
from tests.support.one_shot import Host
from tests.support.stand_in import StandIn
from tests.support.waiting import PATIENCE, eventually

# Seconds, for the waits that a lasting fault has to run out.
WAIT, STALL = 5, 6


class Launch:
    """All that it starts ends with its cluster."""

    def __init__(self, scenario, cluster):
        self.scenario, self.cluster, self.folder = scenario, cluster, cluster.folder
        self.checkpoint = checkpoints.write_folder(
            self.folder / "model",
            scenario.tensors,
            scenario.files,
            scenario.seed,
            scenario.seed % 8,
        )
        rules = RULES.get(scenario.layout)
        self.expected = oracle.expected_shards(
            self.checkpoint, rules or scenario.layout, scenario.mesh
        )
        if scenario.cold:
            checkpoints.make_cold(self.checkpoint)
        layout = checkpoints.write_layout(self.folder, rules) if rules else scenario.layout
        self.load_flags = ["--layout", layout, oracle.mesh_flag(scenario.mesh), "--digest"]
        self.load_flags += ["--strategy", scenario.strategy, "--staging-bytes", scenario.staging]
        self.load_flags += ["--json", *(["--", "true"] if scenario.command else [])]
        lasting = [fault for fault in scenario.faults if fault.seconds is None]
        self.wait = ["--wait", WAIT if lasting else PATIENCE]
        # Paused until the others are done.
        self.frozen = {fault.host for fault in lasting if isinstance(fault, Pause)}
        self.stall = ["--stall-timeout", STALL if self.frozen else PATIENCE]

        self.hosts = range(scenario.hosts)
        self.disks = [cluster.enter(contextlib.closing(Disk())) for _ in self.hosts]
        cut = [fault.host for fault in scenario.faults if isinstance(fault, CutControl)]
        self.control_links = {host: cluster.enter(Link(cluster.port)) for host in cut}
        self._peer_ports = [cluster.reserve_port() for _ in self.hosts if scenario.tcp]
        dialled = machines.ADDRESS if scenario.relays else "127.0.0.1"
        self.peer_links = [cluster.enter(Link(port, dialled)) for port in self._peer_ports]
        self.drivers = []
        self.relayed = False
        self.commands = []  # Every `weightlift load`, and mpirun.
        self.shared_memory = set()

    def prefix(self, host):
        """Words to put before the host's command."""
        own = self.folder / f"p{len(self.drivers)}"
        (own / "tmp").mkdir(parents=True)
        self.drivers.append(StandIn(own))
        env = {"TMPDIR": own / "tmp"}
        if self.scenario.gpu:
            [fault, *_] = self.scenario.faults
            fails = isinstance(fault, GpuMemory) and fault.host == host
            env |= self.drivers[-1].env(devices=8, fail=fault.failing_call if fails else None)
        words = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', self.folder / f"{host}.pid"]
        if self.scenario.relays:
            hidden = self.checkpoint if self.lacks_files(host) else None
            words += machines.on_own_machine(self.folder / f"{host}.machine", hidden)
        # Without io_uring, direct reads pass the gate too.
        words += [BUILT / "tests/restrict", "io_uring", "--"] if self.scenario.cold else []
        return [*words, *self.disks[host].words, *(f"{k}={v}" for k, v in env.items())]

    def lacks_files(self, host):
        return self.scenario.relays and host not in self.scenario.holders

    def device_numbers(self, host):
        first = host * self.scenario.devices if self.scenario.gpu else 0
        return range(first, first + self.scenario.devices)

    def devices(self, host):
        numbers = ",".join(map(str, self.device_numbers(host)))
        return f"cuda:{numbers}" if self.scenario.gpu else f"{self.scenario.devices}xcpu"

    def peer_flags(self, host):
        if not self.scenario.tcp:
            return []
        listen, address = f"127.0.0.1:{self._peer_ports[host]}", self.peer_links[host].address
        return ["--peer-listen", listen, "--peer-address", address]

    def coordinator_of(self, host):
        return self.control_links.get(host, self.cluster).address

    def run(self, command):
        self.commands.append(Host(command, self.folder / f"command{len(self.commands)}"))
        return self.commands[-1]

    def pid(self, host):
        return int((self.folder / f"{host}.pid").read_text())

    def kill(self, host):
        os.kill(self.pid(host), signal.SIGKILL)

    def may_end(self, host):
        """Its process may now end by itself."""

    def note_shared_memory(self):
        for host in self.hosts:
            self.shared_memory |= leaks.named_shared_memory(self.pid(host))

    def is_loading(self):
        return any(command.is_running() for command in self.commands)

    def await_end(self):
        eventually(self.is_loading, lambda loading: not loading)

    def results(self):
        """By host, or under None. The first has the report."""
        return {None: self.commands[0].finish()}

    def check_aftermath(self, succeeded):
        left = [*self.folder.glob("p*/tmp/*")]
        left += [path for path in self.shared_memory if Path(path).exists()]
        assert not left, f"left behind: {left}"
        for driver in self.drivers:
            assert not driver.entries("violation"), driver.entries("violation")
            assert not driver.entries("leak"), driver.entries("leak")

    def logs(self):
        return [*self.commands]


class Mpirun(Launch):
    def label(self, host):
        return f"rank {host}"

    def start(self):
        load = ["weightlift", "load", self.checkpoint, *self.stall]
        ranks = [
            [*self.prefix(host), *load, "--devices", self.devices(host), *self.load_flags]
            for host in self.hosts
        ]
        # mpirun would take a "--" for its own.
        ranks = [["sh", "-c", f"exec {shlex.join(map(str, rank))}"] for rank in ranks]
        program, *words = mpirun(*ranks)
        self.run(["env", f"TMPDIR={self.folder}", program, "--bind-to", "none", *words])

    def log(self, host):
        return self.commands[0].log()


class OneShot(Launch):
    def label(self, host):
        return f"host {host}"

    def start(self):
        self._living = {}
        for host in self.hosts:
            self.start_host(host)

    def start_host(self, host):
        words = [*self.prefix(host), "weightlift", "load", self.checkpoint, *self.wait, *self.stall]
        words += ["--coordinator", self.coordinator_of(host), "--hosts", self.scenario.hosts]
        words += ["--host-index", host, "--devices", self.devices(host), *self.peer_flags(host)]
        self._living[host] = self.run([*words, *self.load_flags])

    def kill(self, host):
        super().kill(host)
        self._living.pop(host).finish()

    def log(self, host):
        return self._living[host].log()

    def await_end(self):
        others = [process for host, process in self._living.items() if host not in self.frozen]
        eventually(lambda: [str(p) for p in others if p.is_running()], lambda left: not left)

    def results(self):
        return {host: process.finish() for host, process in sorted(self._living.items())}


class Service(Launch):
    def label(self, host):
        return f"worker node{host}"

    def start(self):
        self._workers, self._baselines, self._daemons, self._doomed = {}, {}, [], set()
        self.start_coordinator()
        for host in self.hosts:
            self._spawn(host)
        for host in self.hosts:
            self._note_baseline(host)
        self._load()

    def start_coordinator(self):
        self._daemons.append(self.cluster.start_coordinator(*self.stall))
        self._coordinators_baseline = leaks.Baseline(self.cluster.coordinator)

    def _spawn(self, host):
        self._workers[host] = self.cluster.spawn_worker(
            f"node{host}",
            *self.peer_flags(host),
            devices=self.devices(host),
            allow=[self.checkpoint],
            via=self.coordinator_of(host),
            under=self.prefix(host),
        )
        self._daemons.append(self._workers[host])

    def _note_baseline(self, host):
        self._baselines[host] = leaks.Baseline(self._workers[host].registered())

    def start_host(self, host):
        self._spawn(host)
        self._baselines.pop(host)  # This one is at work from the start.

    def _load(self):
        flags = ["--name", "m", "--hosts", self.scenario.hosts, *self.wait, *self.load_flags]
        return self.run(self.cluster.command("load", self.checkpoint, *flags))

    def kill(self, host):
        super().kill(host)
        self._workers[host].exit_status()

    def may_end(self, host):
        self._doomed.add(host)

    def log(self, host):
        return self._workers[host].log()

    def _check_resident(self):
        for host, worker in self._workers.items():
            kind, number = "cuda" if self.scenario.gpu else "cpu", self.device_numbers(host)[-1]
            env = self.drivers[0].env(devices=8) if self.scenario.gpu else None
            seen = attach(worker, "m", "--device", f"{kind}:{number}", env=env)
            device = (host + 1) * self.scenario.devices - 1
            own = {key: shard for key, shard in self.expected.items() if key[1] == device}
            assert oracle.reported_shards(seen) == own, "an attached program sees wrong bytes"
        self.cluster.api.unload("m")

    def check_aftermath(self, succeeded):
        api = self.cluster.api
        for host in self._doomed:
            if not self._workers[host].is_running():
                assert self._workers[host].exit_status() in (1, -signal.SIGKILL), "a worker crashed"
        gone = [host for host in self.hosts if not self._workers[host].is_running()]
        if succeeded and not gone:
            eventually(api.states, lambda states: "READY" in states.values())
            self._check_resident()
        elif succeeded:
            api.unload("m")
        for host in gone:
            self.start_host(host)
        eventually(api.connected, lambda ids: len(ids) == self.scenario.hosts)
        self.cluster.assert_all_freed()

        report = self._load().finish().report()
        assert oracle.reported_shards(report) == self.expected, "the next load has wrong bytes"
        api.unload("m")
        self.cluster.assert_all_freed()
        assert api.states() == {}
        for baseline in self._baselines.values():
            baseline.assert_restored()
        # A connection for each worker, and one from here.
        self._coordinators_baseline.assert_restored({"socket": self.scenario.hosts + 1})

        last = [*self._workers.values(), self.cluster.coordinator]
        for daemon in last:
            daemon.terminate()
        assert [daemon.exit_status() for daemon in last] == [0] * len(last)
        assert not leaks.sockets_under(self.folder)
        super().check_aftermath(succeeded)

    def logs(self):
        return [*self._daemons, *self.commands]


LAUNCHES = {SERVICE: Service, MPIRUN: Mpirun, ONE_SHOT: OneShot}
