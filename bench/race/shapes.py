"""Races `stream` and the quickest contenders on large, medium and small tensors, with defaults."""

import statistics

from bench import checkpoints, report
from bench.checkpoints import Checkpoint, Shapes
from bench.process import measure
from bench.race import Race, field, median
from bench.race.field import COMMAND, PYTHON, READS, Entry
from bench.settings import Settings

STREAM, KEPT = "stream", "stream, all kept"
STREAMER, ITERATOR = "Run:ai Model Streamer", "Run:ai's iterator"
WHOLE_RUNS_A_ROUND = 5


def shapes(small: bool) -> dict[str, Shapes]:
    shrink = 8 if small else 1
    return {
        "Llama": checkpoints.llama_shapes(shrink=shrink),
        "3 MiB": checkpoints.experts(640 // shrink**2, [768, 2048]),
        "64 KiB": checkpoints.experts(16_384 // shrink**2, [128, 256]),
    }


def entries(checkpoint: Checkpoint, cold: bool) -> list[Entry]:
    command = field.entries(checkpoint, "cpu", cold)[0]
    return [
        field.limits(checkpoint, "cpu", cold)[-1],
        command,
        field.library(PYTHON, "defaults", "weightlift", checkpoint, "cpu"),
        field.library(STREAM, "defaults", "weightlift_stream", checkpoint, "cpu", keep=False),
        field.library(KEPT, "defaults", "weightlift_stream", checkpoint, "cpu", keep=True),
        field.library(STREAMER, "defaults", "streamer", checkpoint, "cpu"),
        field.library(ITERATOR, "defaults", "streamer_iterator", checkpoint, "cpu"),
    ]


def whole_processes(race: Race, runs: int) -> str:
    """The command's speed to the probe's, from start to exit. Neither hashes, which would count."""
    seconds: dict[str, list[float]] = {COMMAND: [], READS: []}
    turns = [entry for entry in race.entries if entry.contender in seconds] * runs
    race.shuffler.shuffle(turns)
    for entry in turns:
        race.prepare()
        command = [word for word in entry.command if word != "--digest"]
        seconds[entry.contender].append(measure(command).wall_seconds)
    ours, probe = (statistics.median(seconds[name]) for name in (COMMAND, READS))
    return f"{ours:.3f} s against {probe:.3f} s: {report.at_least(probe / ours, 0.95)}"


def run(settings: Settings) -> None:
    rates, ratios, whole = [], [], ""
    for name, tensors in shapes(settings.small).items():
        folder = settings.folder / ("small race" if settings.small else "race")
        checkpoint = checkpoints.generate(folder if name == "Llama" else settings.folder, tensors)
        for state, to_iterator in ("cold", 1.0), ("cached", 1.5):
            race = Race(checkpoint, "cpu", state, entries(checkpoint, state == "cold"))
            header = [entry.contender for entry in race.entries]
            race.run(heats=0, rounds=settings.rounds, quick_runs=1)
            rate = {entry.contender: median(entry) for entry in race.entries}
            rates.append([name, state, *(f"{rate[one]:.2f}" for one in header)])
            ratios.append(
                [
                    name,
                    state,
                    report.at_least(rate[STREAM] / rate[PYTHON], 0.9),
                    report.at_least(rate[KEPT] / rate[PYTHON], 0.9),
                    report.at_least(rate[STREAM] / rate[ITERATOR], to_iterator),
                ]
            )
            if (name, state) == ("Llama", "cached"):
                whole = whole_processes(race, WHOLE_RUNS_A_ROUND * settings.rounds)
    print(f"GB/s, medians of {settings.rounds} interleaved runs.\n")
    print(report.table(["tensors", "file", *header], rates), end="\n\n")
    titles = [
        "stream to load (0.9)",
        "all kept, to load (0.9)",
        "stream to the iterator (1 cold, 1.5 cached)",
    ]
    print(report.table(["tensors", "file", *titles], ratios))
    print(f"\nThe command to the raw probe as whole processes, cached (target 0.95): {whole}")
