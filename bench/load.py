"""Races weightlift against a raw read probe and its peers, on one file, cold and cached.

Every setting of every contender runs in every round, each in a fresh process and in a shuffled
order, since a run is slower after some predecessors than after others. A contender is judged by the
setting with its best median.
"""

import random
import statistics
import sys
from dataclasses import dataclass, field
from importlib.metadata import version

from bench import checkpoints, free_memory, page_cache, report
from bench.checkpoints import Checkpoint
from bench.process import Finished, measure
from bench.settings import ROOT, Settings

WEIGHTLIFT, PROBE, PEERS = "weightlift", "raw probe", ("safetensors", "fastsafetensors")
# Shown, but not as a peer: this is a switch of torch's allocator, not a setting of the library.
TUNED_TORCH = "safetensors with torch on huge pages"
# These take under a second, and their ratio is close enough to 1 to need more runs a round.
QUICK, QUICK_RUNS = (WEIGHTLIFT, PROBE), 4
PROBE_TARGET, PEER_TARGET = 0.9, 2.5
PREPARE = {"cold": page_cache.evict, "cached": page_cache.fill}


@dataclass
class Entry:
    """One contender at one setting. Its command prints JSON and accepts --digest."""

    contender: str
    setting: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    runs: list[Finished] = field(default_factory=list)

    def rates(self, checkpoint: Checkpoint) -> list[float]:
        return [checkpoint.tensor_bytes / run.output["seconds"] / 1e9 for run in self.runs]


def entries_for(path: str, state: str) -> list[Entry]:
    cold, cores = state == "cold", report.cores()
    peer = [sys.executable, "-m", "bench.peer", path]

    def probe(threads: int) -> Entry:
        mode = "direct" if cold else "buffered"
        program = str(ROOT / "bazel-bin/bench/read_probe")
        return Entry(PROBE, f"{mode}, {threads} threads", [program, path, mode, str(threads)])

    def fast(direct: bool, threads: int) -> Entry:
        # By default it reads a file as one block, and so on one thread.
        return Entry(
            "fastsafetensors",
            f"{'direct' if direct else 'buffered'}, {threads} threads, 64 MiB blocks",
            [*peer, "fastsafetensors", f"--threads={threads}", f"--block-bytes={64 << 20}"],
            {"FASTSAFETENSORS_ODIRECT": str(int(direct))},
        )

    return [
        Entry(WEIGHTLIFT, "defaults", ["weightlift", "load", path, "--devices", "cpu", "--json"]),
        *map(probe, (4, 8, 32) if cold else (cores, 2 * cores)),
        Entry("safetensors", "mmap and clone", [*peer, "clone"]),
        Entry("safetensors", "pread", [*peer, "pread"]),
        fast(direct=False, threads=16),
        fast(direct=True, threads=16) if cold else fast(direct=False, threads=cores),
        Entry(
            TUNED_TORCH,
            "mmap and clone, THP_MEM_ALLOC_ENABLE=1",
            [*peer, "clone"],
            {"THP_MEM_ALLOC_ENABLE": "1"},
        ),
    ]


def verify(entry: Entry, checkpoint: Checkpoint) -> None:
    output = measure([*entry.command, "--digest"], entry.env).output
    if entry.contender == PROBE:
        right = output["sha256"] == checkpoint.file_digest()
    else:
        right = {s["name"]: s["sha256"] for s in output["shards"]} == checkpoint.tensor_digests()
    if not right:
        raise RuntimeError(f"{entry.contender} ({entry.setting}) loaded wrong bytes")


def race(checkpoint: Checkpoint, state: str, rounds: int) -> list[Entry]:
    entries = entries_for(str(checkpoint.path), state)
    # A cached file reads faster or slower by how it got there, so always start from nothing.
    page_cache.evict(checkpoint.path)
    report.progress(f"{state}: checking the bytes of each contender")
    for entry in entries:
        PREPARE[state](checkpoint.path)
        verify(entry, checkpoint)
    turns = [e for e in entries for _ in range(QUICK_RUNS if e.contender in QUICK else 1)]
    shuffler = random.Random(0)
    for number in range(rounds):
        shuffler.shuffle(turns)
        for entry in turns:
            PREPARE[state](checkpoint.path)
            free_memory.warm(checkpoint.tensor_bytes * 3 // 2)
            entry.runs.append(measure(entry.command, entry.env))
            report.progress(
                f"{state} {number + 1}/{rounds}: {entry.rates(checkpoint)[-1]:6.2f} GB/s  "
                f"{entry.contender} ({entry.setting})"
            )
    return entries


def result_row(checkpoint: Checkpoint, state: str, entry: Entry) -> list[str]:
    rates = entry.rates(checkpoint)
    return [
        state,
        entry.contender,
        entry.setting,
        f"{statistics.median(rates):.2f}",
        f"{min(rates):.2f} to {max(rates):.2f}",
        f"{statistics.median(run.output['seconds'] for run in entry.runs):.3f}",
        f"{statistics.median(run.wall_seconds for run in entry.runs):.3f}",
    ]


def ratio_row(checkpoint: Checkpoint, state: str, entries: list[Entry]) -> list[str]:
    def best(*contenders: str) -> float:
        chosen = [entry for entry in entries if entry.contender in contenders]
        return max(statistics.median(entry.rates(checkpoint)) for entry in chosen)

    of_probe, of_peer = best(WEIGHTLIFT) / best(PROBE), best(WEIGHTLIFT) / best(*PEERS)
    return [
        state,
        f"{of_probe:.0%} ({'met' if of_probe >= PROBE_TARGET else 'missed'})",
        f"{of_peer:.2f}x ({'met' if of_peer >= PEER_TARGET else 'missed'})",
        f"{best(WEIGHTLIFT) / best(TUNED_TORCH):.2f}x",
    ]


def run(settings: Settings) -> None:
    shapes = checkpoints.llama_shapes(shrink=8 if settings.small else 1)
    checkpoint = checkpoints.generate(settings.folder, shapes)
    races = {state: race(checkpoint, state, settings.rounds) for state in PREPARE}

    versions = ", ".join(f"{name} {version(name)}" for name in (*PEERS, "torch"))
    print(
        f"{checkpoint.tensor_bytes / 1e9:.2f} GB in {len(shapes)} tensors, into host memory. "
        f"Medians of {settings.rounds} interleaved runs, and of {QUICK_RUNS * settings.rounds} for "
        f"weightlift and the probe. {versions}.\n"
    )
    header = ["file", "contender", "setting", "GB/s", "range", "load (s)", "whole command (s)"]
    rows = [result_row(checkpoint, s, entry) for s, entries in races.items() for entry in entries]
    print(report.table(header, rows), end="\n\n")
    header = [
        "weightlift's speed",
        f"to the best probe (target {PROBE_TARGET:.0%})",
        f"to the faster peer (target {PEER_TARGET}x)",
        f"to {TUNED_TORCH}",
    ]
    print(report.table(header, [ratio_row(checkpoint, *item) for item in races.items()]))
    runs = [run for entries in races.values() for entry in entries for run in entry.runs]
    hosts = [host for run in runs for host in run.output.get("hosts", [])]
    for note in sorted({note for host in hosts for note in host["fallbacks"]}):
        print(f"\nweightlift fell back: {note}")
