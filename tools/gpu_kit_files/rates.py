"""Times the cached loads that are not plain copies: a tp layout, a cast, and a stream."""

import shutil
import statistics
from collections.abc import Callable, Sequence

from bench import page_cache, report
from bench.checkpoints import Checkpoint
from bench.process import measure
from tools.gpu_kit_files import digests, models, python_package
from tools.gpu_kit_files.context import PYTHON, Context

STREAM_TENSOR = [1536, 1024]  # 3 MiB in BF16, like one projection of a small expert.
STREAM_TENSORS, STREAM_GROUP = 1024, 16


def pinned_rate(devices: str, bytes_each: int) -> float:
    copies = measure(["copy_probe", devices, str(bytes_each)]).output
    return float(copies["bytes"] / copies["seconds"] / 1e9)


def time_runs(context: Context, title: str, run: Callable[[], float], limit: float) -> None:
    """Makes one run, and more while there is time. `run` returns GB/s."""
    rates: list[float] = []
    while not rates or (len(rates) < context.rounds and context.seconds_left() > 0):
        rates.append(run())
        context.save(timing=title, rate=rates[-1])
        print(f"{rates[-1]:6.2f} GB/s  {title}")
    rate = statistics.median(rates)
    context.announce(
        f"{title}: {rate:.2f} GB/s ({report.spread(rates)} in {len(rates)} runs), "
        f"{rate / limit:.2f} of pinned copies."
    )


def load(checkpoint: Checkpoint, devices: str, flags: Sequence[str]) -> list[str]:
    folder = str(checkpoint.path.parent)
    return ["weightlift", "load", folder, "--devices", devices, "--json", *flags]


def check(checkpoint: Checkpoint, command: list[str], devices: int, flags: Sequence[str]) -> None:
    """RuntimeError unless `command`, which asks for digests, gives those of a load on the CPU."""
    page_cache.fill(checkpoint.path)
    expected = measure(load(checkpoint, f"{devices}xcpu", [*flags, "--digest"])).output
    print("Loaded it on the CPU.")
    actual = digests.shards_of(measure(command).output)
    digests.compare(" ".join(flags), actual, digests.shards_of(expected))
    print(f"All {len(actual)} shards equal the CPU's.")


def rate_of(command: list[str], first_host_only: bool = False) -> float:
    """In GB/s, by the bytes that the first host's devices got."""
    output = measure(command).output
    host = output["hosts"][0]
    seconds = float((host if first_host_only else output)["seconds"])
    return sum(int(device["weight_bytes"]) for device in host["devices"]) / seconds / 1e9


def tensor_parallel(context: Context) -> None:
    checkpoint, gpus = models.llama(context), context.gpus()
    ways = max(2, gpus)
    flags = models.tensor_parallel(ways, models.LLAMA_HEADS)

    def command(*more: str) -> list[str]:
        if gpus > 1:
            return load(checkpoint, "cuda", [*flags, *more])
        # Alone, one GPU would get whole tensors. So a rank on the CPU takes the other half.
        local = [*flags, "--strategy", "local", *more]
        gpu, cpu = (["-np", "1", *load(checkpoint, kind, local)] for kind in ("cuda", "cpu"))
        return ["mpirun", "--bind-to", "none", *gpu, ":", *cpu]

    check(checkpoint, command("--digest"), ways, flags)
    where = f"over {gpus} GPUs" if gpus > 1 else "onto one GPU, with the other half on the CPU"
    time_runs(
        context,
        f"{' '.join(flags)} {where}",
        lambda: rate_of(command(), first_host_only=gpus == 1),
        pinned_rate("cuda", checkpoint.tensor_bytes // ways),
    )


def cast(context: Context) -> None:
    checkpoint, flags = models.llama(context), ["--dtype", "f16", "--allow-overflow"]
    check(checkpoint, load(checkpoint, "cuda:0", [*flags, "--digest"]), 1, flags)
    time_runs(
        context,
        "a cast from BF16 to F16",
        lambda: rate_of(load(checkpoint, "cuda:0", flags)),
        pinned_rate("cuda:0", checkpoint.tensor_bytes),
    )


def stream(context: Context) -> None:
    models.discard_llama(context)
    count = STREAM_GROUP if context.rehearse else STREAM_TENSORS
    groups = [
        {f"experts.{index}.weight": STREAM_TENSOR for index in range(first, first + STREAM_GROUP)}
        for first in range(0, count, STREAM_GROUP)
    ]
    seconds = min(context.seconds_left() / 4, context.patience / 3)
    checkpoint = models.write(context.folder / "stream", groups, seconds=seconds)
    limit = pinned_rate("cuda:0", checkpoint.tensor_bytes)
    arguments = [context.to_json(), str(checkpoint.path), str(checkpoint.tensor_bytes), str(limit)]
    command = [*PYTHON, "tools.gpu_kit_files.torch_rates", *arguments]
    try:
        python_package.run_together([command], python_package.environment(context))
    finally:
        shutil.rmtree(checkpoint.path.parent)
