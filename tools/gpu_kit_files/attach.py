"""Attaches to each GPU's resident shards from another process, and checks what it finds there."""

import json
import subprocess
from pathlib import Path
from typing import Any

from tools.gpu_kit_files import digests


def probe(checkpoint: Path, flags: list[str], script: str) -> list[Any]:
    """Runs a shell script under a load. Returns the probes' reports."""
    load = ["weightlift", "load", str(checkpoint), "--devices", "cuda", *flags, "--"]
    load += ["sh", "-c", script]
    result = subprocess.run(load, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(load)} failed:\n{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines() if line != "ok"]


def shards_of(report: Any) -> digests.Shards:
    return {
        (shard["name"], shard["global_device"]): (shard["shape"], shard["sha256"])
        for shard in report["shards"]
    }


def check(title: str, report: Any, expected: digests.Shards) -> None:
    digests.compare(title, shards_of(report), expected)
    print(f"{title}: all {len(expected)} shards are right; attach took {report['seconds']:.3f} s")


def run(folder: Path, uuids: list[str]) -> None:
    """RuntimeError if an attach fails or a shard is wrong, missing or unasked for."""
    checkpoint = folder / "attach"
    tensors = digests.write_checkpoint(checkpoint)
    inverse = bytes(reversed(range(256)))
    inverted = {
        name: digests.Tensor(tensor.dtype, tensor.shape, tensor.data.translate(inverse))
        for name, tensor in tensors.items()
    }

    def expect(source: dict[str, digests.Tensor], gpu: int) -> digests.Shards:
        return {
            (name, gpu): tensor.chunk(0 if tensor.shape else None, gpu, len(uuids))
            for name, tensor in source.items()
        }

    flags = ["--layout", "fsdp", *digests.SMALL_MEMORY]
    for gpu, uuid in enumerate(uuids):
        # As in a container of its own, the reader knows its one GPU as cuda:0.
        (report,) = probe(checkpoint, flags, f"CUDA_VISIBLE_DEVICES={uuid} attach_probe")
        check(f"reader of GPU {gpu}", report, expect(tensors, gpu))

    last = len(uuids) - 1
    own = f"attach_probe --mode own --device cuda:{last}"
    script = f"(echo scribble; echo digest) | {own} --hold && {own}"
    before, after, afresh = probe(checkpoint, flags, script)
    check("owner", before, expect(tensors, last))
    check("owner, after writing", after, expect(inverted, last))
    check("next owner", afresh, expect(tensors, last))
