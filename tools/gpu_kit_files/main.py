"""Checks weightlift on all visible GPUs, and then times it, within a budget of time."""

import argparse
import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tools.gpu_kit_files import races, watchdog
from tools.gpu_kit_files.context import (
    FAILED,
    KIT,
    NOT_RUN,
    NOT_RUN_STATUS,
    PASSED,
    PYTHON,
    SKIPPED,
    Context,
)
from tools.gpu_kit_files.steps import FIRST, STEPS

REHEARSAL = "REHEARSAL on the stand-in driver: no GPU is used, and the speeds mean nothing."
# The last timing step aims to end this long before it would be killed, so that it can report.
SPARE_SECONDS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        choices=STEPS,
        nargs="+",
        action="extend",
        metavar="STEP",
        help=f"run just these, of: {', '.join(STEPS)}",
    )
    add(
        "--folder",
        type=Path,
        default=Path(),
        help="where to write 15 GB for a while, on the storage to measure (default: here)",
    )
    add(
        "--results",
        type=Path,
        default=Path("gpu-kit-results"),
        help="the folder for the log, the results and a trace (default: %(default)s)",
    )
    add("--seconds", type=int, default=450, help="the budget of all steps (default: %(default)s)")
    add(
        "--patience",
        type=int,
        default=55,
        help="kill a step that prints nothing for so many seconds (default: %(default)s)",
    )
    add("--rounds", type=int, help="the most of each timing (default: 5, or 1 in a rehearsal)")
    add("--layers", type=int, default=32, help="the most of a generated model (default: 32)")
    add("--no-peers", action="store_true", help="race only against the machine's limits")
    add("--chart", type=Path, help="draw the races into this SVG file")
    add("--rehearse", action="store_true", help="try out the kit itself on the stand-in driver")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.rehearse else 5
    if min(args.rounds, args.layers, args.seconds, args.patience) < 1:
        parser.error("--rounds, --layers, --seconds and --patience must be at least 1")
    if not args.folder.is_dir() or not os.access(args.folder, os.W_OK):
        parser.error(f"--folder: {args.folder} is not a writable folder")
    try:
        args.results.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "results.jsonl"):
            (args.results / name).write_text("")
    except OSError as error:
        parser.error(f"--results: {error}")
    return args


@contextlib.contextmanager
def frameworks_warming() -> Iterator[None]:
    """The first import from a slow disk can take long enough to pass for a hang."""
    quiet = subprocess.DEVNULL
    processes = [
        subprocess.Popen([sys.executable, "-c", f"import {name}"], stdout=quiet, stderr=quiet)
        for name in ("torch", "jax")
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()


class Run:
    """One run of the kit. Its context's deadline is that of the whole budget."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.outcomes: dict[str, str] = {}

    def show(self, text: str) -> None:
        with (self.context.results / "log.txt").open("a") as log:
            log.write(text)
        print(text, end="", flush=True)

    def conclude(self, name: str, outcome: str, remark: str) -> None:
        self.outcomes[name] = outcome
        line = f"{name}: {outcome} ({remark})"
        dataclasses.replace(self.context, step=name).save(outcome=outcome, line=line)
        self.show(f"{line}\n")

    def step(self, name: str, share: float) -> tuple[str, str]:
        """Gives it that share of the time that is left. Returns its outcome and a remark."""
        context, start = self.context, time.monotonic()
        if context.seconds_left() <= 0:
            return NOT_RUN, "out of time"
        if STEPS[name].least_gpus > max(1, context.gpus()):
            return SKIPPED, f"it takes {STEPS[name].least_gpus} GPUs"
        deadline = start + share * (context.seconds_left() - SPARE_SECONDS)
        told = dataclasses.replace(context, step=name, deadline=deadline)
        command = [*PYTHON, "tools.gpu_kit_files.steps", told.to_json()]
        try:
            status = watchdog.watch(command, self.show, context.patience, context.deadline)
        except watchdog.SilentError:
            return FAILED, f"killed after it printed nothing for {context.patience} s"
        except watchdog.LateError:
            return NOT_RUN, "out of time before its end"
        outcome = {0: PASSED, NOT_RUN_STATUS: NOT_RUN}.get(status, FAILED)
        return outcome, f"{time.monotonic() - start:.0f} s"

    def steps(self, names: list[str]) -> None:
        for index, name in enumerate(names):
            self.show(f"\n## {name}\n\n")
            weights = [STEPS[later].weight for later in names[index:]]
            self.conclude(name, *self.step(name, weights[0] / sum(weights) if weights[0] else 1))
            if self.outcomes[FIRST] == FAILED:
                return

    def check_stand_in_log(self, log: Path) -> None:
        lines = log.read_text().splitlines() if log.exists() else []
        if problems := [line for line in lines if line.startswith(("violation:", "leak:"))]:
            self.conclude("stand-in log", FAILED, "; ".join(problems))
        else:
            self.conclude("stand-in log", PASSED, "no violation and no leak")

    def summarise(self, seconds: float) -> None:
        self.show("\n## summary\n\n")
        entries = self.context.saved()
        for key in ("finding", "line"):
            self.show("".join(f"{entry[key]}\n" for entry in entries if key in entry) + "\n")
        self.show(f"It took {seconds:.0f} s. The results are in {self.context.results}.\n")


def run_in(folder: Path, args: argparse.Namespace) -> list[str]:
    """Returns the outcomes."""
    start, stand_in_log = time.monotonic(), folder / "stand-in.log"
    run = Run(
        Context(
            step="",
            folder=folder,
            results=args.results.resolve(),
            rehearse=args.rehearse,
            peers=not args.no_peers,
            rounds=args.rounds,
            layers=args.layers,
            patience=args.patience,
            deadline=start + args.seconds,
        )
    )
    if args.rehearse:
        run.show(f"{REHEARSAL}\n")
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ["LD_LIBRARY_PATH"] = str(KIT / "stand_in")
        os.environ["STAND_IN_CUDA_LOG"] = str(stand_in_log)
    # Only a full run has other checks to get on with meanwhile, and no timing to disturb.
    with contextlib.nullcontext() if args.only or args.rehearse else frameworks_warming():
        run.steps([name for name in STEPS if name in (FIRST, *(args.only or STEPS))])
    if args.rehearse:
        run.check_stand_in_log(stand_in_log)
    run.summarise(time.monotonic() - start)
    if args.rehearse:
        run.show(f"{REHEARSAL}\n")
    return list(run.outcomes.values())


def main() -> int:
    args = parse_arguments()
    # Steps have sessions of their own, so these reach them only through our clean-up.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", dir=args.folder.resolve()) as folder:
        outcomes = run_in(Path(folder), args)
    if args.chart is not None:
        races.draw(args.results, args.chart)
    if FAILED in outcomes:
        return 1
    return NOT_RUN_STATUS if NOT_RUN in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
