"""Runs benchmarks and prints their results as Markdown. Progress goes to stderr."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bench import (
    cluster,
    exchange,
    fleet,
    layouts,
    memory,
    python_jax,
    python_load,
    python_torch,
    race,
    remote,
    report,
    save,
    scale,
    service,
    vllm_loads,
)
from bench.fleet import model
from bench.race import shapes
from bench.remote import fetch
from bench.settings import Settings

# How many timed runs each makes, unless told.
ROUNDS = {
    "race": 5,
    "race-shapes": 3,
    "scale": 5,
    "memory": 5,
    "layouts": 5,
    "service": 5,
    "python-load": 5,
    "python-torch": 3,
    "python-jax": 3,
    "remote": 3,
    "fetch": 5,
    "save": 3,
    "update": 3,
    "exchange": 3,
    "cluster": 1,
    "fleet": 3,
    "model": 1,
    "vllm": 3,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(ROUNDS)} (default: both races)"
    )
    parser.add_argument("--chart", type=Path, help="draw the race into this SVG file")
    parser.add_argument("--rounds", type=int, help="timed runs of each (default: 1 to 5)")
    parser.add_argument("--small", action="store_true", help="tiny checkpoints, to try it out")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(os.environ["WEIGHTLIFT_CACHE"]) / "bench",
        help="where checkpoints are kept, on the disk to be measured (default: %(default)s)",
    )
    cluster.add_flags(parser)
    args = parser.parse_args()
    if unknown := set(args.names) - set(ROUNDS):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.store_rate < 10:
        parser.error("--store-rate must be at least 10")

    args.folder.mkdir(parents=True, exist_ok=True)
    folder = args.folder.resolve()
    benchmarks: dict[str, Callable[[Settings], None]] = {
        "race": lambda settings: race.run(settings, args.chart),
        "race-shapes": shapes.run,
        "scale": scale.run,
        "memory": memory.run,
        "layouts": layouts.run,
        "service": service.run,
        "python-load": python_load.run,
        "python-torch": python_torch.run,
        "python-jax": python_jax.run,
        "remote": remote.run,
        "fetch": fetch.run,
        "save": save.run,
        # It imports torch, whose memory would count towards that of every process that we start.
        "update": lambda settings: importlib.import_module("bench.update").run(settings),
        "exchange": exchange.run,
        "cluster": lambda settings: cluster.run(settings, args),
        "fleet": fleet.run,
        "model": model.run,
        "vllm": vllm_loads.run,
    }
    print(report.machine(folder))
    for name in args.names or ["race", "race-shapes"]:
        print(f"\n## {name}\n", flush=True)
        benchmarks[name](Settings(folder, args.rounds or ROUNDS[name], args.small))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
