"""Times `stream` over small tensors, and `load` in a process that has loaded before."""

import argparse
import collections
import functools
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import weightlift
from bench.checkpoints import Checkpoint
from bench.race import runner, ways
from tools.gpu_kit_files import python_package, rates
from tools.gpu_kit_files.context import NOT_RUN_STATUS, Context


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("context", type=Context.from_json)
    parser.add_argument("path", type=Path)
    parser.add_argument("tensor_bytes", type=int)
    parser.add_argument("limit", type=float, help="the rate of pinned copies, in GB/s")
    args = parser.parse_args()
    context, checkpoint = args.context, Checkpoint(args.path, args.tensor_bytes)
    if why := python_package.why_unusable("torch", python_package.kind_of(context)):
        print(why)
        return NOT_RUN_STATUS
    device = "cpu" if context.rehearse else "cuda:0"

    def time_way(title: str, tensors: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        """After a run that checks the bytes. The timed runs keep only the latest tensor."""
        checkpoint.check({"name": n, "sha256": runner.digest(t, device)} for n, t in tensors())
        drain = ways.with_torch(device, lambda: dict(collections.deque(tensors(), maxlen=1)))

        def run() -> float:
            start = time.perf_counter()
            kept = drain()
            seconds = time.perf_counter() - start
            del kept  # Freeing it is not part of the load.
            return checkpoint.tensor_bytes / seconds / 1e9

        size = f"{checkpoint.tensor_bytes / 1e9:.2f} GB in 3 MiB tensors"
        rates.time_runs(context, f"{title}, {size}", run, args.limit)

    stream = functools.partial(weightlift.stream, args.path, device)
    time_way("stream", stream)
    time_way("stream with prefetch=32", functools.partial(stream, prefetch=32))
    time_way("load, repeated in one process", lambda: weightlift.load(args.path, device).items())
    return 0


if __name__ == "__main__":
    sys.exit(main())
