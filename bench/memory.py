"""Measures the host memory that a load holds beyond the weights, as the kernel counts it."""

import json
from pathlib import Path

from bench import checkpoints, page_cache, report
from bench.process import measure
from bench.settings import Settings

MIB = 1 << 20
DEFAULT_BUDGET, SMALL_BUDGET, ALLOWANCE = 256 * MIB, 16 * MIB, 100 * MIB
COLUMN_SPLIT = {"rules": [{"match": ".*(proj|tokens).*", "split": [{"dim": 1, "axes": ["tp"]}]}]}


def row(title: str, path: Path, flags: list[str], budget: int) -> list[str]:
    command = ["weightlift", "load", str(path), "--json", *flags]
    if budget != DEFAULT_BUDGET:
        command += ["--staging-bytes", str(budget)]
    beyond = []
    for prepare in (page_cache.evict, page_cache.fill):
        prepare(path)
        finished = measure(command)
        devices = finished.output["hosts"][0]["devices"]
        weights = sum(int(device["weight_bytes"]) for device in devices)
        beyond.append(finished.peak_bytes - weights)
    limit = budget + ALLOWANCE
    figures = [f"{size / MIB:.0f}" for size in (weights, budget, *beyond, limit)]
    return [title, *figures, "met" if max(beyond) <= limit else "missed"]


def run(settings: Settings) -> None:
    def generate(shapes: checkpoints.Shapes) -> Path:
        return checkpoints.generate(settings.folder, shapes).path

    shrink, count = (8, 10_000) if settings.small else (1, 100_000)
    full = generate(checkpoints.llama_shapes(shrink=shrink))
    quarter = generate(checkpoints.llama_shapes(shrink=2 * shrink))
    name = "model.layers.{}.mlp.experts.{}.down_proj.weight_scale_inv"
    many = generate({name.format(*divmod(i, 1000)): [32, 64] for i in range(count)})
    rules = settings.folder / "column_split.json"
    rules.write_text(json.dumps(COLUMN_SPLIT))

    whole, strided = ["--devices", "cpu"], ["--devices", "4xcpu", "--layout", str(rules)]
    fsdp = ["--devices", "8xcpu", "--layout", "fsdp"]
    cases = [
        ("Llama at half width", quarter, whole, DEFAULT_BUDGET),
        ("Llama", full, whole, DEFAULT_BUDGET),
        ("Llama, small budget", full, whole, SMALL_BUDGET),
        ("Llama at half width, columns over 4 devices", quarter, strided, DEFAULT_BUDGET),
        ("Llama, columns over 4 devices", full, strided, DEFAULT_BUDGET),
        ("Llama, columns over 4 devices, small budget", full, strided, SMALL_BUDGET),
        (f"{count:,} tensors", many, whole, DEFAULT_BUDGET),
        (f"{count:,} tensors, fsdp over 8 devices, small budget", many, fsdp, SMALL_BUDGET),
        (f"{count:,} tensors, columns over 4 devices, small budget", many, strided, SMALL_BUDGET),
    ]
    rows = []
    for case in cases:
        report.progress(f"memory: {case[0]}")
        rows.append(row(*case))
    print("Peak resident memory less the weights, in MiB. The limit is the budget plus 100.\n")
    print(report.table(["load", "weights", "budget", "cold", "cached", "limit", "target"], rows))
