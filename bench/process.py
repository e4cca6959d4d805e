"""Runs one measured command in a fresh process."""

import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finished:
    output: Any  # Its stdout, as JSON.
    wall_seconds: float
    # Linux counts this process's own peak as the child's too, so small values are too high.
    peak_bytes: int


def measure(command: Sequence[str], env: Mapping[str, str] | None = None) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env={**os.environ, **(env or {})}
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode != 0:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{stderr.read()}")
        return Finished(json.load(stdout), wall_seconds, usage.ru_maxrss * 1024)
