"""Races weightlift against the limits of the GPU's link and of storage, and against safetensors.

Every contender runs in every round, in a fresh process. The programs are found on PATH.
"""

import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from bench import checkpoints, page_cache, report
from bench.checkpoints import Checkpoint
from bench.process import Finished, measure

PREPARE = {"cold": page_cache.evict, "cached": page_cache.fill}
LINK, STORAGE, WEIGHTLIFT, PEER = "pinned copies", "raw reads", "weightlift", "safetensors"


@dataclass
class Entry:
    contender: str
    # 0 where none is involved.
    gpus: int
    command: list[str]
    runs: list[Finished] = field(default_factory=list)

    def rates(self, checkpoint: Checkpoint) -> list[float]:
        """In GB/s. The copy probe moves an amount of its own."""
        return [
            (run.output["bytes"] if self.contender == LINK else checkpoint.tensor_bytes)
            / run.output["seconds"]
            / 1e9
            for run in self.runs
        ]


def why_no_peer() -> str | None:
    check = "import safetensors.torch, torch; assert torch.cuda.is_available(), 'torch has no GPU'"
    result = subprocess.run(
        [sys.executable, "-c", check], capture_output=True, text=True, check=False
    )
    if result.returncode == 0:
        return None
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"


def entries_for(checkpoint: Checkpoint, state: str, gpus: int, with_peer: bool) -> list[Entry]:
    path = str(checkpoint.path)
    reads = ["direct", "32"] if state == "cold" else ["buffered", str(report.cores())]
    entries = [Entry(STORAGE, 0, ["read_probe", path, *reads])]
    for count in sorted({1, gpus}):
        devices = "cuda:0" if count == 1 else "cuda"
        load = ["weightlift", "load", path, "--devices", devices, "--layout", "fsdp", "--json"]
        share = str(checkpoint.tensor_bytes // count)
        entries += [
            Entry(LINK, count, ["copy_probe", devices, share]),
            Entry(WEIGHTLIFT, count, load),
        ]
    if with_peer:
        entries.append(Entry(PEER, 1, [sys.executable, "-m", "bench.gpu.peer", path]))
    return entries


def why_not_cold(checkpoint: Checkpoint) -> str | None:
    try:
        page_cache.evict(checkpoint.path)
        measure(["read_probe", str(checkpoint.path), "direct", "32"])
    except RuntimeError as error:
        return str(error)
    return None


def rows_for(checkpoint: Checkpoint, state: str, entries: list[Entry]) -> list[list[str]]:
    medians = {(e.contender, e.gpus): statistics.median(e.rates(checkpoint)) for e in entries}
    rows = []
    for entry in entries:
        rates, median = entry.rates(checkpoint), medians[entry.contender, entry.gpus]
        others = [(LINK, entry.gpus), (STORAGE, 0), (PEER, entry.gpus)]
        ratios = [
            f"{median / medians[other]:.2f}x"
            if entry.contender == WEIGHTLIFT and other in medians
            else ""
            for other in others
        ]
        whole = statistics.median(run.wall_seconds for run in entry.runs)
        figures = [f"{median:.2f}", f"{min(rates):.2f} to {max(rates):.2f}", f"{whole:.2f}"]
        rows.append([state, entry.contender, str(entry.gpus or ""), *figures, *ratios])
    return rows


def run(folder: Path, gpus: int, rounds: int, small: bool) -> None:
    """Prints the results. RuntimeError if a contender fails."""
    checkpoint = checkpoints.generate(folder, checkpoints.llama_shapes(shrink=8 if small else 1))
    no_peer, not_cold = why_no_peer(), why_not_cold(checkpoint)
    notes = {f"{PEER} was not measured: {no_peer}"} if no_peer else set()
    if not_cold:
        notes.add(f"Cold loads were not measured: {not_cold}")

    rows = []
    for state in ["cached"] if not_cold else PREPARE:
        entries = entries_for(checkpoint, state, gpus, with_peer=not no_peer)
        for number in range(rounds):
            report.progress(f"{state}: round {number + 1} of {rounds}")
            first = number % len(entries)
            for entry in entries[first:] + entries[:first]:
                PREPARE[state](checkpoint.path)
                entry.runs.append(measure(entry.command))
                for host in entry.runs[-1].output.get("hosts", []):
                    notes |= {f"weightlift fell back: {note}" for note in host["fallbacks"]}
        rows += rows_for(checkpoint, state, entries)

    print(f"{checkpoint.tensor_bytes / 1e9:.2f} GB, split over the GPUs. Medians of {rounds}.\n")
    header = ["file", "contender", "GPUs", "GB/s", "range", "whole command (s)"]
    print(report.table([*header, *(f"to {other}" for other in (LINK, STORAGE, PEER))], rows))
    for note in sorted(notes):
        print(f"\n{note}")
