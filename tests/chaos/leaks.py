"""What processes hold and leave behind, by the kernel's account."""

import collections
import contextlib
import ctypes
import os
import re
import signal
from pathlib import Path

from tests.support.checkpoints import KIB, MIB
from tests.support.waiting import eventually

PR_SET_CHILD_SUBREAPER = 36
# These pools grow and shrink by themselves.
GRPC_THREADS = {"event_engine", "grpc_global_tim", "grpcpp_sync_ser"}
# gRPC's buffers and threads take this much with no leak.
HEAP_SLACK = 8 * MIB


def adopt_orphans():
    """From now on, whatever this process starts stays among its descendants."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def living_children():
    """Their command lines, by id. It reaps the dead, so nothing else may be waiting for one."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    children = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((process / "stat").read_text().rpartition(")")[2].split()[1]) == os.getpid():
                children[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
    return children


def kill_children():
    while children := living_children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def status_of(pid, field):
    """In bytes."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * KIB


def named_shared_memory(pid):
    """The files in /dev/shm that it has mapped."""
    return set(re.findall(r"(/dev/shm/\S+)$", Path(f"/proc/{pid}/maps").read_text(), re.M))


def sockets_under(folder):
    return [path for path in folder.rglob("*") if path.is_socket()]


class Baseline:
    """What a daemon holds while it is idle."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._held, self._heap = self._look(), status_of(daemon.pid, "RssAnon")

    def _look(self):
        held = collections.Counter(re.sub(r":\[\d+\]", "", d) for d in self._daemon.descriptors())
        for task in Path(f"/proc/{self._daemon.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if (name := (task / "comm").read_text().strip()) not in GRPC_THREADS:
                    held[f"thread {name}"] += 1
        return held

    def assert_restored(self, allowed=()):
        """It may have this many more of some things, such as `socket`."""
        expected = self._held + collections.Counter(allowed)
        eventually(lambda: self._look() - expected, lambda surplus: not surplus)
        eventually(
            lambda: status_of(self._daemon.pid, "RssAnon") - self._heap,
            lambda growth: growth < HEAP_SLACK,
        )
