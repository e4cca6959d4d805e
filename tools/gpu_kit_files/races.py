"""Holds the race on the first GPU, from the page cache and from the disk."""

import os
from importlib import metadata, util
from pathlib import Path

from bench import race, report
from bench.checkpoints import Checkpoint
from bench.process import measure
from bench.race import field
from bench.race.field import COMMAND, PEERS, PYTHON, Entry
from bench.race.timed import TimedRace
from tools.gpu_kit_files import models
from tools.gpu_kit_files.context import NOT_RUN, Context, NotRunError, read_results

DEVICE = "cuda:0"
# The cold file is what the disk can write in this part of the step's time. Reading is seldom
# slower than writing, so every contender should then get a turn.
COLD_PART = 1 / 30


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def offer_cuda_runtime(context: Context, entries: list[Entry]) -> None:
    """fastsafetensors opens libcudart.so, a name that torch's copy of that library lacks."""
    torch = util.find_spec("torch")
    if torch is None or torch.origin is None:
        return
    if runtime := next(Path(torch.origin).parents[1].glob("nvidia/*/lib/libcudart.so.*"), None):
        folder = context.folder / f"{context.step}-runtime"
        folder.mkdir()
        (folder / "libcudart.so").symlink_to(runtime)
        search = ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        for entry in entries:
            if entry.contender == "fastsafetensors":
                entry.env = entry.env | {"LD_LIBRARY_PATH": search}


def contenders(context: Context, checkpoint: Checkpoint, cold: bool) -> list[Entry]:
    entries = field.entries(checkpoint, DEVICE, cold)
    offer_cuda_runtime(context, entries)
    if context.rehearse:
        print("No framework can run on the stand-in driver, so these load onto the CPU.")
        on_cpu = [e for e in field.entries(checkpoint, "cpu", cold) if e.waits]
        for entry in on_cpu:
            entry.env = entry.env | {"LD_LIBRARY_PATH": ""}
        entries = [entry for entry in entries if not entry.waits] + on_cpu
    if any(e["step"] == "torch" and e.get("outcome") == NOT_RUN for e in context.saved()):
        context.announce(f"{context.step}: without torch, only the command is in the race.")
        return [entry for entry in entries if not entry.waits]
    wanted = {PYTHON: "torch"} | (PEERS if context.peers else {})
    versions = {name: version_of(distribution) for name, distribution in wanted.items()}
    if absent := [name for name, version in versions.items() if version is None]:
        context.announce(f"{context.step}: python3 lacks the packages for {', '.join(absent)}.")
    context.save(versions=versions)
    print(", ".join(f"{wanted[name]} {version}" for name, version in versions.items() if version))
    return [entry for entry in entries if not entry.waits or versions.get(entry.contender)]


def hold(context: Context, checkpoint: Checkpoint, state: str) -> None:
    """RuntimeError if a run of ours fails, but only after the others' results are out."""
    entries = contenders(context, checkpoint, state == "cold")
    timed = TimedRace(checkpoint, DEVICE, state, entries)
    # Short of the watchdog's, so that a peer that hangs costs only its own result.
    patience = context.patience * 2 / 3
    for entry in timed.run_until(context.deadline, context.rounds, patience):
        rate, size = entry.rates[-1], checkpoint.tensor_bytes
        context.save(contender=entry.contender, setting=entry.setting, rate=rate, bytes=size)

    if timed.entries:
        header = ["file", "contender", "best setting", "GB/s", "range", "runs"]
        runs = {entry.contender: str(len(entry.rates)) for entry in timed.entries}
        table = report.table(header, [[*row, runs[row[1]]] for row in timed.rows()])
        context.announce(f"\n{checkpoint.tensor_bytes / 1e9:.2f} GB onto {DEVICE}:\n\n{table}\n")
    if timed.has_ratios():
        context.announce(report.table(race.ratio_header(DEVICE), timed.ratio_rows()) + "\n")
    for note in sorted(timed.notes):
        context.announce(f"{state}: {note}")
    if timed.failures:
        raise RuntimeError("; ".join(timed.failures))
    if not timed.has_ratios():
        raise NotRunError(f"out of time before both {COMMAND} and the limit had run")


def trace(context: Context, checkpoint: Checkpoint) -> None:
    """One load apart from the race, to show where the time goes."""
    file = context.results / "trace.json"
    load = ["weightlift", "load", str(checkpoint.path), "--devices", DEVICE, "--json"]
    output = measure([*load, "--trace", str(file)]).output
    stages = output["hosts"][0]["stage_seconds"]
    context.announce(
        f"A traced load took {output['seconds']:.3f} s ({file.name}): "
        + ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in stages.items()),
        report=output,
    )


def cached(context: Context) -> None:
    checkpoint = models.llama(context)
    trace(context, checkpoint)
    hold(context, checkpoint, "cached")


def cold(context: Context) -> None:
    models.discard_llama(context)
    tensors = [
        {name: shape}
        for layer in models.llama_layers(context)
        for name, shape in layer.items()
        if "embed_tokens" not in name  # Too large a step for a slow disk.
    ]
    seconds = min(context.seconds_left() * COLD_PART, context.patience / 3)
    checkpoint = models.write(context.folder / "cold", tensors, seconds=seconds, to_disk=True)
    context.save(file_sha256=checkpoint.file_digest)  # Worked out now, while the file is cached.
    hold(context, checkpoint, "cold")


def draw(results: Path, file: Path) -> None:
    """Each contender at its best setting, from the saved runs."""
    from bench.race import chart

    runs: dict[tuple[str, str, str], Entry] = {}
    for run in read_results(results):
        if "contender" in run:
            key = run["step"], run["contender"], run["setting"]
            runs.setdefault(key, Entry(*key[1:], command=[])).rates.append(run["rate"])
    races = {
        state: race.best_settings([entry for key, entry in runs.items() if key[0] == state])
        for state, _, _ in runs
    }
    if races:
        chart.draw(races, file)
