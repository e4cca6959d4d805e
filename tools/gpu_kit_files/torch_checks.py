"""Compares the tensors that the Python package delivers with the bytes that were stored.

python_package.py calls the functions that take a Task.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

import weightlift
import weightlift.torch
from tools.gpu_kit_files import digests
from tools.gpu_kit_files.python_package import Task
from weightlift import _torch_group

DTYPES = {"U8": torch.uint8, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
STORED = digests.generate()
SMALL_STAGING = 4 << 20
STAGING_IDLE_SECONDS = 5


def devices_of(task: Task) -> list[torch.device]:
    if task.kind == "cpu":
        return [torch.device("cpu")]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def check(title: str, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
    actual = {}
    for name, tensor in tensors.items():
        if tensor.device != device or tensor.dtype != DTYPES[STORED[name].dtype]:
            raise RuntimeError(f"{title}: {name} arrived as {tensor.dtype} on {tensor.device}")
        # Through a copy on the device, which torch must be able to make.
        copy = tensor.clone(memory_format=torch.contiguous_format).cpu()
        data = ctypes.string_at(copy.data_ptr(), copy.numel() * copy.element_size())
        actual[name, device.index or 0] = (list(tensor.shape), hashlib.sha256(data).hexdigest())
    expected = {(name, device.index or 0): one.chunk(None, 0, 1) for name, one in STORED.items()}
    digests.compare(title, actual, expected)
    print(f"{title} on {device}: all {len(expected)} tensors are right")


def blanks(device: torch.device) -> dict[str, torch.Tensor]:
    return {
        name: torch.zeros(tensor.shape, dtype=DTYPES[tensor.dtype], device=device)
        for name, tensor in STORED.items()
    }


def check_load_into(checkpoint: Path, device: torch.device) -> None:
    """Behind writes that are still queued, which would spoil a load that did not wait for them."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        tensors = blanks(device)
        tensors["matrix.tall"] = tensors["matrix.tall"].t().contiguous().t()
        addresses = [tensor.data_ptr() for tensor in tensors.values()]
        if device.type == "cuda":
            torch.cuda._sleep(2_000_000_000)  # Clock cycles.
        for tensor in tensors.values():
            tensor.fill_(1)
        weightlift.torch.load_into(tensors, checkpoint)
        if addresses != [tensor.data_ptr() for tensor in tensors.values()]:
            raise RuntimeError("load_into replaced a tensor's storage")
        check("load_into", tensors, device)


def check_load_with(checkpoint: Path, device: torch.device) -> None:
    """Halves of each tensor by `copy_`, behind queued writes; then tensors that are kept."""

    def by_halves(weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        for name, weight in weights:
            pairs = [(tensors[name], weight)]
            if weight.ndim:
                pairs = list(zip(*(one.chunk(2, -1) for one in pairs[0]), strict=True))
            for into, part in pairs:
                into.copy_(part)

    tensors = blanks(device)
    tensors["matrix.tall"] = tensors["matrix.tall"].t().contiguous().t()
    if device.type == "cuda":
        torch.cuda._sleep(2_000_000_000)
    for tensor in tensors.values():
        tensor.fill_(1)
    weightlift.torch.load_with(by_halves, checkpoint)
    check("load_with", tensors, device)
    kept = weightlift.torch.load_with(lambda all_: {k: v.to(device) for k, v in all_}, checkpoint)
    check("load_with, kept", kept, device)


def queue_a_delay(device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(1_000_000_000)


def check_save(checkpoint: Path, device: torch.device) -> None:
    """Of a strided tensor too, behind queued writes. Without waiting, the tensors then change."""
    values = weightlift.load(checkpoint, device=str(device))
    for wait in True, False:
        tensors, folder = blanks(device), f"{checkpoint}.saved"
        tensors["matrix.tall"] = tensors["matrix.tall"].t().contiguous().t()
        queue_a_delay(device)
        for name, tensor in tensors.items():
            tensor.copy_(values[name])
        if wait:
            weightlift.torch.save(tensors, folder, overwrite=True, staging_bytes=SMALL_STAGING)
        else:
            saving = weightlift.torch.save(tensors, folder, overwrite=True, wait=False)
            for tensor in tensors.values():
                tensor.fill_(1)
            saving.result()
        check(
            "save" if wait else "save without waiting",
            weightlift.load(folder, device=str(device)),
            device,
        )


def check_update(checkpoint: Path, device: torch.device) -> None:
    """Two versions, the second behind queued writes, into tensors that have writes queued too."""
    values, trainer, replica = (
        weightlift.load(checkpoint, device=str(device)),
        blanks(device),
        blanks(device),
    )
    os.environ["WEIGHTLIFT_IFNAME"] = "lo"
    with (
        weightlift.torch.Publisher() as publisher,
        weightlift.torch.Subscriber(publisher.address) as subscriber,
    ):
        publisher.publish(trainer)
        subscriber.update(replica)
        queue_a_delay(device)
        for name, tensor in trainer.items():
            tensor.copy_(values[name])
        publisher.publish(trainer)
        subscriber.stage(replica)
        queue_a_delay(device)
        for tensor in replica.values():
            tensor.fill_(1)
        subscriber.commit()
    check("update", replica, device)


def check_from_pretrained(folder: Path, device: torch.device) -> None:
    """A mixture of experts, which are stored one by one and stacked on the way."""
    if importlib.util.find_spec("transformers") is None:
        print("from_pretrained is not checked: transformers is not installed")
        return
    import transformers

    kind = transformers.Qwen3MoeForCausalLM
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
    kind(kind.config_class(vocab_size=512, num_experts=8, **sizes)).save_pretrained(folder)
    expected = kind.from_pretrained(folder, dtype=torch.bfloat16).to(device).state_dict()
    place: dict[str, Any] = {"device_map": str(device)} if device.type == "cuda" else {}
    model = weightlift.torch.from_pretrained(kind, folder, dtype=torch.bfloat16, **place)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    print(f"from_pretrained on {device}: all {len(expected)} tensors are right")


def check_fsdp(checkpoint: Path, device: torch.device) -> None:
    """A meta model under FSDP2, in a group of one that uses NCCL on a GPU."""
    from torch.distributed.fsdp import fully_shard

    store = torch.distributed.FileStore(f"{checkpoint}.store", 1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    with torch.device("meta"):
        model = torch.nn.Linear(*reversed(STORED["matrix.large"].shape), bias=False).float()
    fully_shard(model, mesh=torch.distributed.init_device_mesh(device.type, (1,)))
    group = torch.distributed.group.WORLD
    names = {"weight": "matrix.large"}
    weightlift.torch.load_into(model, checkpoint, group, names=names, strict=False)
    loaded = model.weight.full_tensor()
    weightlift.torch.save(model, f"{checkpoint}.fsdp", group, overwrite=True)
    saved = weightlift.load(f"{checkpoint}.fsdp", device=str(device))["weight"]
    torch.testing.assert_close(saved, loaded, rtol=0, atol=0, equal_nan=True)
    torch.distributed.destroy_process_group()
    stored = torch.frombuffer(bytearray(STORED["matrix.large"].data), dtype=torch.bfloat16)
    expected = stored.to(device).float().view_as(loaded)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, equal_nan=True)
    print(f"load_into FSDP2 under {backend} on {device}: the cast weight is right")


def check_capture_after_load(checkpoint: Path, device: torch.device) -> None:
    """The load's staging is unpinned by a thread of ours, which must not spoil the capture."""
    weightlift.load(checkpoint, device=str(device))
    with torch.cuda.device(device):
        count, graph = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count.add_(1)
            time.sleep(STAGING_IDLE_SECONDS + 1)
        graph.replay()
    if count.item() != 1:
        raise RuntimeError(f"a graph that adds 1 gave {count.item()}")
    print(f"a graph that was captured on {device} while staging was unpinned runs")


def check_calls(task: Task) -> None:
    checkpoint, devices = task.checkpoint, devices_of(task)
    for device in devices:
        check("load", weightlift.load(checkpoint, device=str(device)), device)
        stream = weightlift.stream(checkpoint, device=str(device), staging_bytes=SMALL_STAGING)
        check("stream", dict(stream), device)
        check_load_into(checkpoint, device)
        check_load_with(checkpoint, device)
        check_save(checkpoint, device)
        check_update(checkpoint, device)
    names = [str(device) for device in devices]
    replicas = dict(weightlift.stream(checkpoint, device=names, staging_bytes=SMALL_STAGING))
    for index, device in enumerate(devices):
        check("stream to all", {name: each[index] for name, each in replicas.items()}, device)
    check("attach", weightlift.attach(), devices[0])
    check_fsdp(checkpoint, devices[0])
    check_from_pretrained(Path(f"{checkpoint}.model"), devices[0])
    if devices[0].type == "cuda":
        check_capture_after_load(checkpoint, devices[0])


def receive(tensors: dict[str, torch.Tensor], device: torch.device) -> None:
    check("load, seen by another process", tensors, device)
    tensors["odd"].bitwise_not_()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    tensors.clear()  # Tells the sender that they are no longer in use.


def check_ipc(task: Task) -> None:
    """torch.multiprocessing shares CUDA tensors by CUDA IPC, as vLLM's weight transfer does."""
    device = devices_of(task)[0]
    tensors = weightlift.load(task.checkpoint, device=str(device))
    spawn = torch.multiprocessing.get_context("spawn")
    child = spawn.Process(target=receive, args=(tensors, device))
    child.start()
    child.join()
    if child.exitcode != 0:
        raise RuntimeError(f"the receiving process ended with status {child.exitcode}")
    # The bytes are right again only if the child's write reached this memory, and no other.
    tensors["odd"].bitwise_not_()
    check("load, after undoing that process's write", tensors, device)


def check_cross_gpu(task: Task) -> None:
    """A copy that casts is a kernel, which touches both GPUs' memory if they are peers."""
    here, there = (devices_of(task) * 2)[:2]
    if task.kind == "cuda":
        reaches = torch.cuda.can_device_access_peer(there.index, here.index)
        print(f"{there} {'can' if reaches else 'cannot'} reach the memory of {here} directly")
    shape = STORED["matrix.large"].shape
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = values.bfloat16()
    sources = {
        "attach": weightlift.attach(device=f"{task.kind}:0", mode="own"),
        "load": weightlift.load(task.checkpoint, device=str(here)),
        "stream": dict(weightlift.stream(task.checkpoint, device=str(here))),
    }
    for call, tensors in sources.items():
        ours = tensors["matrix.large"]
        ours.copy_(values.to(there))
        back = torch.zeros(shape, device=there).copy_(ours)
        if not (torch.equal(ours.cpu(), expected) and torch.equal(back.cpu(), expected.float())):
            raise RuntimeError(f"{call}: the values that came from {there} are wrong")
        print(f"{call} on {here}: copies with a cast from and to {there} are right")


def join_pair(task: Task, backend: str) -> torch.device:
    """Makes a group of two ranks, on two GPUs or both on the only one."""
    device = (devices_of(task) * 2)[task.rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = torch.distributed.FileStore(f"{task.checkpoint}.store", 2)
    torch.distributed.init_process_group(backend, store=store, rank=task.rank, world_size=2)
    return device


def check_exchange(task: Task) -> None:
    exchange(task.checkpoint, join_pair(task, "gloo"), task.rank)


def check_nccl(task: Task) -> None:
    backend = "nccl" if task.kind == "cuda" else "gloo"
    device = join_pair(task, backend)
    group = _torch_group.OfProcesses(torch.distributed.group.WORLD)
    for messages in ([b"", b"short"], [bytes(range(256)) * 400, b""]):
        if group.all_gather(messages[task.rank]) != messages:
            raise RuntimeError(f"the messages gathered under {backend} are wrong")
    print(f"rank {task.rank}: the messages gathered under {backend} are right")
    exchange(task.checkpoint, device, task.rank)


def exchange(checkpoint: Path, device: torch.device, rank: int) -> None:
    tensors = blanks(device)
    report = weightlift.torch.load_into(
        tensors,
        checkpoint,
        torch.distributed.group.WORLD,
        strategy="exchange",
        staging_bytes=SMALL_STAGING,
    ).report
    torch.distributed.destroy_process_group()
    sent = [int(host["sent_bytes"]) for host in report["hosts"]]
    if report["strategy"] != "exchange" or not any(sent):
        raise RuntimeError(f"nothing was exchanged: {report}")
    check(f"rank {rank}, which sent {sent[rank]} bytes,", tensors, device)
