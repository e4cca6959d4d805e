"""Loads the same bytes as many tensors and as few, with a long round trip on every path."""

import re
import statistics

from bench import report
from bench.cluster import contenders, links, models
from bench.cluster.models import Model
from bench.cluster.options import Options
from bench.rig import STORE

HOSTS, ROUND_TRIP_MS, TARGET = 4, 20, 1.2
MANY, FEW = 10_000, 10
LEAST_ROUNDS = 3  # The delay is made in user space, which is noisy.


def model_of(options: Options, tensors: int) -> Model:
    rows, columns = 64 * MANY // tensors, 8 if options.settings.small else 64
    shapes = {f"model.layers.{i}.weight": [rows, columns] for i in range(tensors)}
    return models.write(options.store, f"{tensors}-of-{rows}x{columns}", shapes)


def time_load(
    options: Options, transport: str, model: Model, pings: dict[str, list[float]]
) -> float:
    """Adds to `pings` the round trips, in ms, from a host to each of its keys during the load."""
    with options.fresh_rig(HOSTS, ROUND_TRIP_MS) as rig:
        watchers = {to: rig.start(["ping", "-D", "-i", "0.1", to], rig.hosts[-1]) for to in pings}
        outcome = contenders.weightlift(rig, transport, model, "replicate")
        for to, watcher in watchers.items():
            for at, ms in re.findall(r"\[(\S+)\].* time=(\S+) ms", watcher.log.read_text()):
                if 0 <= float(at) - outcome.started <= outcome.wall_seconds:
                    pings[to].append(float(ms))
        return outcome.seconds


def run(options: Options) -> None:
    many, few = model_of(options, MANY), model_of(options, FEW)
    rounds = max(options.settings.rounds, 1 if options.settings.small else LEAST_ROUNDS)
    with options.fresh_rig(2, ROUND_TRIP_MS) as rig:
        idle = re.findall(r"time=(\S+) ms", rig.run(["ping", "-c", "9", "-i", "0.05", "host1"]))
        rate = links.iperf(rig, options)
    print(
        f"{few.size / 1e6:.0f} MB replicated on {HOSTS} hosts; medians of {rounds}. An idle round "
        f"trip takes {statistics.median(map(float, idle)):.1f} ms, and iperf3 moves "
        f"{rate / 1e6:.0f} MB/s over one delayed path while the others are idle. "
        "The delay is made in user space, which limits the rate and drops packets beyond it.\n"
    )
    header = ["transport", f"{FEW} tensors (s)", f"{MANY:,} tensors (s)", f"ratio ({TARGET})"]
    header += [f"round trip under load, to {to} (ms)" for to in ("a host", "the store")]
    print(report.table(header, []), flush=True)
    for transport in options.transports:
        pings: dict[str, list[float]] = {"host1": [], STORE: []}
        runs = [
            [time_load(options, transport, m, pings) for m in (few, many)] for _ in range(rounds)
        ]
        times = list(zip(*runs, strict=True))
        cells = [f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in times]
        cells += [report.at_most(statistics.median(times[1]) / statistics.median(times[0]), TARGET)]
        cells += [f"{statistics.median(p):.0f}, at most {max(p):.0f}" for p in pings.values()]
        report.print_row([transport, *cells])
