"""Runs benchmarks and prints their results as Markdown. Progress goes to stderr."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bench import load, memory, report, service
from bench.settings import Settings

BENCHMARKS: dict[str, Callable[[Settings], None]] = {
    "load": load.run,
    "memory": memory.run,
    "service": service.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each (default: 5)")
    parser.add_argument("--small", action="store_true", help="tiny checkpoints, to try it out")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(os.environ["WEIGHTLIFT_CACHE"]) / "bench",
        help="where checkpoints are kept, on the disk to be measured (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    args.folder.mkdir(parents=True, exist_ok=True)
    settings = Settings(args.folder.resolve(), args.rounds, args.small)
    print(report.machine(settings.folder))
    for name in args.names or BENCHMARKS:
        print(f"\n## {name}\n", flush=True)
        BENCHMARKS[name](settings)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
