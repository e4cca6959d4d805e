"""Measures how a load's time depends on its bytes, its tensors and its kind of memory."""

import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bench import checkpoints, free_memory, loopback, page_cache, report
from bench.checkpoints import Checkpoint, Shapes
from bench.loopback import Cluster
from bench.process import measure
from bench.settings import Settings

RUNS_A_ROUND = 3
# Small enough that the smallest load of each pair fills it.
SAME_STAGING = ("--staging-bytes", "64M")


@dataclass
class Case:
    checkpoint: Checkpoint
    flags: tuple[str, ...] = ()
    resident: bool = False
    seconds: list[float] = field(default_factory=list)
    whole_seconds: list[float] = field(default_factory=list)
    staging_bytes: int = 0

    def load(self, service: Cluster, *more: str) -> Any:
        if self.resident:
            output = service.load("model", self.checkpoint.path, *more)
            service.unload("model")
            return output
        command = ["weightlift", "load", str(self.checkpoint.path), "--devices", "cpu", "--json"]
        finished = measure([*command, *self.flags, *more])
        self.whole_seconds.append(finished.wall_seconds)
        return finished.output

    def time(self, service: Cluster, state: str) -> None:
        page_cache.PREPARE[state](self.checkpoint.path)
        free_memory.warm(self.checkpoint.tensor_bytes * 3 // 2)
        output = self.load(service)
        self.seconds.append(output["seconds"])
        self.staging_bytes = int(output["hosts"][0]["staging_bytes"])

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def rate(self) -> float:
        return self.checkpoint.tensor_bytes / self.median


def make_cases(settings: Settings) -> dict[str, Case]:
    def case(shapes: Shapes, flags: tuple[str, ...] = (), resident: bool = False) -> Case:
        return Case(checkpoints.generate(settings.folder, shapes), flags, resident)

    shrink = 8 if settings.small else 1
    llama = checkpoints.llama_shapes(shrink=shrink)
    tenth = {name: [max(first // 10, 1), *rest] for name, (first, *rest) in llama.items()}
    return {
        "large": case(llama),
        "resident": case(llama, resident=True),
        "small": case(checkpoints.experts(50_000 // shrink**2, [96, 256])),
        "10 MB": case(checkpoints.llama_shapes(shrink=16)),
        "bytes": case(tenth, SAME_STAGING),
        "bytes x 10": case(llama, SAME_STAGING),
        "tensors": case(checkpoints.experts(20_000 // shrink, [32, 64]), SAME_STAGING),
        "tensors x 10": case(checkpoints.experts(200_000 // shrink, [32, 64]), SAME_STAGING),
    }


def results(cases: Mapping[str, Case]) -> dict[str, str]:
    def milliseconds(seconds: list[float]) -> str:
        low, middle, high = (f(seconds) * 1e3 for f in (min, statistics.median, max))
        return f"{middle:.0f} ms ({low:.0f} to {high:.0f})"

    def share(name: str) -> str:
        ratio = report.at_least(cases[name].rate / cases["large"].rate, 0.8)
        return f"{ratio}, {milliseconds(cases[name].seconds)}"

    def tenfold(name: str) -> str:
        few, many = cases[name], cases[f"{name} x 10"]
        staging = f"{few.staging_bytes >> 20} and {many.staging_bytes >> 20} MiB of staging"
        return f"{report.at_most(many.median / few.median, 11)}, {staging}"

    whole = cases["10 MB"].whole_seconds
    return {
        "large tensors into private memory": milliseconds(cases["large"].seconds),
        "resident memory, of that rate (target 0.8)": share("resident"),
        "50,000 small tensors, of that rate (target 0.8)": share("small"),
        "10 MB, whole command (target 50 ms)": (
            f"{milliseconds(whole)} ({report.verdict(statistics.median(whole) <= 0.05)})"
        ),
        "ten times the bytes, times the time (target 11)": tenfold("bytes"),
        "ten times the tensors, times the time (target 11)": tenfold("tensors"),
    }


def run(settings: Settings) -> None:
    shuffler, columns = random.Random(0), {}
    with loopback.started(1, settings.folder) as service:
        for case in make_cases(settings).values():
            case.checkpoint.check(case.load(service, "--digest")["shards"])
        for state in page_cache.PREPARE:
            cases = make_cases(settings)
            # A cached file reads faster or slower by how it got there, so start from nothing.
            for case in cases.values():
                page_cache.evict(case.checkpoint.path)
            for number in range(settings.rounds):
                report.progress(f"scale: {state}, round {number + 1} of {settings.rounds}")
                turns = list(cases.values()) * RUNS_A_ROUND
                shuffler.shuffle(turns)
                for case in turns:
                    case.time(service, state)
            columns[state] = results(cases)
    print(f"Medians of {settings.rounds * RUNS_A_ROUND} interleaved runs, with their ranges.\n")
    rows = [[title, *(column[title] for column in columns.values())] for title in columns["cold"]]
    print(report.table(["case", *columns], rows))
