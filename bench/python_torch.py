"""Races load_into against torch's distributed checkpoint reader, on 4 ranks under FSDP2.

The ranks stay alive, and the contenders take turns in a shuffled order. Every run's bytes are
checked. torch's reader is judged by the setting with its best median.
"""

import contextlib
import itertools
import json
import random
import statistics
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from bench import checkpoints, free_memory, page_cache, ranks, report
from bench.checkpoints import Checkpoint
from bench.settings import Settings

RANKS, FILES, TARGET = 4, 4, 2
WEIGHTLIFT, READER = "load_into", "HuggingFaceStorageReader"
# The reader's one setting is its number of threads, of which it uses at most one for each file.
CONTENDERS = [(WEIGHTLIFT, 0), (READER, 1), (READER, FILES)]
# A meta model needs its memory allocated and faulted in, which the clock includes.
STARTS = ["meta", "resident"]
PREPARE = {"cold": page_cache.evict, "cached": page_cache.fill}


class Case(NamedTuple):
    state: str
    start: str
    contender: str
    threads: int


class Run(NamedTuple):
    seconds: float
    peak_bytes: int


def generate(folder: Path, shapes: checkpoints.Shapes) -> list[Checkpoint]:
    """Files of about equal size, with their index. The reader takes all that are in a folder."""
    folder.mkdir(exist_ok=True)
    names = list(shapes)
    embedding, layers = names[:1], names[1:]  # The embedding is about a quarter.
    parts = [embedding, *itertools.batched(layers, -(-len(layers) // (FILES - 1)))]
    files = [checkpoints.generate(folder, {name: shapes[name] for name in part}) for part in parts]
    weight_map = {name: f.path.name for f, part in zip(files, parts, strict=True) for name in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return files


@contextlib.contextmanager
def started_ranks() -> Iterator[Callable[[Path, Case], Run]]:
    with ranks.started("bench.python_torch_rank", RANKS) as ask:

        def measure(folder: Path, case: Case) -> Run:
            answers = ask(
                {"folder": str(folder), "meta": case.start == "meta", "threads": case.threads}
            )
            if not all(one["right"] for one in answers):
                raise RuntimeError(f"{case.contender} loaded wrong bytes")
            return Run(max(a["seconds"] for a in answers), sum(a["peak_bytes"] for a in answers))

        yield measure


def race(folder: Path, files: list[Checkpoint], rounds: int) -> dict[Case, list[Run]]:
    runs: dict[Case, list[Run]] = {
        Case(state, start, *contender): []
        for state, start, contender in itertools.product(PREPARE, STARTS, CONTENDERS)
    }
    shuffler = random.Random(0)
    with started_ranks() as measure:
        report.progress("starting the ranks")
        measure(
            folder, next(iter(runs))
        )  # Has them work out the right bytes, and finish importing.
        measure(folder, next(reversed(runs)))
        for state, number in itertools.product(PREPARE, range(rounds)):
            cases = [case for case in runs if case.state == state]
            for case in shuffler.sample(cases, len(cases)):
                for file in files:
                    PREPARE[state](file.path)
                free_memory.warm(sum(file.tensor_bytes for file in files) * 5 // 4)
                runs[case].append(measure(folder, case))
                report.progress(f"{number + 1}/{rounds}: {runs[case][-1].seconds:.3f} s  {case}")
    return runs


def run(settings: Settings) -> None:
    shapes = checkpoints.llama_shapes(shrink=8 if settings.small else 1)
    folder = settings.folder / ("python-torch-small" if settings.small else "python-torch")
    files = generate(folder, shapes)
    runs = race(folder, files, settings.rounds)
    medians = {case: statistics.median(one.seconds for one in own) for case, own in runs.items()}

    print(
        f"{sum(file.tensor_bytes for file in files) / 1e9:.2f} GB in {FILES} files, into host "
        f"memory on {RANKS} ranks under FSDP2. Medians of {settings.rounds} interleaved runs, "
        "between barriers. Peak memory is the growth of the ranks' resident sets, summed, with the "
        f"weights and any mapped pages of the files. torch {version('torch')}.\n"
    )
    rows = [
        [
            case.state,
            case.start,
            case.contender + (f", thread_count={case.threads}" if case.threads else ""),
            f"{medians[case]:.3f}",
            f"{min(own).seconds:.3f} to {max(own).seconds:.3f}",
            f"{max(one.peak_bytes for one in own) / 2**20:.0f}",
        ]
        for case, own in runs.items()
    ]
    header = ["files", "model", "contender", "load (s)", "range", "peak memory (MiB)"]
    print(report.table(header, rows), end="\n\n")

    def speedup(state: str, start: str) -> str:
        ours, *theirs = (medians[Case(state, start, *contender)] for contender in CONTENDERS)
        return report.at_least(min(theirs) / ours, TARGET)

    header = [f"speed to the reader's best (target {TARGET})", *(f"{s} model" for s in STARTS)]
    print(report.table(header, [[s, *(speedup(s, start) for start in STARTS)] for s in PREPARE]))
