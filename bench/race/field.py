"""Who takes part in the race, and with which settings."""

import json
import sys
from dataclasses import dataclass, field

from bench import report
from bench.checkpoints import Checkpoint

COMMAND, PYTHON = "weightlift", "weightlift.load"
READS, COPIES = "raw reads", "pinned copies"
# Shown, but not as a peer: this is a switch of torch's allocator, not a setting of the library.
HUGE_TORCH = "safetensors, torch on huge pages"
# Each with the distribution that provides it.
PEERS = {
    "safetensors": "safetensors",
    "fastsafetensors": "fastsafetensors",
    "Run:ai Model Streamer": "runai-model-streamer",
    "torch's checkpoint reader": "torch",
    "Orbax": "orbax-checkpoint",
    "InstantTensor": "instanttensor",
}
MIB = 1 << 20


@dataclass
class Entry:
    """One contender at one setting. Its command prints JSON."""

    contender: str
    setting: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)  # GB/s
    fallbacks: set[str] = field(default_factory=set)

    @property
    def waits(self) -> bool:
        return "--wait" in self.command


def limits(checkpoint: Checkpoint, device: str, cold: bool) -> list[Entry]:
    mode, cores = "direct" if cold else "buffered", report.cores()
    reads = [
        Entry(
            READS,
            f"{mode}, {threads} threads",
            ["read_probe", str(checkpoint.path), mode, str(threads), "--digest"],
        )
        for threads in ((4, 8, 32) if cold else (cores, 2 * cores))
    ]
    if device == "cpu" or cold:
        return reads
    return [Entry(COPIES, "64 MiB each", ["copy_probe", device, str(checkpoint.tensor_bytes)])]


def library(
    contender: str,
    setting: str,
    way: str,
    checkpoint: Checkpoint,
    device: str,
    env: dict[str, str] | None = None,
    **options: object,
) -> Entry:
    """`way` is a function of ways.py, which gets the options."""
    runner = [sys.executable, "-m", "bench.race.runner", way, str(checkpoint.path), device]
    return Entry(contender, setting, [*runner, json.dumps(options), "--wait"], env or {})


def entries(checkpoint: Checkpoint, device: str, cold: bool) -> list[Entry]:
    """`device` is "cpu" or "cuda:0"."""
    path, cores = str(checkpoint.path), report.cores()
    found = [
        Entry(
            COMMAND,
            "defaults",
            ["weightlift", "load", path, "--devices", device, "--json", "--digest"],
        ),
        *limits(checkpoint, device, cold),
    ]

    def add(
        contender: str, setting: str, way: str, env: dict[str, str] | None = None, **options: object
    ) -> None:
        found.append(library(contender, setting, way, checkpoint, device, env, **options))

    add(PYTHON, "defaults", "weightlift")
    for backend in ("mmap", "pread"):
        add("safetensors", backend, "safetensors", backend=backend)
    # By default it reads a file as one block, and so on one thread.
    for threads, direct in ((16, False), (16, True) if cold else (min(cores, 8), False)):
        add(
            "fastsafetensors",
            f"{'direct' if direct else 'buffered'}, {threads} threads, 64 MiB blocks",
            "fastsafetensors",
            {"FASTSAFETENSORS_ODIRECT": str(int(direct))},
            threads=threads,
            block_bytes=64 * MIB,
        )
    add("Run:ai Model Streamer", "defaults", "streamer")
    for strategy in ("io_uring_direct" if cold else "io_uring_buffered", "sync_buffered"):
        add("Run:ai Model Streamer", strategy, "streamer", {"RUNAI_STREAMER_FS_STRATEGY": strategy})
    for threads in (1, max(cores, 4)):
        add("torch's checkpoint reader", f"{threads} threads", "torch_reader", threads=threads)
    # JAX would take most of the GPU while the others still need it.
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25"}
    add("Orbax", "defaults", "orbax", share)
    add("Orbax", "16 MiB chunks", "orbax", share, chunk=16 * MIB, in_flight=cores * 64 * MIB)
    if device == "cpu":
        add(HUGE_TORCH, "mmap", "safetensors", {"THP_MEM_ALLOC_ENABLE": "1"}, backend="mmap")
    else:
        for backend in ("URING", "AIO") if cold else ("URING_BUFFERED", "MMAP"):
            add("InstantTensor", backend, "instanttensor", {"INSTANTTENSOR_BACKEND": backend})
    return found
