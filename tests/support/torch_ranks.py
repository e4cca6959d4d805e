"""The ranks of a gloo process group, which stay alive from one test to the next."""

import functools
import importlib
import multiprocessing.forkserver
import os
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.support.command import TIMEOUT


class Ranks:
    """A context manager. After a failure the ranks may be out of step, so they start afresh."""

    def __init__(self, size, folders, preload=()):
        self._size, self._folders = size, folders
        self._context = _preloaded(tuple(preload))
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def run(self, function, *args):
        """What a module's function returns on each rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args))
        results = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, TIMEOUT)
                assert ready, f"the ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
                failure, results[ready[0]] = ready[0].recv()
                if failure:
                    pytest.fail(f"rank {self._pipes.index(ready[0])}: {failure}", pytrace=False)
        except BaseException:
            self.__exit__()
            raise
        return [results[pipe] for pipe in self._pipes]

    def _start(self):
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(self._size):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, store, rank, self._size))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


@functools.lru_cache(maxsize=1)
def _preloaded(modules):
    """Forks from a server with these imports, which would take each rank seconds."""
    multiprocessing.forkserver._forkserver._stop()  # There is only one, and it imports only once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", *modules])
    return context


def _serve(pipe, store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    while True:
        module, name, args = pipe.recv()
        try:
            pipe.send((None, getattr(importlib.import_module(module), name)(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
