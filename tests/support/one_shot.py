"""The hosts of a one-shot job, as real processes: on loopback, or on machines of a Network."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess

from bench.rig.network import SWITCH
from tests.support.attach import PROBE, assert_exact
from tests.support.cluster import HOST_INDEX_VARIABLES
from tests.support.command import Result
from tests.support.oracle import FSDP
from tests.support.waiting import PATIENCE, eventually

# Prints what it has attached to, and runs until its stdin closes.
TRAINER = (PROBE, "--hold")


class Host:
    def __init__(self, command, stem, network=None, machine=None):
        self.command = [str(word) for word in command]
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._network, self._pid = network, stem.with_suffix(".pid")
        with self._stdout.open("w") as out, self._stderr.open("w") as err:
            if network:
                words = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(self._pid), *self.command]
                self.popen = network.popen(words, machine, out, err)
            else:
                env = {k: v for k, v in os.environ.items() if k not in HOST_INDEX_VARIABLES}
                self.popen = subprocess.Popen(
                    self.command, env=env, text=True, stdin=subprocess.PIPE, stdout=out, stderr=err
                )

    def __str__(self):
        return f"{' '.join(self.command)}\n{self.log()[-4000:]}"

    def log(self):
        return self._stderr.read_text(errors="replace")

    def output(self):
        return self._stdout.read_text()

    def is_running(self):
        return self.popen.poll() is None

    def _wait(self, observe, accept):
        eventually(observe, lambda seen: accept(seen) or not self.is_running())
        seen = observe()
        assert accept(seen), str(self)
        return seen

    def wait_for(self, text, count=1):
        self._wait(self.log, lambda log: log.count(text) >= count)
        return self

    def lines(self, count):
        """The first that many of stdout."""
        return self._wait(self.output, lambda text: text.count("\n") >= count).split("\n")[:count]

    def attached(self):
        """What TRAINER saw when it started."""
        return json.loads(self.lines(1)[0])

    def look(self):
        """What TRAINER's memory holds now."""
        self.attached()
        count = self.output().count("\n")
        print("digest", file=self.popen.stdin, flush=True)
        return json.loads(self.lines(count + 1)[-1])

    def finish(self):
        """Lets TRAINER end, and waits for the host."""
        self.popen.stdin.close()
        return Result(self.command, self.popen.wait(PATIENCE), self.output(), self.log())

    def pause(self):
        """Returns once all of its threads have stopped."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED)

    def signal(self, number):
        if self._network:
            pid = self._pid.read_text().strip()
            self._network.run(["sh", "-c", f"kill -{int(number)} {pid}"], SWITCH)
        else:
            self.popen.send_signal(number)

    def kill(self):
        assert self.is_running(), str(self)
        self.signal(signal.SIGKILL)
        self.finish()

    def get(self, path):
        """From the port that `--metrics 0` has picked."""
        port = re.search(r"metrics on [\d.]+:(\d+)", self.wait_for("metrics on").log())[1]
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        """The sum of its series."""
        text = self.get("/metrics")[1]
        return sum(map(float, re.findall(rf"^weightlift_{name}(?:{{.*}})? (.*)$", text, re.M)))


class Job:
    """Splits its checkpoint over one device on each host. It starts no host by itself."""

    def __init__(self, folder, checkpoint, hosts, *flags, network=None, address=None):
        self._folder, self._network, self._flags = folder, network, flags
        self.checkpoint, self.size = checkpoint, hosts
        self._started = []
        # Bound and never listening, which keeps the port ours while host 0 is away.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.address = address or f"127.0.0.1:{self._reservation.getsockname()[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._started:
            print(host)  # pytest shows this for a test that failed.
            with contextlib.suppress(BrokenPipeError):
                host.popen.stdin.close()
            host.popen.kill()
            host.popen.wait()
        self._reservation.close()

    def start(self, index, *flags, then=TRAINER, under=(), on=None, **other):
        """`index` may be None. `other` has a checkpoint, hosts or layout that is not the job's."""
        given = {"checkpoint": self.checkpoint, "hosts": self.size, "layout": FSDP} | other
        command = [*under, "weightlift", "load", given["checkpoint"], "--coordinator", self.address]
        command += ["--hosts", given["hosts"], "--layout", given["layout"], *self._flags, *flags]
        command += [] if "--devices" in command else ["--devices", "cpu"]
        command += [] if index is None else ["--host-index", index]
        command += ["--", *then] if then else []
        stem = self._folder / f"host{len(self._started)}"
        self._started.append(Host(command, stem, self._network, on))
        return self._started[-1]

    def start_all(self, *flags, **how):
        return [self.start(index, *flags, **how) for index in range(self.size)]

    def assert_running(self, hosts):
        """That the TRAINER of each of these, by index, holds its shards of one version."""
        by_index = hosts if isinstance(hosts, dict) else dict(enumerate(hosts))
        seen = [host.look() for host in by_index.values()]
        assert [attachment["global_device"] for attachment in seen] == list(by_index)
        assert len({attachment["version"] for attachment in seen}) == 1
        assert_exact(seen, self.checkpoint, FSDP, {FSDP: self.size}, devices=list(by_index))

    def assert_succeeds(self, hosts):
        self.assert_running(hosts)
        for host in hosts:
            host.finish().succeeded()
