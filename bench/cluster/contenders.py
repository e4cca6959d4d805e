"""Runs one load on a rig, counts its traffic from outside, and checks its bytes."""

import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench import free_memory
from bench.cluster.models import LAYOUTS, Model, verify
from bench.report import busy_seconds
from bench.rig import MOUNT, Read, Rig

TRANSPORTS = ["mpi", "grpc"]
PEERS = ["local", "orbax", "safetensors"]
PORT = 7717


@dataclass(frozen=True)
class Outcome:
    seconds: float
    reads: list[Read]
    # Only of weightlift.
    report: Any = None
    started: float = 0  # The time of day at which the command did.
    wall_seconds: float = 0
    # By host: what its link carried to it, less the data that the store sent it.
    wire_bytes: Sequence[int] = ()
    most_sent_bytes: int = 0  # By the link of any one host.
    cpu_seconds: float = 0  # The whole machine's, during the command.

    @property
    def store_bytes(self) -> int:
        return sum(read.size for read in self.reads)


def with_cpu_seconds(runs: Sequence[Outcome]) -> str:
    seconds = statistics.median(run.seconds for run in runs)
    return f"{seconds:.2f} ({statistics.median(run.cpu_seconds for run in runs):.1f})"


def start_service(rig: Rig) -> list[str]:
    """Starts a coordinator, and on each host a worker of its name. Returns a client's flags."""
    address = f"{rig.addresses[rig.hosts[0]]}:{PORT}"
    coordinator = ["weightlift", "coordinator", "--listen", address, "--insecure"]
    rig.start(coordinator, rig.hosts[0]).wait_for("listening on")
    flags = ["--coordinator", address, "--insecure"]
    worker = ["weightlift", "worker", *flags, "--devices", "cpu", "--allow", MOUNT]
    worker += ["--socket", "/dev/shm/socket"]
    for daemon in [rig.start([*worker, "--worker-id", host], host) for host in rig.hosts]:
        daemon.wait_for("registered")
    # A new coordinator holds calls back while workers may be returning. This one waits that out.
    rig.run(["weightlift", "status", *flags])
    return flags


def load_command(model: Model, layout: str, *flags: str) -> list[str]:
    options = ["--layout", LAYOUTS[layout], "--digest", "--json", *flags]
    return ["weightlift", "load", model.mounted, *options]


def patience(model: Model, hosts: int) -> float:
    """Seconds that only a hang uses up: every host could read everything at 5 MB/s."""
    return 60 + hosts * model.size / 5e6


def warm_memory(model: Model, layout: str, hosts: int) -> None:
    """Enough for the weights, and as much again for page cache and staging."""
    free_memory.warm(2 * model.size * (hosts if layout == "replicate" else 2))


def observe(rig: Rig, command: list[str], model: Model, layout: str, hosts: list[str]) -> Outcome:
    """Runs a load command that loads onto `hosts`."""
    warm_memory(model, layout, len(hosts))
    earlier_reads, before = len(rig.store_reads()), rig.received_bytes()
    sent_before, busy_before, started = rig.sent_bytes(), busy_seconds(), time.time()
    output = rig.run(command, seconds=patience(model, len(hosts)))
    wall_seconds, cpu_seconds = time.time() - started, busy_seconds() - busy_before
    sent = max(count - sent_before[host] for host, count in rig.sent_bytes().items())
    reads, wire = rig.store_reads()[earlier_reads:], Counter(rig.received_bytes())
    wire.subtract(before)
    for read in reads:
        wire[read.host] -= read.size
    report = json.loads(output)
    verify("weightlift", report["shards"], model, layout, len(hosts))
    wire_bytes = [wire[host] for host in hosts]
    return Outcome(
        report["seconds"], reads, report, started, wall_seconds, wire_bytes, sent, cpu_seconds
    )


def weightlift(rig: Rig, transport: str, model: Model, layout: str, *flags: str) -> Outcome:
    command = load_command(model, layout, *flags)
    if transport == "mpi":
        command = rig.mpirun(len(rig.hosts), [*command, "--devices", "cpu"])
    else:
        command += [*start_service(rig), "--workers", ",".join(rig.hosts)]
    return observe(rig, command, model, layout, rig.hosts)


def library(rig: Rig, name: str, model: Model, layout: str) -> Outcome:
    hosts, address = len(rig.hosts), f"{rig.addresses[rig.hosts[0]]}:{PORT}"
    # Without cached bytecode, imports would take longer than most loads.
    command = ["env", "-u", "PYTHONDONTWRITEBYTECODE", sys.executable]
    command += ["-m", "bench.cluster.peer", name, model.mounted, layout]
    ranks = [
        rig.start([*command, str(index), str(hosts), address], host)
        for index, host in enumerate(rig.hosts)
    ]

    def step(pattern: str) -> list[str]:
        for rank in ranks:
            rank.tell("go")
        return [rank.wait_for(f"peer: ({pattern})\n", patience(model, hosts))[1] for rank in ranks]

    for rank in ranks:
        rank.wait_for("peer: ready")
    warm_memory(model, layout, hosts)
    start = time.perf_counter()
    step("loaded")
    seconds = time.perf_counter() - start
    reads = rig.store_reads()
    verify(name, [s for line in step(r"\[.*") for s in json.loads(line)], model, layout, hosts)
    return Outcome(seconds, reads)


def peer(rig: Rig, name: str, model: Model, layout: str) -> Outcome:
    if name == "local":
        return weightlift(rig, "mpi", model, layout, "--strategy", "local")
    return library(rig, name, model, layout)
