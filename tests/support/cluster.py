"""A coordinator and its workers, as real processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.api import Api
from tests.support.checkpoints import MIB
from tests.support.command import run, started
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE, eventually

HOST_INDEX_VARIABLES = ("JOB_COMPLETION_INDEX", "SLURM_PROCID")
# For a read gate: the `large_file` fixture reaches this far, and `model` does not.
IN_LARGE_FILE = 29 * MIB


class Daemon:
    """A process that should run until the test ends it."""

    def __init__(self, command, log, env=None):
        self._log = log
        self._may_end = False
        inherited = {k: v for k, v in os.environ.items() if k not in HOST_INDEX_VARIABLES}
        inherited["XDG_STATE_HOME"] = str(log.parent / "state")
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env=inherited | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.pid = self.popen.pid

    def __str__(self):
        return f"{' '.join(self.popen.args)}\n{self.log()[-4000:]}"

    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, count=1):
        eventually(self.log, lambda log: log.count(text) >= count or not self.is_running())
        assert self.log().count(text) >= count, str(self)
        return self

    def is_running(self):
        return self.popen.poll() is None

    def has_crashed(self):
        return not self._may_end and not self.is_running()

    def terminate(self):
        self._may_end = True
        self.popen.terminate()

    def pause(self):
        """Returns once all of its threads have stopped."""
        self.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def exit_status(self):
        self._may_end = True
        return self.popen.wait(PATIENCE)

    def kill(self):
        self.popen.kill()
        self.exit_status()

    def descriptors(self):
        """What each open descriptor refers to."""
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        return targets

    def shared_memory(self):
        """The memfds that it has open or mapped, by the kernel's account."""
        mappings = Path(f"/proc/{self.pid}/maps").read_text().splitlines()
        return [entry for entry in self.descriptors() + mappings if "memfd:" in entry]


class Worker(Daemon):
    def __init__(self, worker_id, socket_path, *args):
        super().__init__(*args)
        self.id = worker_id
        self.socket = socket_path

    def registered(self, times=1):
        return self.wait_for(f"weightlift: worker {self.id} registered with ", times)


class Cluster:
    """Starts nothing by itself. Its workers may read under `allowed` unless told otherwise."""

    def __init__(self, v1, allowed=None):
        self._v1 = v1
        self._allowed = allowed
        self._daemons = []
        self._stack = contextlib.ExitStack()
        # Not pytest's folder, whose path can be too long for a socket.
        self.folder = Path(self.enter(tempfile.TemporaryDirectory(prefix="cluster-")))
        self.port = self.reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self.coordinator = self.api = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            print(daemon)  # pytest shows this for a test that failed.
        self.close()

    def close(self):
        crashed = [str(daemon) for daemon in self._daemons if daemon.has_crashed()]
        for daemon in self._daemons:
            daemon.kill()
        self._stack.close()
        assert not crashed, "ended by itself: " + "\n".join(crashed)

    def enter(self, context):
        """Enters a context that lasts as long as the cluster."""
        return self._stack.enter_context(context)

    def reserve_port(self):
        """Bound and never listening, which keeps the port ours while no server has it."""
        reservation = self.enter(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    def _next_log(self):
        return self.folder / f"{len(self._daemons)}.log"

    def spawn(self, command):
        self._daemons.append(Daemon(command, self._next_log()))
        return self._daemons[-1]

    def connect(self, credentials=None, token=None):
        api = Api(self._v1, self.address, credentials, token)
        self.enter(api.channel)
        return api

    def start_coordinator(self, *flags):
        self.coordinator = self.spawn(
            ["weightlift", "coordinator", "--listen", self.address, *flags]
        )
        self.coordinator.wait_for(f"weightlift: listening on {self.address}")
        self.api = self.connect()
        return self.coordinator

    def spawn_worker(
        self, worker_id, *flags, devices="cpu", allow=None, via=None, path=None, under=(), env=None
    ):
        """Does not wait for it to register. `path` is its socket's."""
        path = path or self.folder / f"{worker_id}.sock"
        command = [*under, "weightlift", "worker", "--coordinator", via or self.address]
        command += ["--worker-id", worker_id, "--devices", devices, "--socket", path]
        command += [word for prefix in allow or [self._allowed] for word in ("--allow", prefix)]
        self._daemons.append(Worker(worker_id, path, [*command, *flags], self._next_log(), env))
        return self._daemons[-1]

    def add_worker(self, worker_id, *flags, **how):
        worker = self.spawn_worker(worker_id, *flags, **how).registered()
        eventually(self.api.connected, lambda ids: worker_id in ids)
        return worker

    def add_relayed_worker(self, worker_id, tamper=lambda offset, data: data, **how):
        """One that its peers reach only over TCP, through a Relay with this `tamper`."""
        port = self.reserve_port()
        relay = self.enter(Relay(port, tamper))
        flags = ["--peer-listen", f"127.0.0.1:{port}", "--peer-address", relay.address]
        return self.add_worker(worker_id, *flags, **how)

    def add_workers(self, count, *flags, **how):
        """The first that many, named node0 and up."""
        workers = [self.spawn_worker(f"node{i}", *flags, **how) for i in range(count)]
        for worker in workers:
            worker.registered()
        eventually(self.api.connected, lambda ids: len(ids) == count)
        return workers

    def command(self, *args):
        return ["weightlift", *args, "--coordinator", self.address]

    def cli(self, *args):
        return run(self.command(*args))

    def start_cli(self, *args):
        return self.enter(started(self.command(*args)))

    def status(self, *flags):
        return self.cli("status", "--json", *flags).report()

    def assert_all_freed(self):
        """By the coordinator's account, and by the kernel's."""
        self.api.wait_for_held_bytes(0)
        for daemon in self._daemons:
            if daemon.is_running():
                eventually(daemon.shared_memory, lambda entries: not entries)
