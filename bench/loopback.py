"""A coordinator and its workers on loopback."""

import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.process import Finished, measure
from bench.settings import ROOT

START_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    address: str
    sockets: list[Path]
    pids: dict[str, int]  # By a name for the process.

    def load(self, name: str, checkpoint: Path, *flags: str) -> Any:
        command = ["weightlift", "load", str(checkpoint), "--coordinator", self.address, "--json"]
        return measure([*command, "--name", name, "--hosts", str(len(self.sockets)), *flags]).output

    def unload(self, name: str) -> None:
        command = ["weightlift", "unload", name, "--coordinator", self.address]
        subprocess.run(command, check=True, capture_output=True)

    def attach(self, name: str, host: int, *flags: str) -> Finished:
        probe = str(ROOT / "bazel-bin/tests/attach_probe")
        return measure([probe, "--socket", str(self.sockets[host]), "--name", name, *flags])


@contextlib.contextmanager
def daemon(arguments: Sequence[str], log: Path, ready: str) -> Iterator[tuple[int, str]]:
    """Yields its process id and the first group of `ready`, once that matches what it has said."""
    with (
        log.open("w") as file,
        subprocess.Popen(["weightlift", *arguments], stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (match := re.search(ready, log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the {arguments[0]} did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield process.pid, match[1]
        finally:
            process.kill()


@contextlib.contextmanager
def started(workers: int, allowed: Path) -> Iterator[Cluster]:
    """Each worker has one device, in host memory."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arguments = ["coordinator", "--listen", "127.0.0.1:0"]
        pid, address = stack.enter_context(
            daemon(arguments, folder / "coordinator.log", r"listening on (\S+)\n")
        )
        cluster = Cluster(address, [], {"coordinator": pid})
        for index in range(workers):
            cluster.sockets.append(folder / f"{index}.sock")
            arguments = ["worker", "--coordinator", address, "--devices", "cpu"]
            arguments += ["--worker-id", f"worker{index}", "--host-index", str(index)]
            arguments += ["--socket", str(cluster.sockets[index]), "--allow", str(allowed)]
            cluster.pids[f"worker {index}"], _ = stack.enter_context(
                daemon(arguments, folder / f"{index}.log", r"(registered)")
            )
        yield cluster
