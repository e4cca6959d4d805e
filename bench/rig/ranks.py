"""Gloo groups whose ranks each live in a machine's network, forked with torch already imported."""

import datetime
import importlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from bench.rig.network import PATIENCE, Network

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "weightlift.torch",
]


class Ranks:
    """A context manager. Its ranks call functions of modules, whose globals they keep."""

    def __init__(
        self, network: Network, machines: Sequence[str], timeout: float = PATIENCE
    ) -> None:
        """`timeout` is that of the group's collectives."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *PRELOADED])
        self._scratch = tempfile.TemporaryDirectory()
        self.machines = list(machines)
        self.processes, self._pipes = [], []
        for rank, machine in enumerate(machines):
            ours, theirs = context.Pipe()
            place = network.process_of(machine), f"{self._scratch.name}/store", rank, len(machines)
            self.processes.append(context.Process(target=_serve, args=(theirs, *place, timeout)))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self._scratch.cleanup()

    def start(self, function: Callable[..., Any], *args: Any) -> Self:
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args))
        return self

    def result_of(self, rank: int) -> Any:
        if not self._pipes[rank].poll(PATIENCE):
            raise RuntimeError(f"the rank on {self.machines[rank]} hangs")
        failure, result = self._pipes[rank].recv()
        if failure:
            raise RuntimeError(f"on {self.machines[rank]}: {failure}")
        return result

    def results(self) -> list[Any]:
        return [self.result_of(rank) for rank in range(len(self._pipes))]

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self.start(function, *args).results()


def _serve(
    pipe: Connection, machine: Path, store: str, rank: int, size: int, timeout: float
) -> None:
    with (machine / "ns/net").open() as network:
        os.setns(network, os.CLONE_NEWNET)
    os.environ.pop("WEIGHTLIFT_IFNAME", None)
    os.environ |= {"GLOO_SOCKET_IFNAME": "eth0", "MACHINE_ROOT": f"{machine}/root"}
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", f"file://{store}", limit, size, rank)
    while True:
        module, name, args = pipe.recv()
        try:
            pipe.send((None, getattr(importlib.import_module(module), name)(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
