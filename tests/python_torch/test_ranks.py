"""load_into on 4 gloo ranks. Each test's function runs on all of them."""

import functools
import itertools
import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from tests.support import checkpoints
from tests.support.command import total
from tests.support.torch_net import (
    Net,
    assert_holds,
    mesh_of,
    save_net,
    save_q_and_k,
    sharded,
    without_head,
)
from tests.support.torch_ranks import Ranks
from weightlift._torch_group import OfProcesses
from weightlift.torch import load_into

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory, [__name__]) as started:
        yield started


@pytest.fixture
def path(tmp_path):
    return save_net(tmp_path)


@functools.cache
def pair_of(*members):
    return dist.new_group(list(members), sort_ranks=False)


def load_and_train(path, layout, device):
    net, oracle = sharded(layout, device), Net()
    oracle.load_state_dict(load_file(path), strict=False)
    optimisers = [torch.optim.SGD(one.parameters(), 0.1, foreach=False) for one in (net, oracle)]
    tokens = torch.arange(13)
    for _ in range(2):  # The second load finds a model that has been used.
        assert load_into(net, path, dist.group.WORLD) == ([], [])
        assert_holds(net.state_dict(), path)
        assert net.head.weight is net.embed.weight
        oracle.load_state_dict(load_file(path), strict=False)
        for one, optimiser in zip((net, oracle), optimisers, strict=True):
            one(tokens).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        torch.testing.assert_close(net(tokens), oracle(tokens))


@pytest.mark.parametrize(
    ("layout", "device"),
    [("fsdp", "meta"), ("fsdp", "cpu"), ("tp", "meta"), ("fsdp+tp", "meta"), ("hsdp", "meta")],
)
def test_a_sharded_model_loads_and_trains(ranks, path, layout, device):
    ranks.run(load_and_train, path, layout, device)


def load_with_both_tied_names(equal, different):
    net = sharded("fsdp")
    with pytest.raises(RuntimeError, match=r'"embed.weight" and "head.weight": they are tied'):
        load_into(net, different, dist.group.WORLD)
    assert all(parameter.is_meta for parameter in net.parameters())
    load_into(net, equal, dist.group.WORLD)
    assert_holds(net.state_dict(), equal)


def test_tied_copies_that_differ_in_one_ranks_shard_are_refused_on_all(ranks, path, tmp_path):
    state = load_file(path)
    state["head.weight"] = state["embed.weight"].clone()
    save_file(state, tmp_path / "equal")
    state["head.weight"][9, 0] += 1
    save_file(state, tmp_path / "different")
    ranks.run(load_with_both_tied_names, tmp_path / "equal", tmp_path / "different")


def load_through_hooks(path, renamed):
    def rename(module, state, *_):
        state["up.weight"] = state.pop("old")

    def double(module, state, *_):
        state["up.weight"] = 2 * state["up.weight"]

    net = sharded("fsdp+tp")
    net.register_load_state_dict_pre_hook(rename)
    for _ in range(2):  # The second load finds a model that has been used.
        assert load_into(net, renamed, dist.group.WORLD) == ([], [])
        assert_holds(net.state_dict(), path)
        net(torch.arange(13))
    if dist.get_rank() == 2:
        net.up.register_load_state_dict_pre_hook(double)
    with pytest.raises(RuntimeError, match=r'the module "up" \(Linear\): a load hook uses'):
        load_into(net, renamed, dist.group.WORLD)


def test_the_hooks_of_a_sharded_model(ranks, path, tmp_path):
    state = load_file(path)
    state["old"] = state.pop("up.weight")
    save_file(state, tmp_path / "renamed")
    ranks.run(load_through_hooks, path, tmp_path / "renamed")


def load_with_a_transposing_hook_on_rank_one(path):
    def transpose(own, state, *_):
        state["weight"] = state["weight"].t()

    layer, stored = torch.nn.Linear(80, 80, bias=False), load_file(path)["weight"]
    if hooked := dist.get_rank() == 1:
        layer.register_load_state_dict_pre_hook(transpose)
    assert load_into(layer, path, dist.group.WORLD) == ([], [])
    assert torch.equal(layer.weight, stored.t() if hooked else stored)


def test_a_hook_that_needs_values_on_just_one_rank(ranks, tmp_path):
    save_file({"weight": torch.rand(80, 80)}, tmp_path / "f")
    ranks.run(load_with_a_transposing_hook_on_rank_one, tmp_path / "f")


def load_every_placement(path):
    mesh, state, expected, names = mesh_of(2, 2), {}, {}, {}
    plain = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)
    strided = [(_StridedShard(dim, split_factor=2), Shard(dim)) for dim in (0, 1)]
    for placements in [*plain, *strided]:
        for name, whole in load_file(path).items():
            key = f"{name} {placements}"
            expected[key] = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            local = torch.zeros_like(expected[key].to_local())
            state[key] = DTensor.from_local(
                local, mesh, placements, shape=whole.shape, stride=whole.stride()
            )
            names[key] = name
    load_into(state, path, dist.group.WORLD, names=names)
    for key, tensor in state.items():
        assert torch.equal(tensor.to_local(), expected[key].to_local()), key


def test_every_placement_gives_the_shards_that_torch_cuts(ranks, tmp_path):
    shapes = [(8, 4), (1, 3), (5, 7), (10, 2), (0, 3)]
    save_file({str(shape): torch.rand(shape) + 1 for shape in shapes}, tmp_path / "t.safetensors")
    ranks.run(load_every_placement, tmp_path / "t.safetensors")


def load_packed_columns(path):
    whole = load_file(path)["w"]
    expected = whole.view(torch.uint8).chunk(4, dim=1)[dist.get_rank()]
    local = torch.zeros_like(expected).view(whole.dtype)
    load_into({"w": DTensor.from_local(local, mesh_of(4), [Shard(1)])}, path, dist.group.WORLD)
    assert torch.equal(local.view(torch.uint8), expected)


def test_packed_fp4_is_cut_between_bytes(ranks, tmp_path):
    tensors = [checkpoints.Tensor("w", "F4", (3, 24))]
    ranks.run(load_packed_columns, checkpoints.write_file(tmp_path / "w.safetensors", tensors))


def load_plain(path, strategy):
    state = {name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}
    own_path = path.with_name("absent") if dist.get_rank() == 0 and strategy == "auto" else path
    report = load_into(state, own_path, dist.group.WORLD, strategy=strategy).report
    for name, tensor in load_file(path).items():
        assert torch.equal(state[name].view(torch.uint8), tensor.view(torch.uint8)), name
    return total(report, "storage_bytes") / int(report["checkpoint_bytes"])


@pytest.mark.parametrize(("strategy", "times"), [("exchange", 1), ("auto", 1), ("local", 4)])
def test_the_checkpoint_is_read_once_even_if_a_rank_lacks_it(ranks, large_file, strategy, times):
    assert ranks.run(load_plain, large_file, strategy) == [pytest.approx(times, rel=0.02)] * 4


def load_in_stages(path):
    expected = dict(list(load_file(path).items())[dist.get_rank() :: 3][: dist.get_rank()])
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    load_into(state, path, dist.group.WORLD, strict=False)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    return len(state)


def test_ranks_may_want_different_tensors_or_none(ranks, path):
    assert ranks.run(load_in_stages, path) == [0, 1, 1, 1]


def load_without_the_others(path):
    net, pair = sharded("fsdp"), pair_of(3, 1)
    if dist.get_rank() == 2:
        assert len(load_into(net, path).report["hosts"]) == 1
        expected = load_file(path)["up.weight"].chunk(4)[2]
        assert torch.equal(net.up.weight.to_local(), expected)
    if dist.get_rank() in (0, 2):
        with pytest.raises(ValueError, match="not a member"):
            load_into(net, path, pair)
        return
    with torch.device("meta"):
        net = Net()
    fully_shard(net, mesh=DeviceMesh.from_group(pair, "cpu"))
    assert len(load_into(net, path, pair).report["hosts"]) == 2
    assert_holds(net.state_dict(), path)


def test_a_subgroup_or_one_rank_loads_without_the_others(ranks, path):
    ranks.run(load_without_the_others, path)


def resume_on_two(path, folder):
    net, pair = sharded("fsdp"), pair_of(0, 1)
    load_into(net, path, dist.group.WORLD)
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(without_head(net), storage_writer=writer)
    if dist.get_rank() < 2:
        with torch.device("meta"):
            net = Net()
        fully_shard(net, mesh=DeviceMesh.from_group(pair, "cpu"))
        load_into(net, folder, pair)
        assert_holds(net.state_dict(), path)


def test_what_fsdp2_saved_on_four_ranks_loads_on_two(ranks, path, tmp_path):
    ranks.run(resume_on_two, path, tmp_path / "save")
    assert len(checkpoints.files_of(tmp_path / "save")) == 4


def refuse_connection(*_):
    raise ConnectionError("the table's server is down")


def fail_on_rank_two(path, fault):
    net, options, faulty = sharded("fsdp"), {}, dist.get_rank() == 2
    if faulty and fault == "key":
        net.register_buffer("surplus", torch.ones(1))
    if faulty and fault in ("init", "connection"):
        net.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
        options["init"] = refuse_connection if fault == "connection" else lambda *_: 1 / 0
    if faulty and fault == "interface":
        os.environ["WEIGHTLIFT_IFNAME"] = "nonesuch"
    if fault == "reading":
        options["strategy"] = "local"
    own_path = path.with_name("absent") if faulty and fault == "reading" else path
    with pytest.raises(Exception) as raised:  # noqa: PT011
        load_into(net, own_path, dist.group.WORLD, **options)
    os.environ.pop("WEIGHTLIFT_IFNAME", None)
    assert all(parameter.is_meta for parameter in net.parameters())
    load_into(net := sharded("fsdp"), path, dist.group.WORLD)
    assert_holds(net.state_dict(), path)
    return raised.type, str(raised.value)


@pytest.mark.parametrize(
    ("fault", "kind", "mention"),
    [
        ("key", RuntimeError, '"surplus"'),
        ("init", ZeroDivisionError, "division by zero"),
        ("connection", ConnectionError, "server is down"),
        ("interface", ValueError, "nonesuch"),
        ("reading", FileNotFoundError, "undefined"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_all(ranks, path, fault, kind, mention):
    errors = ranks.run(fail_on_rank_two, path, fault)
    assert [(raised, mention in message) for raised, message in errors] == [(kind, True)] * 4
    assert "rank 2" in errors[1][1]


def refuse_placements(path):
    def placed(local, placement):
        shape, stride = torch.Size([12, 5]), (5, 1)
        return DTensor.from_local(local, mesh_of(4), [placement], shape=shape, stride=stride)

    for tensor, reason in [
        (placed(torch.zeros(12, 5), Partial()), "Partial"),
        (placed(torch.zeros(3, 5), _StridedShard(0, split_factor=3)), "not one box"),
        (placed(torch.zeros([6, 0, 3, 3][dist.get_rank()], 5), Shard(0)), "local shard has shape"),
    ]:
        with pytest.raises(RuntimeError, match=f'Cannot load "up.weight": .*{reason}'):
            load_into({"up.weight": tensor}, path, dist.group.WORLD, strict=False)
        assert not tensor.to_local().any()


def test_placements_that_are_not_boxes_are_refused_by_name(ranks, path):
    ranks.run(refuse_placements, path)


def init_sharded(path):
    values = torch.arange(65.0).view(13, 5)
    for init in [
        lambda name, tensor: values,
        lambda name, tensor: distribute_tensor(values, mesh_of(4), [Shard(1)]),
        lambda name, tensor: tensor.copy_(distribute_tensor(values, mesh_of(4), [Shard(0)])),
    ]:
        net, names = sharded("fsdp"), {"embed.weight": None, "head.weight": None}
        load_into(net, path, dist.group.WORLD, strict=False, names=names, init=init)
        assert torch.equal(net.head.weight.full_tensor(), values)


def test_init_fills_dtensors(ranks, path):
    ranks.run(init_sharded, path)


def cast_on_each_rank(path, strategy):
    stored = load_file(path)
    own_type = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16][dist.get_rank()]
    state = {
        "q": distribute_tensor(torch.zeros(256, 512, dtype=torch.half), mesh_of(4), [Shard(1)]),
        "k": torch.zeros(64, 512, dtype=own_type),
    }
    with pytest.raises(ValueError, match="infinite"):
        load_into(state, path, dist.group.WORLD, strategy=strategy)
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_into(state, path, dist.group.WORLD, strategy=strategy, allow_overflow=True)
    assert torch.equal(state["q"].full_tensor(), stored["q"].half())
    assert torch.equal(state["k"], stored["k"].to(own_type))
    return sum("infinite" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("strategy", ["local", "exchange"])
def test_ranks_that_want_a_tensor_in_different_types(ranks, tmp_path, strategy):
    assert ranks.run(cast_on_each_rank, save_q_and_k(tmp_path), strategy) == [1, 0, 0, 0]


def interrupted_between_steps(path):
    gather, calls = OfProcesses.all_gather, itertools.count()

    def outcome(turn):
        def interrupting(self, data):
            if self.rank == turn % 2 and next(calls) == turn // 2:
                signal.raise_signal(signal.SIGINT)
            return gather(self, data)

        with mock.patch.object(OfProcesses, "all_gather", interrupting):
            try:
                load_into(Net(), path, dist.group.WORLD)
            except (KeyboardInterrupt, RuntimeError) as error:
                return type(error).__name__
        return "loaded"

    outcomes = []
    for turn in 0, 3, 2:  # The last is just before rank 0 would start to coordinate.
        calls = itertools.count()
        outcomes.append(outcome(turn))
    return outcomes


def test_ctrl_c_between_steps_reaches_every_rank(ranks, path):
    seen = ranks.run(interrupted_between_steps, path)
    for outcomes, victim in zip(zip(*seen, strict=True), (0, 1, 0), strict=True):
        expected = ["KeyboardInterrupt" if rank == victim else "RuntimeError" for rank in range(4)]
        assert list(outcomes) == expected


def with_a_bad_option_on_rank_0(path):
    strategy = "exchang" if dist.get_rank() == 0 else "auto"
    with pytest.raises(ValueError, match="no strategy") as caught:
        load_into(Net(), path, dist.group.WORLD, strategy=strategy, staging_bytes="1M")
    return str(caught.value)


def test_a_bad_option_is_refused_on_all_before_any_write(ranks, path):
    assert not any("undefined" in text for text in ranks.run(with_a_bad_option_on_rank_0, path))
