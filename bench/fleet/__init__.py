"""A simulation: the real coordinator, over gRPC on loopback, with workers that move no bytes."""

import bisect
import contextlib
import json
import os
import resource
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench import deepseek, loopback, report
from bench.process import measure
from bench.settings import ROOT, Settings

GPUS, STAGING_SECONDS, SAMPLE_SECONDS = 8, 10, 0.1


class Case(NamedTuple):
    hosts: int
    layout: str
    mesh: str
    strategy: str


class Sample(NamedTuple):
    time: float
    cpu_seconds: float
    peak_bytes: int
    threads: int
    descriptors: int


def sample(pid: int) -> Sample:
    process = Path(f"/proc/{pid}")
    fields = (process / "stat").read_text().rpartition(")")[2].split()
    return Sample(
        time.monotonic(),
        (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        int(report.find(r"VmHWM:\s*(\d+)", f"{process}/status")) * 1024,
        int(fields[17]),
        len(os.listdir(process / "fd")),
    )


@contextlib.contextmanager
def sampling(pid: int) -> Iterator[list[Sample]]:
    samples, over = [sample(pid)], threading.Event()

    def watch() -> None:
        while not over.wait(SAMPLE_SECONDS):
            samples.append(sample(pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        over.set()
        watcher.join()
    samples.append(sample(pid))


def cores_between(samples: list[Sample], begin: float, end: float) -> float:
    first, last = (samples[bisect.bisect(samples, (at,)) - 1] for at in (begin, end))
    return (last.cpu_seconds - first.cpu_seconds) / (last.time - first.time)


def sockets_of(pid: int) -> int:
    links = Path(f"/proc/{pid}/fd").iterdir()
    return sum(os.readlink(link).startswith("socket:") for link in links)


def run_once(model: Path, case: Case) -> dict[str, float]:
    """With a new coordinator. The keys are the table's rows, and end in a format."""
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        arguments = ["coordinator", "--listen", "127.0.0.1:0"]
        with loopback.daemon(arguments, log, r"listening on (\S+)\n") as (pid, address):
            time.sleep(1)  # A new coordinator holds calls back for returning workers.
            listeners = sockets_of(pid)
            command = [ROOT / "bazel-bin/bench/fleet/workers", address, case.hosts, GPUS]
            words = [*map(str, command), str(STAGING_SECONDS)]
            workers = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
            stack.callback(workers.kill)
            assert workers.stdout is not None
            with sampling(pid) as samples:
                workers.stdout.readline()
                began = time.monotonic()
                if not workers.stdout.readline():
                    raise RuntimeError(f"the workers could not register:\n{log.read_text()}")
                connections = sockets_of(pid) - listeners
                flags = [f"--{name}={value}" for name, value in case._asdict().items()]
                flags += [f"--coordinator={address}", "--json"]
                flags += ["--wait=1"]  # A simulated worker that is lost does not come back.
                load = measure(["weightlift", "load", str(model), *flags])
                ended = time.monotonic()
        seen = json.load(workers.stdout)
    if (len(load.output["hosts"]), load.output["strategy"]) != (case.hosts, case.strategy):
        raise RuntimeError("the report is not of the load that was asked for")
    started = seen.get("orders", seen["stage"])[1]
    return {
        "all workers register (s)|.2f": seen["registered"][1] - began,
        "one reads the headers (s)|.2f": seen["scanned"][0] - seen["scan"][0],
        "plan and admit (s)|.2f": seen["prepare"][0] - seen["scanned"][0],
        "all get the manifest (s)|.2f": seen["prepare"][1] - seen["prepare"][0],
        "choose, and start all (s)|.2f": started - seen["prepare"][1],
        "commit, and tell the client (s)|.2f": ended - seen["staged"][1],
        "whole load, less staging (s)|.2f": load.wall_seconds - STAGING_SECONDS,
        "coordinator's CPU time (s)|.1f": samples[-1].cpu_seconds,
        "its cores while staging|.2f": cores_between(samples, seen["stage"][0], seen["staged"][1]),
        "its peak memory (MB)|,.0f": samples[-1].peak_bytes / 1e6,
        "its workers' connections|,.0f": connections,
        "its most descriptors|,.0f": max(one.descriptors for one in samples),
        "its most threads|,.0f": max(one.threads for one in samples),
        "most peers that a worker sends to|,.0f": seen["recipients"],
        "most peers that send to a worker|,.0f": seen["senders"],
    }


def run(settings: Settings) -> None:
    hosts = 64 if settings.small else 1024
    subprocess.run(["bazel", "build", "//bench/fleet:workers"], cwd=ROOT, check=True)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    model, experts = deepseek.generate(settings.folder), min(hosts // 4, deepseek.EXPERTS)
    cases = [
        Case(hosts // 8, "tp", f"dp={hosts // 8},tp={GPUS}", "exchange"),
        Case(hosts, "fsdp", f"fsdp={hosts * GPUS}", "local"),
        Case(hosts, "tp", f"dp={hosts // experts},ep={experts},tp={GPUS}", "exchange"),
        Case(hosts, "tp", f"dp={hosts},tp={GPUS}", "exchange"),
    ]
    runs: list[list[dict[str, float]]] = [[] for _ in cases]
    for number in range(settings.rounds):
        for case, own in zip(cases, runs, strict=True):
            report.progress(f"fleet {number + 1}/{settings.rounds}: {case.mesh}")
            own.append(run_once(model, case))
    rows = []
    for key in runs[0][0]:
        title, form = key.split("|")
        rows.append(
            [title, *(format(statistics.median(r[key] for r in own), form) for own in runs)]
        )
    print(
        f"**Simulation.** The real coordinator and simulated workers of {GPUS} GPUs, on "
        "this one machine, load DeepSeek-V3's shapes. The workers do not plan, open files or "
        f"move bytes, and take {STAGING_SECONDS} s to stage. Medians of {settings.rounds}.\n"
    )
    print(
        report.table(
            ["", *(f"{case.hosts:,} hosts, `{case.mesh}`, {case.strategy}" for case in cases)], rows
        )
    )
