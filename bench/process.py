"""Runs one measured command in a fresh process."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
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
    cpu_seconds: float  # With those of the processes that it has waited for.


def kill_after(child: int, seconds: float) -> bool:
    """Whether it had to be killed. It is left to be reaped, so its number cannot be reused."""
    ended = os.WEXITED | os.WNOWAIT
    waiter = threading.Thread(target=os.waitid, args=(os.P_PID, child, ended), daemon=True)
    waiter.start()
    waiter.join(seconds)
    if late := waiter.is_alive():
        os.kill(child, signal.SIGKILL)
        waiter.join()
    return late


def measure(
    command: Sequence[str], env: Mapping[str, str] | None = None, timeout: float | None = None
) -> Finished:
    """RuntimeError if it fails. TimeoutError if it had to be killed after `timeout` seconds."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env={**os.environ, **(env or {})}
        )
        killed = timeout is not None and kill_after(child.pid, timeout)
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if killed:
            raise TimeoutError(f"it had not ended after {timeout:.0f} s")
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode != 0:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{stderr.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Finished(json.load(stdout), wall_seconds, usage.ru_maxrss * 1024, cpu_seconds)
