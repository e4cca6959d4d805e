"""Runs the weightlift command, alone or under mpirun."""

import contextlib
import json
import os
import select
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "bazel-bin"
TIMEOUT = 120  # Seconds. Only a hang should ever reach it.


@dataclass
class Result:
    command: list[str]
    status: int
    stdout: str
    stderr: str

    def __str__(self):
        return f"{shlex.join(self.command)}\nexited with {self.status}:\n{self.stderr[-4000:]}"

    def messages(self, kind):
        prefix = f"weightlift: {kind}: "
        lines = self.stderr.splitlines()
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    def succeeded(self):
        assert self.status == 0, str(self)
        assert not self.messages("error"), str(self)
        return self

    def report(self):
        """The one JSON report of a run that must have succeeded."""
        return json.loads(self.succeeded().stdout)

    def error(self, status, *mentions):
        """The one error of a run that must have ended with `status` and printed no result."""
        assert self.status == status, str(self)
        assert self.stdout == ""
        errors = self.messages("error")
        assert len(errors) == 1, str(self)
        for word in mentions:
            assert str(word).lower() in errors[0].lower(), str(self)
        return errors[0]

    def refused(self, *mentions):
        return self.error(2, *mentions)

    def failed(self, *mentions):
        return self.error(1, *mentions)


class Process:
    def __init__(self, command, env, stderr):
        self.command = [str(word) for word in command]
        self.popen = subprocess.Popen(
            self.command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )

    def finish(self):
        stdout, stderr = self.popen.communicate(timeout=TIMEOUT)
        return Result(
            self.command, self.popen.returncode, stdout.decode(), (stderr or b"").decode()
        )


@contextlib.contextmanager
def started(command, env=None, stderr=subprocess.PIPE):
    """A running Process, which is ended on the way out if it has not finished."""
    process = Process(command, env, stderr)
    with process.popen:
        try:
            yield process
        except (TimeoutError, subprocess.TimeoutExpired) as error:
            process.popen.terminate()
            error.add_note(str(process.finish()))
            raise
        finally:
            process.popen.terminate()  # Lets mpirun end its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(10)
            process.popen.kill()


def run(command, env=None):
    with started(command, env) as process:
        return process.finish()


def mpirun(*commands):
    """The command line of a job in which each rank has a command of its own."""
    words = [word for command in commands for word in (":", "-np", "1", *command)]
    return ["mpirun", *words[1:]]


def weightlift(*args, ranks=None, env=None, under=()):
    """Runs the command; under mpirun if `ranks` is given, and after the words of `under`."""
    launcher = ["mpirun", "-np", ranks] if ranks else []
    return run([*launcher, *under, "weightlift", *args], env)


def load_command(checkpoint, *flags, devices="cpu"):
    return ["weightlift", "load", checkpoint, "--devices", devices, "--digest", "--json", *flags]


def load(checkpoint, *flags, devices="cpu", **how):
    return weightlift(*load_command(checkpoint, *flags, devices=devices)[1:], **how)


def plan(checkpoint, *flags, hosts=1, devices="cpu", **how):
    args = ["plan", checkpoint, "--hosts", hosts, "--devices", devices, "--json", *flags]
    return weightlift(*args, **how)


def read_until(fd, pattern):
    """Reads from a pipe or a terminal until the text so far matches, and returns that text."""
    data = b""
    while not pattern.search(text := data.decode(errors="replace")):
        assert select.select([fd], [], [], TIMEOUT)[0], f"no {pattern.pattern!r} in {text!r}"
        more = os.read(fd, 65536)
        assert more, f"no {pattern.pattern!r} in {text!r}"
        data += more
    return text


def total(report, field):
    """The sum of one of the hosts' counters."""
    return sum(int(host[field]) for host in report["hosts"])


def devices_of(report):
    return [device for host in report["hosts"] for device in host["devices"]]
