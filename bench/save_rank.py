"""One rank of save.py."""

import functools
import mmap
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import weightlift.torch
from bench import ranks, report

PROBE_BLOCK_BYTES = 16 << 20


@functools.cache
def llama(mesh: Any, layers: int, shrink: int) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32_768}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        num_key_value_heads=8,
        **{k: n // shrink for k, n in sizes.items()},
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    for shard in shards_of(model.to_empty(device="cpu")).values():
        shard.view(torch.int64).random_()
    return model


def shards_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to_local() for name, tensor in model.state_dict().items()}


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).numpy())


def is_saved(model: Any, folder: Path) -> bool:
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                rows = file.get_tensor(name).chunk(dist.get_world_size())[dist.get_rank()]
                found[name] = checksum(rows)
    return found == {name: checksum(shard) for name, shard in shards_of(model).items()}


def write_raw(model: Any, folder: Path, flags: int) -> None:
    """As many bytes as this rank holds, from one buffer."""
    size = sum(shard.nbytes for shard in shards_of(model).values())
    block = mmap.mmap(-1, PROBE_BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(1 << 20) * (PROBE_BLOCK_BYTES >> 20))
    file = os.open(folder / str(dist.get_rank()), os.O_WRONLY | os.O_CREAT | flags)
    os.posix_fallocate(file, 0, size)
    for at in range(0, size, PROBE_BLOCK_BYTES):
        os.write(file, memoryview(block)[: (size - at + 4095) // 4096 * 4096])
    os.fsync(file)
    os.close(file)


def sync(folder: Path) -> None:
    dist.barrier()
    for path in folder.glob("*.safetensors") if dist.get_rank() == 0 else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def consolidate(model: Any, folder: Path, threads: int) -> None:
    writer = dcp.HuggingFaceStorageWriter(
        str(folder),
        save_distributed=True,
        enable_consolidation=True,
        thread_count_consolidation=threads,
    )
    dcp.save(model.state_dict(), storage_writer=writer)
    sync(folder)


def gather(model: Any, folder: Path) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        with torch.device("meta"):
            plain = transformers.AutoModelForCausalLM.from_config(model.config)
        plain.should_save_on_this_rank = lambda _: True
        plain.save_pretrained(folder, state_dict=state)
    sync(folder)


WAYS: dict[str, Callable[[Any, Path], Any]] = {
    "save": lambda model, folder: weightlift.torch.save(model, folder, dist.group.WORLD),
    "raw, direct": lambda model, folder: write_raw(model, folder, os.O_DIRECT),
    "raw, buffered": lambda model, folder: write_raw(model, folder, 0),
    "HuggingFaceStorageWriter": lambda model, folder: consolidate(model, folder, report.cores()),
    "gather, save_pretrained": gather,
    "save, wait=False": lambda model, folder: weightlift.torch.save(
        model, folder, dist.group.WORLD, wait=False
    ),
    "clone": lambda model, _: [shard.clone() for shard in shards_of(model).values()],
}


def written_bytes() -> int:
    return int(report.find(r"(?m)^write_bytes: (\d+)", "/proc/self/io"))


def measure(mesh: Any, order: dict[str, Any]) -> dict[str, Any]:
    model, folder, way = (
        llama(mesh, order["layers"], order["shrink"]),
        Path(order["folder"]),
        order["way"],
    )
    idle, written = ranks.memory("VmRSS"), written_bytes()
    ranks.reset_peak_memory()
    dist.barrier()
    start, cpu = time.perf_counter(), time.process_time()
    result = WAYS[way](model, folder)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    if isinstance(result, weightlift.torch.Saving):
        result.result()
    dist.barrier()
    return {
        "seconds": seconds,
        "cpu_seconds": cpu,
        "peak_bytes": ranks.memory("VmHWM") - idle,
        "written_bytes": written_bytes() - written,
        "own_bytes": sum(shard.nbytes for shard in shards_of(model).values()),
        "right": way.startswith(("raw", "clone")) or is_saved(model, folder),
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    ranks.serve(measure)
