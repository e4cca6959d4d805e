"""The parts of the chaos run that are programs of their own, since they fork their ranks."""

import sys

from tests.support.command import BUILT


def saves(first, seeds):
    preload = f"LD_PRELOAD={BUILT}/tests/libwrite_fault.so"
    return ["env", preload, sys.executable, "-m", "tests.chaos.saves", str(first), str(seeds)]


def updates(first, seeds, jobs):
    call = f"main({first}, {seeds}, {jobs})"
    return [sys.executable, "-c", f"from tests.chaos.updates import main; raise SystemExit({call})"]
