"""How much the store serves and how long a load takes, by hosts and layout, beside the peers."""

import itertools
import statistics
import sys
from collections.abc import Sequence
from importlib.metadata import version

from bench import report
from bench.cluster import contenders, models
from bench.cluster.contenders import Outcome
from bench.cluster.models import Model
from bench.cluster.options import Options

STORE_TARGET, TIME_TARGET, RECEIVED_TARGET, PEER_TARGET = 1.02, 1.15, 1.02, 0.85

READ_IN_ORDER = """
import sys, time
block, start = bytearray(8 << 20), time.perf_counter()
for path in sys.argv[1:]:
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass
print(time.perf_counter() - start)
"""


def plain_read_seconds(options: Options, model: Model) -> float:
    paths = [f"{model.mounted}/{path.name}" for path in model.files]
    with options.fresh_rig(1) as rig:
        command = [sys.executable, "-c", READ_IN_ORDER, *paths]
        return float(rig.run(command, seconds=contenders.patience(model, 1)))


def median_seconds(runs: Sequence[Outcome]) -> float:
    return statistics.median(run.seconds for run in runs)


def own_cells(runs: Sequence[Outcome], model: Model, floor: float) -> list[str]:
    """Times are medians. Bytes are from the worst run and host."""
    received, on_wire = [], []
    for run in runs:
        for host, wire_bytes in zip(run.report["hosts"], run.wire_bytes, strict=True):
            kept = sum(int(device["weight_bytes"]) for device in host["devices"])
            received.append(int(host["received_bytes"]) / kept)
            on_wire.append(wire_bytes / kept)
    return [
        ", ".join(sorted({run.report["strategy"] for run in runs})),
        report.at_most(max(run.store_bytes for run in runs) / model.size, STORE_TARGET),
        str(max(int(run.report["reassigned_blocks"]) for run in runs)),
        f"{median_seconds(runs):.2f}",
        report.at_most(median_seconds(runs) / floor, TIME_TARGET),
        report.at_most(max(received), RECEIVED_TARGET),
        f"{max(on_wire):.3f}",
        f"{statistics.median(run.wall_seconds for run in runs):.2f}",
        f"{statistics.median(run.cpu_seconds for run in runs):.1f}",
    ]


def peer_cells(run: Outcome, model: Model, ours: Sequence[float]) -> list[str]:
    times_read = run.store_bytes / model.size
    target = PEER_TARGET * times_read
    ratios = [report.at_least(run.seconds / seconds, target) for seconds in ours]
    return [f"{times_read:.3f}", f"{run.seconds:.2f}", f"{target:.2f}", *ratios]


def run(options: Options) -> None:
    model, rounds = models.llama(options.store, options.settings.small), options.settings.rounds
    floor = min(plain_read_seconds(options, model) for _ in range(2))
    print(
        f"{model.size / 1e6:.0f} MB in {len(model.files)} files. The store is capped at "
        f"{options.store_rate / 1e6:.0f} MB/s with packet headers. The quicker of two plain reads "
        f"through a mount takes {floor:.2f} s, which is {model.size / floor / 1e6:.1f} MB/s. "
        f"Rounds: {rounds}.\n"
    )
    cases = list(itertools.product(options.hosts, options.layouts))
    ours: dict[tuple[int, str], list[float]] = {case: [] for case in cases}
    fallbacks = set()
    header = ["hosts", "layout", "transport", "strategy", f"store / size ({STORE_TARGET})"]
    header += ["blocks reassigned", "load (s)", f"load / plain read ({TIME_TARGET})"]
    header += [f"received / kept ({RECEIVED_TARGET})", "the same, by link counters"]
    print(
        report.table([*header, "whole command, with digests (s)", "its CPU-seconds"], []),
        flush=True,
    )
    for (hosts, layout), transport in itertools.product(cases, options.transports):
        runs = []
        for _ in range(rounds):
            with options.fresh_rig(hosts) as rig:
                runs.append(contenders.weightlift(rig, transport, model, layout))
        ours[hosts, layout].append(median_seconds(runs))
        fallbacks |= {f for run in runs for host in run.report["hosts"] for f in host["fallbacks"]}
        report.print_row([str(hosts), layout, transport, *own_cells(runs, model, floor)])
    for note in sorted(fallbacks):
        print(f"\nweightlift fell back: {note}")
    if not options.peers:
        return

    packages = ("orbax-checkpoint", "jax", "safetensors", "torch")
    print(f"\nOne run of each peer. {', '.join(f'{p} {version(p)}' for p in packages)}.\n")
    header = ["hosts", "layout", "peer", "k: store / size", "load (s)", f"target: {PEER_TARGET} k"]
    header += [f"its time / ours over {transport}" for transport in options.transports]
    print(report.table(header, []), flush=True)
    for (hosts, layout), peer in itertools.product(cases, options.peers):
        with options.fresh_rig(hosts) as rig:
            outcome = contenders.peer(rig, peer, model, layout)
        report.print_row(
            [str(hosts), layout, peer, *peer_cells(outcome, model, ours[hosts, layout])]
        )
