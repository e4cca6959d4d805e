"""A destination takes any boxes of a stored tensor, each into a strided view, with a cast."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tests.support.torch_ranks import Ranks
from weightlift import _fill, _group
from weightlift._torch_group import OfProcesses
from weightlift.torch import load_into

TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SHAPES = [(), (700,), (96, 130), (96, 130), (5, 40, 33), (600, 520)]


@pytest.fixture(scope="module", params=[0, 1], ids=["aligned", "unaligned"])
def path(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("views") / "model.safetensors"
    generator = torch.Generator().manual_seed(0)
    save_file(
        {
            f"{i} {name}": torch.randn(shape, generator=generator).to(dtype)
            for i, shape in enumerate(SHAPES)
            for name, dtype in TYPES.items()
        },
        path,
    )
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * request.param
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    return path


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(3, tmp_path_factory) as started:
        yield started


def random_view(rng, shape, dtype):
    """Zeros, and a view into them with gaps and its dimensions in any order."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    base = torch.zeros([shape[dim] * steps[dim] + rng.choice([0, 3]) for dim in order], dtype=dtype)

    def view_of(whole):
        turned = whole.permute([list(order).index(dim) for dim in range(len(shape))])
        return turned[tuple(slice(0, n * step, step) for n, step in zip(shape, steps, strict=True))]

    return base, view_of


def fill_random_views(path, seed, strategy="auto"):
    group = OfProcesses(dist.group.WORLD) if dist.is_initialized() else _group.Alone()
    rng = random.Random(f"{seed} {group.rank}")
    shards, pairs = {}, []
    for name, stored in load_file(path).items():
        for _ in range(rng.choice([0, 1, 2, 5])):
            whole = rng.random() < 0.3
            offsets = tuple(0 if whole else rng.randrange(n) for n in stored.shape)
            shape = tuple(
                n if whole else rng.randint(1, n - at)
                for n, at in zip(stored.shape, offsets, strict=True)
            )
            dtype = rng.choice([*TYPES])
            base, view_of = random_view(rng, shape, TYPES[dtype])
            expected, view = base.clone(), view_of(base)
            box = tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))
            view_of(expected).copy_(stored[box])
            shard = _fill.Shard(
                offsets, shape, dtype, view.data_ptr(), view.stride(), rng.randrange(2)
            )
            shards.setdefault(name, []).append(shard)
            pairs.append((name, base, expected))
    source = _fill.Source(path, strategy=strategy, staging_bytes=rng.choice(["64K", "1M", None]))
    report = _fill.fill(group, _fill.scan(group, source), ["cpu:0", "cpu:1"], shards)
    for name, base, expected in pairs:
        assert torch.equal(base, expected), (name, seed)
    return sum(int(host["storage_bytes"]) for host in report["hosts"]) / path.stat().st_size


@pytest.mark.parametrize("seed", range(12))
def test_random_views_are_filled_from_one_read(path, seed):
    assert 0 < fill_random_views(path, seed) < 1.1


@pytest.mark.parametrize("seed", range(8))
def test_random_views_of_several_ranks_through_the_exchange(ranks, path, seed):
    assert all(0 < times < 1.1 for times in ranks.run(fill_random_views, path, seed, "exchange"))


def test_a_tensor_is_whole_both_as_stored_and_cast(path):
    stored = load_file(path)["5 F32"]
    state = {"wide": torch.zeros_like(stored), "half": torch.zeros_like(stored).half()}
    load_into(state, path, strict=False, names=lambda key: "5 F32")
    assert torch.equal(state["wide"], stored)
    assert torch.equal(state["half"], stored.half())


def test_a_view_whose_elements_share_memory_is_refused(path):
    memory, scan = torch.zeros(4), _fill.scan(_group.Alone(), _fill.Source(path))
    shard = _fill.Shard((0,), (4,), "F32", memory.data_ptr(), (0,))
    with pytest.raises(ValueError, match=r"'1 F32'.*strides \[0\]"):
        _fill.fill(_group.Alone(), scan, ["cpu:0"], {"1 F32": [shard]})


def count_steps(path):
    stored = load_file(path)["5 F32"]
    wide, tied = torch.zeros(600, 1040), torch.zeros(96, 130)
    state = {"left": wide[:, :520], "half": torch.zeros(600, 520, dtype=torch.half)}
    state |= {"a": tied, "b": tied[:], "table": torch.empty(3, device="meta")}
    names = {"left": "5 F32", "half": "5 F32", "a": "2 F32", "b": "2 F32", "table": None}
    with mock.patch.object(
        OfProcesses, "all_gather", autospec=True, side_effect=OfProcesses.all_gather
    ) as gather:
        loaded = load_into(
            state, path, dist.group.WORLD, strict=False, names=names, init=lambda _, t: t.zero_()
        )
    assert torch.equal(wide, torch.cat([stored, torch.zeros_like(stored)], 1))
    assert torch.equal(state["half"], stored.half())
    return gather.call_count, len(loaded.reports)


def test_a_groups_load_into_takes_three_collective_steps_and_one_pass(ranks, path):
    assert ranks.run(count_steps, path) == [(3, 1)] * 3
