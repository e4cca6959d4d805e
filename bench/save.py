"""Races weightlift.torch.save against raw writes and torch's own ways, on 4 ranks under FSDP2."""

import os
import random
import statistics
import tempfile
from importlib.metadata import version
from typing import Any

from bench import free_memory, ranks, report
from bench.settings import Settings

RANKS = 4
OURS, PAUSE, COPY = "save", "save, wait=False", "clone"
PROBES = ["raw, direct", "raw, buffered"]
PEERS = ["HuggingFaceStorageWriter", "gather, save_pretrained"]
WAYS = [OURS, *PROBES, *PEERS, PAUSE, COPY]


def race(settings: Settings) -> dict[str, list[list[Any]]]:
    """Each way's runs, as every rank's answer."""
    runs: dict[str, list[list[Any]]] = {way: [] for way in WAYS}
    shuffler, shrink = random.Random(0), 8 if settings.small else 1
    with ranks.started("bench.save_rank", RANKS) as ask:

        def measure(way: str) -> list[Any]:
            os.sync()
            free_memory.warm((5 << 30) // shrink**2)
            with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
                answers = ask({"way": way, "folder": folder, "layers": 14, "shrink": shrink})
            if not all(one["right"] for one in answers):
                raise RuntimeError(f"{way} saved wrong bytes")
            report.progress(f"{max(one['seconds'] for one in answers):.3f} s  {way}")
            return answers

        measure(OURS)  # Has them build the model, and finish importing.
        for _ in range(settings.rounds):
            for way in shuffler.sample(WAYS, len(WAYS)):
                runs[way].append(measure(way))
    return runs


def run(settings: Settings) -> None:
    runs = race(settings)
    seconds = {
        way: [max(one["seconds"] for one in run) for run in own] for way, own in runs.items()
    }
    median = {way: statistics.median(own) for way, own in seconds.items()}

    def total(way: str, field: str) -> float:
        return float(statistics.median(sum(one[field] for one in run) for run in runs[way]))

    size = total(OURS, "own_bytes")
    print(
        f"{size / 1e9:.2f} GB of a Llama in host memory, from {RANKS} ranks under FSDP2, until "
        f"it is synced. Medians of {settings.rounds} interleaved runs. "
        "Memory is the growth of the ranks' "
        f"peak resident sets, summed. torch {version('torch')}.\n"
    )
    rows = [
        [
            way,
            f"{median[way]:.3f}",
            report.spread(seconds[way]),
            f"{total(way, 'cpu_seconds'):.2f}",
            f"{total(way, 'peak_bytes') / 2**20:.0f}",
            f"{total(way, 'written_bytes') / size:.3f}",
        ]
        for way in WAYS
    ]
    print(
        report.table(
            ["way", "seconds", "range", "CPU-seconds", "memory (MiB)", "written / size"], rows
        ),
        end="\n\n",
    )
    ratios = [
        [
            "speed to the better raw probe's",
            "0.9",
            report.at_least(min(median[way] for way in PROBES) / median[OURS], 0.9),
        ],
        *(
            [f"speed to that of {way}", "2", report.at_least(median[way] / median[OURS], 2)]
            for way in PEERS
        ),
        [
            "bytes written to the size",
            "1.02",
            report.at_most(total(OURS, "written_bytes") / size, 1.02),
        ],
        ["the pause to one copy", "1.25", report.at_most(median[PAUSE] / median[COPY], 1.25)],
    ]
    print(report.table(["ratio", "target", "measured"], ratios))
