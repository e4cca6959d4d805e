"""Each transport's throughput from one host to another, beside iperf3's on the same link."""

import functools
import json
import statistics
from collections.abc import Callable

from bench import report
from bench.cluster.options import Options
from bench.rig import Rig
from bench.settings import ROOT

METER = str(ROOT / "bazel-bin/transport/throughput")
TLS_PROBE = str(ROOT / "bazel-bin/bench/tls_probe")
IPERF, PLAIN_TLS = "iperf3, one stream", "a plain TLS stream"
LEAST_ROUNDS = 3


def seconds(options: Options) -> str:
    return "1" if options.settings.small else "2"


def rate_in(output: str) -> float:
    return float(output.strip().removesuffix("GB/s")) * 1e9


def iperf(rig: Rig, options: Options) -> float:
    """Bytes a second in one TCP stream from the first host to the second."""
    rig.start(["iperf3", "--server", "--one-off", "--forceflush"], "host1").wait_for("listening")
    output = rig.run(["iperf3", "--client", "host1", "--time", seconds(options), "--json"])
    return float(json.loads(output)["end"]["sum_received"]["bits_per_second"]) / 8


def plain_tls(rig: Rig, options: Options) -> float:
    rig.start([TLS_PROBE, "receive", "4433"], "host1").wait_for("listening")
    return rate_in(rig.run([TLS_PROBE, "send", "4433", "host1", seconds(options)]))


def over_sockets(kind: str, receiver: str, rig: Rig, options: Options) -> float:
    words = ["/run/address", "--transport", kind, "--seconds", seconds(options)]
    words += ["--connections", str(min(report.cores(), 8))]  # As between two hosts of a load.
    rig.start([METER, "receive", *words, "--listen", f"{rig.addresses[receiver]}:0"], receiver)
    return rate_in(rig.run([METER, "send", *words]))


def over_mpi(rig: Rig, options: Options) -> float:
    return rate_in(rig.run(rig.mpirun(2, [METER, "mpi", "--seconds", seconds(options)])))


def run(options: Options) -> None:
    ways: dict[str, Callable[[Rig, Options], float]] = {IPERF: iperf}
    if "mpi" in options.transports:
        ways["MPI over TCP"] = over_mpi
    if "grpc" in options.transports:
        ways["TCP"] = functools.partial(over_sockets, "tcp", "host1")
        ways[PLAIN_TLS] = plain_tls
        ways["TLS"] = functools.partial(over_sockets, "tls", "host1")
        ways["shared memory, within a host"] = functools.partial(over_sockets, "shm", "host0")
    rounds = max(options.settings.rounds, 1 if options.settings.small else LEAST_ROUNDS)
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            with options.fresh_rig(2) as rig:
                rates[name].append(way(rig, options) / 1e9)
    print(
        f"One way, on a link with no cap; medians of {rounds} interleaved runs of "
        f"{seconds(options)} s. Shared memory copies nothing: its rate is that of a receiver that "
        "reads a byte in each cache line.\n"
    )
    rows = [
        [
            name,
            f"{statistics.median(each):.2f}",
            f"{min(each):.2f} to {max(each):.2f}",
            f"{statistics.median(each) / statistics.median(rates[IPERF]):.0%}",
        ]
        for name, each in rates.items()
    ]
    print(report.table(["transport", "GB/s", "range", "of iperf3's"], rows))
