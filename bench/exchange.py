"""What an exchange costs where storage costs nothing: cached files, and ranks on one machine."""

import itertools
import random
import statistics

from bench import checkpoints, free_memory, page_cache, report
from bench.checkpoints import Checkpoint
from bench.process import Finished, measure
from bench.settings import Settings

TARGET, RUNS_A_ROUND = 1.5, 3
STRATEGIES = ["local", "exchange"]


def load(checkpoint: Checkpoint, ranks: int, layout: str, strategy: str, *flags: str) -> Finished:
    page_cache.fill(checkpoint.path)
    free_memory.warm(checkpoint.tensor_bytes * (1 + (ranks if layout == "replicate" else 1)))
    command = ["mpirun", "-np", str(ranks), "--bind-to", "none", "weightlift", "load"]
    options = ["--devices=cpu", f"--layout={layout}", f"--strategy={strategy}", "--json", *flags]
    return measure([*command, str(checkpoint.path), *options])


def race(checkpoint: Checkpoint, ranks: int, layout: str, rounds: int) -> list[str]:
    local, exchanged = (load(checkpoint, ranks, layout, one, "--digest") for one in STRATEGIES)
    if local.output["shards"] != exchanged.output["shards"]:
        raise RuntimeError("the two strategies loaded different bytes")
    runs: dict[str, list[Finished]] = {strategy: [] for strategy in STRATEGIES}
    turns = STRATEGIES * rounds * RUNS_A_ROUND
    random.Random(0).shuffle(turns)
    for strategy in turns:
        runs[strategy].append(load(checkpoint, ranks, layout, strategy))
    seconds = [statistics.median(run.output["seconds"] for run in own) for own in runs.values()]
    cpu = [statistics.median(run.cpu_seconds for run in own) for own in runs.values()]
    sent = sum(int(host["sent_bytes"]) for host in runs["exchange"][0].output["hosts"])
    return [
        *(f"{wall:.3f} ({busy:.2f})" for wall, busy in zip(seconds, cpu, strict=True)),
        f"{sent / checkpoint.tensor_bytes:.2f}",
        report.at_most(seconds[1] / seconds[0], TARGET),
    ]


def run(settings: Settings) -> None:
    shapes = checkpoints.experts(20 if settings.small else 640, [768, 2048])
    checkpoint = checkpoints.generate(settings.folder, shapes)
    print(
        f"{checkpoint.tensor_bytes / 1e9:.2f} GB in tensors of 3 MiB, cached, under mpirun. The "
        f"report's seconds, and in brackets the CPU-seconds of the whole command; medians of "
        f"{settings.rounds * RUNS_A_ROUND}.\n"
    )
    header = ["ranks", "layout", *STRATEGIES, "sent / size", f"exchange / local ({TARGET})"]
    print(report.table(header, []), flush=True)
    for ranks, layout in itertools.product((2, 4), ("replicate", "fsdp")):
        report.print_row([str(ranks), layout, *race(checkpoint, ranks, layout, settings.rounds)])
