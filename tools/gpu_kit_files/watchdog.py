"""Runs a command under a time limit, and leaves none of its processes behind."""

import codecs
import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

POLL_SECONDS = 0.05
# A process that is stuck in a driver outlives SIGKILL, so the wait for its end has a bound too.
DYING_SECONDS = 3


class SilentError(Exception):
    """The command printed nothing for too long."""


class LateError(Exception):
    """The command was still at work at the deadline."""


def members(session: int) -> list[int]:
    """The living processes of a session."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _, _, its_session, *_ = file.read_bytes().rpartition(b")")[2].split()
            if int(its_session) == session and state != b"Z":
                found.append(int(file.parent.name))
    return found


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Killing the process group would not do: mpirun gives each rank a group of its own."""
    limit = time.monotonic() + DYING_SECONDS
    while (living := members(leader.pid)) and time.monotonic() < limit:
        for pid in living:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)
    leader.poll()


def watch(
    command: Sequence[str], show: Callable[[str], None], patience: float, deadline: float
) -> int:
    """Passes stdout and stderr to `show` as they come, and returns the exit status.

    SilentError after `patience` seconds without output, and LateError at `deadline`, which is by
    time.monotonic().
    """
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdout is not None
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pipes, heard = [process.stdout.fileno()], time.monotonic()
    try:
        while time.monotonic() < deadline:
            status = process.poll()  # Before the read, so that its last words are not lost.
            if not select.select(pipes, [], [], POLL_SECONDS)[0]:
                if status is not None:
                    return status
                if time.monotonic() - heard > patience:
                    raise SilentError
            elif data := os.read(pipes[0], 1 << 16):
                show(decoder.decode(data))
                heard = time.monotonic()
            else:
                pipes.clear()
        raise LateError
    finally:
        end_session(process)
        process.stdout.close()
