"""Races weightlift.jax.load against Orbax, on the same files and shardings, cold and cached.

Each contender has processes of its own, which stay alive. A trial of each setting checks its bytes
and picks Orbax's fastest. Then that and weightlift take turns.
"""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import IO, Any

from bench import checkpoints, free_memory, page_cache, report
from bench.cluster import models
from bench.settings import Settings

MIB = 1 << 20
TARGET = 3
LAYERS = 4  # Of Llama-3.2-1B's 16, which keeps the whole race to a few minutes.
PREPARE = {"cold": page_cache.evict, "cached": page_cache.fill}
# The layouts that are raced, by the number of processes and the devices of each.
LAYOUTS = {(1, 1): ["replicate"], (2, 2): ["replicate", "fsdp", "tp"]}
# SafetensorsOptions.read_chunk_bytes and MemoryOptions.read_concurrent_bytes. Orbax picks its third
# setting, the over-read ratio, for each file.
ORBAX_SETTINGS = {
    "defaults": {},
    "16 MiB chunks, 128 MiB in flight": {"chunk": 16 * MIB, "in_flight": 128 * MIB},
    "4 MiB chunks, 32 MiB in flight": {"chunk": 4 * MIB, "in_flight": 32 * MIB},
}


@dataclass(frozen=True)
class Case:
    model: models.Model
    shapes: checkpoints.Shapes
    layout: str
    state: str


@dataclass(frozen=True)
class Run:
    seconds: float  # From the first process's call until the last one's arrays are ready.
    peak_bytes: int  # Of all processes together.


@dataclass(frozen=True)
class Contender:
    name: str
    processes: list[subprocess.Popen[str]]
    devices: int  # In all.
    log: IO[str]

    def load(self, case: Case, setting: dict[str, int], check: bool = False) -> Run:
        for path in case.model.files:
            PREPARE[case.state](path)
        free_memory.warm(2 * case.model.size * len(self.processes))
        order = {"folder": str(case.model.folder), "shapes": case.shapes, "layout": case.layout}
        for process in self.processes:
            line = json.dumps(order | {"setting": setting, "digest": check})
            print(line, file=process.stdin, flush=True)
        answers = [self._answer(process) for process in self.processes]
        if check:
            shards = [shard for answer in answers for shard in answer["shards"]]
            models.verify(self.name, shards, case.model, case.layout, self.devices)
        seconds = max(a["end"] for a in answers) - min(a["start"] for a in answers)
        return Run(seconds, sum(answer["peak_bytes"] for answer in answers))

    def _answer(self, process: subprocess.Popen[str]) -> Any:
        if process.stdout and (line := process.stdout.readline()):
            return json.loads(line)
        self.log.seek(0)
        raise RuntimeError(f"{self.name} failed:\n{self.log.read()}")


@contextlib.contextmanager
def started(name: str, count: int, devices: int) -> Iterator[Contender]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "bench.python_jax_peer", name, address, str(count)]
    with tempfile.TemporaryFile("a+") as log, contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            process = subprocess.Popen(
                [*command, str(index), str(devices)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield Contender(name, processes, count * devices, log)


def race(ours: Contender, orbax: Contender, case: Case, rounds: int) -> list[str]:
    ours.load(case, {}, check=True)
    trials = {name: orbax.load(case, s, check=True).seconds for name, s in ORBAX_SETTINGS.items()}
    report.progress(f"  Orbax: {', '.join(f'{s:.2f} s with {name}' for name, s in trials.items())}")
    best = min(trials, key=lambda name: trials[name])
    turns = [(ours.load(case, {}), orbax.load(case, ORBAX_SETTINGS[best])) for _ in range(rounds)]
    cells, seconds = [], []
    for runs in zip(*turns, strict=True):
        seconds.append(statistics.median(run.seconds for run in runs))
        cells += [f"{seconds[-1]:.3f}", f"{max(run.peak_bytes for run in runs) / MIB:.0f}"]
    return [*cells, best, report.at_least(seconds[1] / seconds[0], TARGET)]


def run(settings: Settings) -> None:
    shrink = 16 if settings.small else 1
    shapes = checkpoints.llama_shapes(LAYERS, shrink)
    model = models.write(settings.folder, f"llama-{LAYERS}-layers-by-{shrink}", shapes, files=4)
    rows = []
    for (count, devices), layouts in LAYOUTS.items():
        with (
            started("weightlift", count, devices) as ours,
            started("Orbax", count, devices) as orbax,
        ):
            # Outside any trial, since a first load also pays for lazy imports.
            for contender in (orbax, ours):
                contender.load(Case(model, shapes, layouts[0], "cached"), {})
            for case in (Case(model, shapes, one, state) for one in layouts for state in PREPARE):
                title = [f"{count} x {devices}", case.layout, case.state]
                report.progress(f"python-jax: {', '.join(title)}")
                rows.append([*title, *race(ours, orbax, case, settings.rounds)])
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "orbax-checkpoint"))
    print(
        f"{model.size / 1e6:.0f} MB in {len(shapes)} tensors and {len(model.files)} files, on CPU "
        f"devices. Medians of {settings.rounds} interleaved runs. Peak memory is that of the whole "
        f"processes, summed. {versions}.\n"
    )
    header = ["processes x devices", "layout", "files", "weightlift (s)", "peak (MiB)"]
    header += ["Orbax (s)", "peak (MiB)", "its best setting", f"speed-up (target {TARGET})"]
    print(report.table(header, rows))
