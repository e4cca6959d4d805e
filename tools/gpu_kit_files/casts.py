"""Compares loads that cast on the GPUs with the same loads on the CPU."""

import json
import random
import struct
import subprocess
from pathlib import Path

from tools.gpu_kit_files.digests import SMALL_MEMORY, Shards, Tensor, compare, shards_of, write_file

LARGEST_F32 = struct.pack("<I", 0x7F7FFFFF)


def generate() -> dict[str, Tensor]:
    patterns = struct.pack("<65536H", *range(65536))
    # Larger than the scratch memory of a cast, with rows that divide by little.
    singles = LARGEST_F32 + random.Random(0).randbytes(4 * (601 * 1021 - 1))
    return {
        # Leaves the others misaligned in the file.
        "odd": Tensor("U8", [1, 7], bytes(range(7))),
        "every_f16": Tensor("F16", [256, 256], patterns),
        "every_bf16": Tensor("BF16", [256, 256], patterns),
        "singles": Tensor("F32", [601, 1021], singles),
    }


def load(checkpoint: Path, devices: str, flags: list[str], overflows: bool) -> Shards:
    command = ["weightlift", "load", str(checkpoint), "--devices", devices, "--digest", "--json"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    title = " ".join([devices, *flags])
    if overflows:
        if result.returncode != 2 or "infinite" not in result.stderr:
            raise RuntimeError(f"{title}: the overflow was not refused:\n{result.stderr}")
        command.append("--allow-overflow")
        result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{title}: the load failed:\n{result.stderr}")
    if ("infinite" in result.stderr) != overflows:
        problem = "is missing" if overflows else f"is wrong:\n{result.stderr}"
        raise RuntimeError(f"{title}: the warning of overflow {problem}")
    return shards_of(json.loads(result.stdout))


def check(checkpoint: Path, gpus: int, flags: list[str], overflows: bool) -> Shards:
    expected = load(checkpoint, f"{gpus}xcpu", flags, overflows)
    compare(" ".join(flags), load(checkpoint, "cuda", flags, overflows), expected)
    return expected


def run(folder: Path, gpus: int) -> None:
    """RuntimeError if a load fails, a shard differs, or a warning of overflow is wrong."""
    tensors = generate()
    checkpoint, fitting = folder / "casts.safetensors", folder / "fitting.safetensors"
    write_file(checkpoint, tensors)
    rules = folder / "columns.json"
    rule = {"match": ".*", "split": [{"dim": 1, "axes": ["tp"]}]}
    rules.write_text(json.dumps({"rules": [rule]}))
    columns = ["--layout", str(rules), "--mesh", f"tp={gpus}", *SMALL_MEMORY]
    for dtype in ("f32", "f16", "bf16"):
        flags, overflows = ["--dtype", dtype], dtype != "f32"
        whole = check(checkpoint, gpus, [*flags, "--layout", "replicate"], overflows)
        for name, tensor in tensors.items():
            as_stored = whole[name, 0] == tensor.chunk(None, 0, 1)
            if as_stored != (tensor.dtype in ("U8", dtype.upper())):
                raise RuntimeError(f"--dtype {dtype} was misapplied to {name}")
        check(checkpoint, gpus, [*flags, *columns], overflows)
        print(f"--dtype {dtype}: whole and split by columns, all shards equal the CPU's")

    write_file(fitting, {"every_f16": tensors["every_f16"]})
    check(fitting, gpus, ["--dtype", "bf16"], overflows=False)
    print("Finite values that overflow are refused, and stored infinities and NaNs are not.")
    if gpus == 1:
        print("With one GPU no tensor is split, so only the device suite made strided casts.")
