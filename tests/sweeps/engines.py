"""Compares an inference engine's loads with and without our plug-in, on two ranks."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from bench import entry_points
from tests.sweeps.tally import Tally, one_line
from tests.sweeps.tiny_models import differing

RANKS = 2


class Engine(NamedTuple):
    settings: dict  # Environment variables.
    start: Callable  # (rank, ranks, store, scratch): joins the workers, and loads the plug-ins.
    all_cases: Callable
    write: Callable  # (model type, variation, folder)
    load: Callable  # (folder, load format, variation): the model's parameters, and the loader.


def on_all(step):
    """Each rank's result of `step`, or else the first error."""
    try:
        result = step()
    except Exception as error:
        result = RuntimeError(one_line(error))
    results = [None] * RANKS
    dist.all_gather_object(results, result)
    return next((one for one in results if isinstance(one, Exception)), results)


def compare(engine, case, folder, tally):
    model_type, _, variation = case.partition(":")
    expected = {}

    def ours():
        got, loader = engine.load(folder, "weightlift", variation)
        blank = got and not any(one.reshape(-1).view(torch.uint8).any() for one in got.values())
        return differing(got, expected) + ["nothing was loaded"] * bool(
            blank
        ), loader.loading.report

    for step in (
        lambda: dist.get_rank() or engine.write(model_type, variation, folder),
        lambda: expected.update(engine.load(folder, "auto", variation)[0]),
    ):
        if isinstance(error := on_all(step), Exception):
            return tally.skip(case, error)
    if isinstance(results := on_all(ours), Exception):
        return tally.add(case, [str(results)], [])
    problems = [name for wrong, _ in results for name in wrong]
    return tally.add(case, problems, [report for _, report in results if report])


def work(rank, engine, cases, scratch):
    torch.set_num_threads(1)
    engine.start(rank, RANKS, f"file://{scratch}/store", scratch)
    if rank:
        sys.stdout = Path(scratch, "output").open("w")  # noqa: SIM115
    tally = Tally()
    for number, case in enumerate(cases or engine.all_cases()):
        folder = Path(scratch, f"model{number}")
        compare(engine, case, folder, tally)
        if not rank:
            shutil.rmtree(folder, ignore_errors=True)
    status = tally.conclude()
    dist.barrier()
    sys.exit(status)


def sweep(engine, name, description):
    """The exit status."""
    parser = argparse.ArgumentParser(
        f"./run sweep {name}", None, description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="by default all")
    cases = parser.parse_args().cases
    os.environ.update(engine.settings, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as scratch:
        entry_points.install(scratch)
        try:
            torch.multiprocessing.spawn(work, (engine, cases, scratch), RANKS)
        except torch.multiprocessing.ProcessExitedException:
            return 1
    return 0
