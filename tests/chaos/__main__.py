"""Runs seeded loads, saves and updates with faults. Each must end with exact bytes or an error that
names its cause, and leave nothing behind. Prints tables of outcomes, and progress on stderr."""

import argparse
import subprocess
import sys

from bench import report
from tests.chaos import programs
from tests.chaos.faults import KINDS
from tests.chaos.pool import outcomes
from tests.chaos.trial import CLEAR_ERROR, EXACT, WRONG
from tests.support.servers import seal_environment

VERDICTS = [EXACT, CLEAR_ERROR, WRONG]


def row(title, ended, fired):
    counts = [sum(outcome.verdict == verdict for outcome in ended) for verdict in VERDICTS]
    return [title, *map(str, [len(ended), len(fired), sum(fired), *counts])]


def table(ended):
    """A seed with two kinds of fault is in both rows."""
    rows = []
    for kind in KINDS:
        own = [outcome for outcome in ended if kind.name in dict(outcome.fired)]
        fired = [did for outcome in own for name, did in outcome.fired if name == kind.name]
        rows += [row(kind.name, own, fired)] if own else []
    rows.append(row("all", ended, [did for outcome in ended for _, did in outcome.fired]))
    return report.table(["fault", "loads", "faults", "fired in mid-load", *VERDICTS], rows)


def loads(args):
    ended = []
    for outcome in outcomes(range(args.first, args.first + args.seeds), args.jobs):
        ended.append(outcome)
        report.progress(str(outcome))
    print(table(ended))
    print(f"{sum(outcome.relayed for outcome in ended)} of the exact loads went through relays.")
    wrong = sorted(outcome.seed for outcome in ended if outcome.verdict == WRONG)
    for seed in wrong:
        print(f"Went wrong: ./run chaos --first {seed} --seeds 1")
    return 1 if wrong else 0


def main():
    parts = {
        "loads": loads,
        "saves": lambda args: subprocess.call(programs.saves(args.first, args.seeds)),
        "updates": lambda args: subprocess.call(
            programs.updates(args.first, args.seeds, args.jobs)
        ),
    }
    parser = argparse.ArgumentParser(prog="./run chaos", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seeds", type=int, default=200, help="of each (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="default: 0")
    parser.add_argument("--jobs", type=int, default=6, help="at once (default: %(default)s)")
    args = parser.parse_args()
    if min(args.seeds, args.jobs) < 1 or args.first < 0:
        parser.error("--seeds and --jobs must be at least 1, and --first at least 0")
    seal_environment()
    statuses = [part(args) for name, part in parts.items() if args.only in (None, name)]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
