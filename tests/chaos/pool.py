"""Runs seeds side by side, since they mostly wait. Each runner is a process, for its children."""

import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.chaos import leaks, machines
from tests.chaos.trial import run_seed
from tests.support.api import generate_stubs


@functools.cache
def set_up_runner():
    leaks.adopt_orphans()
    if machines.are_available():
        machines.enter_own_network()
    with tempfile.TemporaryDirectory() as folder:
        return generate_stubs(Path(folder))


def run_here(seed):
    return run_seed(set_up_runner(), seed)


def outcomes(seeds, jobs):
    """In the order in which they end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(min(jobs, len(seeds)), context) as pool:
        try:
            for future in as_completed([pool.submit(run_here, seed) for seed in seeds]):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)
