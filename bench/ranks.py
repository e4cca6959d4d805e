"""Ranks of a gloo group that stay alive. Each takes orders and gives answers as lines of JSON."""

import contextlib
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import report
from bench.settings import ROOT


@contextlib.contextmanager
def started(module: str, count: int) -> Iterator[Callable[[Any], list[Any]]]:
    """Gives a function from an order to each rank's answer. `module` calls `serve`."""
    with contextlib.ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
        ranks = []
        for rank in range(count):
            words = [sys.executable, "-m", module, str(store), str(rank), str(count)]
            pipe = subprocess.PIPE
            popen = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
            ranks.append(stack.enter_context(popen))
            stack.callback(popen.kill)

        def answer(rank: subprocess.Popen[str]) -> Any:
            if not (line := rank.stdout and rank.stdout.readline()):
                raise RuntimeError("a rank failed: see its message above")
            return json.loads(line)

        def ask(order: Any) -> list[Any]:
            for rank in ranks:
                print(json.dumps(order), file=rank.stdin, flush=True)
            return list(map(answer, ranks))

        yield ask


def serve(answer: Callable[[Any, Any], Any]) -> None:
    """`answer` gets the device mesh and an order."""
    import torch
    import torch.distributed as dist

    store, (rank, ranks) = sys.argv[1], map(int, sys.argv[2:])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, report.cores() // ranks))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    mesh = dist.init_device_mesh("cpu", (ranks,))
    for line in sys.stdin:
        text = json.dumps(answer(mesh, json.loads(line)))
        # Or the next contender would get memory that this one has faulted in.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        print(text, flush=True)


def memory(field: str) -> int:
    return 1024 * int(report.find(rf"{field}:\s*(\d+)", "/proc/self/status"))


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")
