"""weightlift.torch.save on 4 gloo ranks."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.support.saved import assert_same, names_in, read
from tests.support.torch_net import assert_holds, mesh_of, save_net, sharded
from tests.support.torch_ranks import Ranks
from weightlift.torch import load_into, save


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory, [__name__]) as started:
        yield started


def load_and_save(layout, path, folder, wait):
    load_into(net := sharded(layout), path, dist.group.WORLD)
    result = save(net, folder, dist.group.WORLD, max_shard_size=200, wait=wait)
    if not wait:
        dist.barrier()  # The group is free meanwhile.
        with torch.no_grad():
            for parameter in net.parameters():
                parameter.zero_()
        result = result.result()
    load_into(again := sharded("fsdp"), folder, dist.group.WORLD)
    assert_holds(again.state_dict(), path)
    return result


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp", "fsdp+tp"])
def test_each_sharding_gives_the_whole_tensors(ranks, tmp_path, layout, wait):
    from safetensors.torch import load_file

    path = save_net(tmp_path)
    first, *others = ranks.run(load_and_save, layout, path, tmp_path / "out", wait)
    assert_same(read(tmp_path / "out"), load_file(path))
    assert all(other == first for other in others)
    assert {file["writer"] for file in first["files"]} == {0, 1, 2, 3}


def random_state(seed):
    """The same whole tensors on every rank, and each one's mesh and placements."""
    rng, whole, placed = random.Random(seed), {}, {}
    torch.manual_seed(seed)
    for name in map(str, range(12)):
        shape = [rng.choice([1, 2, 3, 5, 8, 33, 130]) for _ in range(rng.randrange(4))]
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8])
        whole[name] = (torch.rand(shape) * 200).to(dtype)
        sizes = rng.choice([(4,), (2, 2), (1, 4)])
        placed[name] = (
            sizes,
            [rng.choice([Replicate(), *map(Shard, range(len(shape)))]) for _ in sizes],
        )
    return whole, placed


def save_random(seed, folder):
    whole, placed = random_state(seed)
    state = {}
    for name, (sizes, placements) in placed.items():
        if int(name) % 5:
            state[name] = distribute_tensor(
                whole[name], mesh_of(*sizes), placements, src_data_rank=None
            )
        elif dist.get_rank() in (seed % 4, 3):  # As on some stages of a pipeline.
            state[name] = whole[name]
    options = {
        "max_shard_size": [100, "1MB", "5GB"][seed % 3],
        "staging_bytes": ["256K", "4M"][seed % 2],
    }
    save(state, folder, dist.group.WORLD, dtype="f16" if seed % 4 == 0 else None, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_meshes(ranks, tmp_path, seed):
    ranks.run(save_random, seed, tmp_path)
    found, (whole, _) = read(tmp_path), random_state(seed)
    if seed % 4 == 0:
        assert torch.float16 in {one.dtype for one in found.values()}
        whole = {name: one.to(found[name].dtype) for name, one in whole.items()}
    assert_same(found, whole)


def error_of(case, folder):
    rank, mesh = dist.get_rank(), mesh_of(4)
    shard = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    state = {
        "values differ": {"a": torch.full((9,), float(rank == 2))},
        "shapes differ": {"a": torch.ones(1 + rank // 3)},
        "steps differ": {"a": shard, "step": rank},
        "a shard is left out": {"a": shard} if rank != 1 else {},
        "partial": {"a": DTensor.from_local(torch.ones(2), mesh, [Partial()])},
        "one rank is wrong": {
            "a": shard,
            "b": torch.ones(1, device="meta" if rank == 2 else "cpu"),
        },
        "overflow": {
            "a": DTensor.from_local(torch.full((2,), 1e6 * (rank == 3)), mesh, [Shard(0)])
        },
    }.get(case, {"a": shard})
    try:
        save(state, folder, None if case == "no group" else dist.group.WORLD, dtype="f16")
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    ("case", "mention"),
    [
        ("values differ", "'a': ranks 0 and 2 hold other values"),
        ("shapes differ", "F32 [1] on rank 0, but F32 [2] on rank 3"),
        ("steps differ", "'step#json': ranks 0 and 1"),
        ("a shard is left out", "leave a gap"),
        ("no group", "in the group"),
        ("partial", "Partial"),
        ("one rank is wrong", "meta tensor"),
        ("overflow", "infinite"),
    ],
)
def test_an_error_is_raised_on_every_rank_and_leaves_nothing(ranks, tmp_path, case, mention):
    errors = ranks.run(error_of, case, tmp_path)
    assert all(mention in str(error) for error in errors), errors
    assert not names_in(tmp_path)


def save_batch_norm(folder):
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean += dist.get_rank() + 1
    save(
        {"norm": norm, f"seed.{dist.get_rank()}": dist.get_rank()},
        folder,
        dist.group.WORLD,
        max_shard_size=1,
    )
    state = {f"seed.{dist.get_rank()}": None}
    load_into(state, folder, dist.group.WORLD, strict=False)
    return state


def test_buffers_are_rank_0s_and_each_rank_may_have_keys_of_its_own(ranks, tmp_path):
    assert ranks.run(save_batch_norm, tmp_path) == [{f"seed.{rank}": rank} for rank in range(4)]
    assert read(tmp_path)["norm.running_mean"].tolist() == [1, 1]


def save_from_own_disks(folder):
    """To ranks 2 and 3 the path means another folder, as on a machine with a disk of its own."""
    os.chdir(folder / str(dist.get_rank() // 2))
    mesh = mesh_of(4)
    state = {str(i): distribute_tensor(torch.arange(64.0) + i, mesh, [Shard(0)]) for i in range(6)}
    report = save(state, "out", dist.group.WORLD, max_shard_size=1)
    os.chdir("/")
    return [file["writer"] for file in report["files"]]


def test_only_ranks_that_see_the_folder_write(ranks, tmp_path):
    for name in "01":
        (tmp_path / name).mkdir()
    assert sorted(ranks.run(save_from_own_disks, tmp_path)[3]) == [0, 0, 0, 1, 1, 1]
    assert_same(read(tmp_path / "0/out"), {str(i): torch.arange(64.0) + i for i in range(6)})
    assert not names_in(tmp_path / "1")


def save_to_s3(path, address, env):
    os.environ |= env
    load_into(net := sharded("fsdp"), path, dist.group.WORLD)
    report = save(net, address, dist.group.WORLD, max_shard_size=200)
    load_into(again := sharded("tp"), address, dist.group.WORLD)
    assert_holds(again.state_dict(), path)
    return {file["writer"] for file in report["files"]}


def test_every_rank_uploads(ranks, s3, tmp_path):
    address = f"s3://{s3.BUCKET}/ranks"
    assert ranks.run(save_to_s3, save_net(tmp_path), address, s3.env)[0] == {0, 1, 2, 3}
