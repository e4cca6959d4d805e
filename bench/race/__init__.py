"""Races weightlift against the machine's limits and its peers, on one file, cold and cached.

Heats pick each contender's best setting. Those then run in every round, in a shuffled order, since
a run is slower after some predecessors than after others. Only the rounds are reported.
"""

import random
import statistics
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from bench import checkpoints, free_memory, page_cache, report
from bench.checkpoints import Checkpoint
from bench.race import field
from bench.race.field import COMMAND, COPIES, PEERS, PYTHON, READS, Entry
from bench.race.turns import take_turns
from bench.settings import Settings

# These take under a second, and their ratio is close enough to 1 to need more runs a round.
QUICK, QUICK_RUNS = (COMMAND, READS, COPIES), 3
# Of the limit, and of the fastest peer.
TARGETS = {"cpu": (0.95, 3.0), "cuda:0": (0.9, 1.0)}


def median(entry: Entry) -> float:
    return statistics.median(entry.rates)


def best_settings(entries: Sequence[Entry]) -> list[Entry]:
    """For each contender that has a rate, its entry with the fastest run."""
    measured = sorted((entry for entry in entries if entry.rates), key=lambda e: max(e.rates))
    best = {entry.contender: entry for entry in measured}
    return [entry for entry in entries if best.get(entry.contender) is entry]


def ratio_header(device: str) -> list[str]:
    of_limit, of_peer = TARGETS[device]
    to_peer = f"to the fastest peer (target {of_peer:g})"
    return ["file", "speed of", f"to the limit (target {of_limit})", to_peer]


class Race:
    def __init__(
        self, checkpoint: Checkpoint, device: str, state: str, entries: list[Entry]
    ) -> None:
        self.checkpoint, self.device, self.state = checkpoint, device, state
        self.entries = entries
        self.notes: set[str] = set()
        self.shuffler = random.Random(0)

    def prepare(self) -> None:
        page_cache.PREPARE[self.state](self.checkpoint.path)
        if self.device == "cpu":
            free_memory.warm(self.checkpoint.tensor_bytes * 3 // 2)

    def round(self, entries: Iterable[Entry], quick_runs: int = 1) -> None:
        turns = [e for e in entries for _ in range(quick_runs if e.contender in QUICK else 1)]
        self.shuffler.shuffle(turns)
        for entry, error in take_turns(turns, self.checkpoint, self.prepare):
            if error is None:
                continue
            if entry.contender in (*QUICK, PYTHON):
                raise RuntimeError(f"{entry.contender}: {error}")
            self.leave_out(entry, str(error))

    def leave_out(self, entry: Entry, why: str) -> None:
        self.notes.add(f"{entry.contender} ({entry.setting}) is left out: {why}")
        self.entries = [other for other in self.entries if other is not entry]

    def run(self, heats: int, rounds: int, quick_runs: int = QUICK_RUNS) -> None:
        # A cached file reads faster or slower by how it got there, so always start from nothing.
        page_cache.evict(self.checkpoint.path)
        for number in range(heats):
            report.progress(f"{self.state}: heat {number + 1} of {heats}")
            self.round(self.entries)
        if heats:
            self.entries = best_settings(self.entries)
        for entry in self.entries:
            entry.rates.clear()
        for number in range(rounds):
            report.progress(f"{self.state}: round {number + 1} of {rounds}")
            self.round(self.entries, quick_runs)
        self.note_fallbacks()

    def note_fallbacks(self) -> None:
        self.notes |= {f"weightlift fell back: {n}" for e in self.entries for n in e.fallbacks}

    def rows(self) -> list[list[str]]:
        return [
            [self.state, e.contender, e.setting, f"{median(e):.2f}", report.spread(e.rates)]
            for e in sorted(self.entries, key=median, reverse=True)
        ]

    def ratio_rows(self) -> list[list[str]]:
        [limit] = [entry for entry in self.entries if entry.contender in (READS, COPIES)]
        peer = max((e for e in self.entries if e.contender in PEERS), key=median, default=None)
        of_limit, of_peer = TARGETS[self.device]
        return [
            [
                self.state,
                ours.contender,
                f"{report.at_least(median(ours) / median(limit), of_limit)} of {limit.contender}",
                f"{report.at_least(median(ours) / median(peer), of_peer)} of {peer.contender}"
                if peer
                else "",
            ]
            for ours in self.entries
            if ours.contender in (COMMAND, PYTHON)
        ]


def hold(checkpoint: Checkpoint, device: str, rounds: int, chart: Path | None) -> None:
    """Prints the results. The checkpoint is alone in its folder. RuntimeError if ours fails."""
    races = [
        Race(checkpoint, device, state, field.entries(checkpoint, device, cold=state == "cold"))
        for state in page_cache.PREPARE
    ]
    for race in races:
        race.run(heats=1 + rounds // 5, rounds=rounds)
    present = {entry.contender for race in races for entry in race.entries}
    versions = [f" {PEERS[name]} {version(PEERS[name])}." for name in PEERS if name in present]
    print(
        f"{checkpoint.tensor_bytes / 1e9:.2f} GB onto {device}. Medians of {rounds} interleaved "
        f"runs, and of {QUICK_RUNS * rounds} for the command and the limit.{''.join(versions)}\n"
    )
    ratios = [row for race in races for row in race.ratio_rows()]
    print(report.table(ratio_header(device), ratios), end="\n\n")
    header = ["file", "contender", "best setting", "GB/s", "range"]
    print(report.table(header, [row for race in races for row in race.rows()]))
    for note in sorted({note for race in races for note in race.notes}):
        print(f"\n{note}")
    if chart is not None:
        from bench.race.chart import draw

        draw({race.state: race.entries for race in races}, chart)


def run(settings: Settings, chart: Path | None) -> None:
    shapes = checkpoints.llama_shapes(shrink=8 if settings.small else 1)
    folder = settings.folder / ("small race" if settings.small else "race")
    hold(checkpoints.generate(folder, shapes), "cpu", settings.rounds, chart)
