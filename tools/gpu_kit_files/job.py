"""Runs the main job, with a rank for each GPU, and compares its shards with the CPU's."""

import shlex
import shutil

from bench.process import measure
from tools.gpu_kit_files import digests, models
from tools.gpu_kit_files.context import Context


def run(context: Context) -> None:
    """RuntimeError if a load fails, a rank lacks a GPU of its own, or a shard differs."""
    uuids, folder = context.uuids(), context.folder / "gpt2"
    ranks = len(uuids)
    names = models.gpt2(folder, min(context.layers, models.GPT2_LAYERS)).tensor_digests()
    layout = models.tensor_parallel(ranks, models.GPT2_CONFIG["n_head"])
    flags = [*layout, "--dtype", "bf16", "--digest"]
    load = ["weightlift", "load", str(folder), "--devices"]
    expected = measure([*load, f"{ranks}xcpu", *flags, "--json"]).output
    command = ["mpirun", "-np", str(ranks), *load, "cuda", *flags]
    print(shlex.join(command))
    report = measure([*command, "--json"]).output
    shutil.rmtree(folder)

    taken = [[device["uuid"] for device in host["devices"]] for host in report["hosts"]]
    if taken != [[uuid] for uuid in uuids]:
        raise RuntimeError(f"the ranks took the GPUs {taken}")
    shards = digests.shards_of(report)
    if len(shards) != ranks * len(names) or any(s["dtype"] != "BF16" for s in report["shards"]):
        raise RuntimeError(f"not every GPU has a shard in BF16 of all {len(names)} tensors")
    digests.compare("the main job", shards, digests.shards_of(expected))
    context.announce(
        f"The main job under the kit's own mpirun -np {ranks}, on the mesh {report['mesh']}: all "
        f"{len(shards)} shards equal the CPU's, and the load took {report['seconds']:.3f} s.",
        ranks=ranks,
        seconds=report["seconds"],
    )
