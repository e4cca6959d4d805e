"""Between placements and boxes: those of FSDP2, and to_dtensors on 4 gloo ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

import weightlift
from tests.support import checkpoints
from tests.support.torch_net import assert_holds, mesh_of, save_net, save_q_and_k
from tests.support.torch_ranks import Ranks
from weightlift._torch_placements import box_of
from weightlift.torch import to_dtensors


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory, [__name__]) as started:
        yield started


@pytest.mark.parametrize(
    ("rows", "dp", "tp"), [(50257, 8, 2), (32001, 4, 2), (38, 4, 4), (3, 2, 3)]
)
def test_fsdp2_chunks_each_tensor_parallel_shard(rows, dp, tp):
    def chunk(values, count, index):
        return [*values.chunk(count), *[values[:0]] * count][index]

    placements = [_StridedShard(0, split_factor=tp), Shard(0)]
    for outer, inner in itertools.product(range(dp), range(tp)):
        own = chunk(chunk(torch.arange(rows), tp, inner), dp, outer).tolist()
        [start], [size] = box_of([rows], placements, [dp, tp], [outer, inner])
        assert list(range(start, start + size)) == own


def attach(socket, name):
    return weightlift.attach(name, socket=socket, device=f"cpu:{dist.get_rank()}")


def attach_as_dtensors(socket, path):
    attachment = attach(socket, "net")
    tensors = to_dtensors(attachment, mesh_of(2, 2))
    assert_holds(tensors, path)
    for name, tensor in tensors.items():
        assert tensor.to_local().data_ptr() == attachment[name].data_ptr(), name
    with pytest.raises(
        ValueError, match=r"no placements on a mesh of shape \(4,\) give the shards"
    ):
        to_dtensors(attachment, mesh_of(4))
    with pytest.raises(ValueError, match=r"'up\.bias' cannot be a DTensor: .* segments"):
        to_dtensors(attach(socket, "fused"), mesh_of(2, 2))
    with pytest.raises(ValueError, match="version 1 of net and version 1 of twin"):
        to_dtensors(attach(socket, "twin" if dist.get_rank() == 3 else "net"), mesh_of(2, 2))
    return {name: " ".join(map(str, tensor.placements)) for name, tensor in tensors.items()}


@pytest.mark.slow
def test_attached_shards_become_dtensors(ranks, cluster, tmp_path):
    path = save_net(tmp_path)
    split, mesh = checkpoints.split, "--mesh=outer=2,inner=2"
    tiles = [{"dim": 0, "axes": ["inner"]}, {"dim": 1, "axes": ["outer"]}]
    rules = [
        split("embed.weight", 0, "outer", "inner"),
        split("up.weight", 0, "inner", "outer"),
        split("up.bias", 0, "inner"),
        {"match": "down.weight", "split": tiles},
    ]
    fused = [split("up.bias", 0, "inner", segments=[6, 6])]
    [worker] = cluster.add_workers(1, devices="4xcpu")
    for name, own in {"net": rules, "twin": rules, "fused": fused}.items():
        layout = checkpoints.write_layout(tmp_path, own)
        cluster.cli("load", path, "--hosts=1", "--name", name, mesh, "--layout", layout).succeeded()
    expected = {
        "embed.weight": "S(0) S(0)",
        "up.weight": f"{_StridedShard(0, split_factor=2)} S(0)",
        "up.bias": "R S(0)",
        "down.weight": "S(1) S(0)",
        "down.bias": "R R",
    }
    assert ranks.run(attach_as_dtensors, worker.socket, path) == [expected] * 4


def transformed_as_dtensors(socket, path):
    stored, mesh = load_file(path), mesh_of(2, 2)
    [joined] = to_dtensors(attach(socket, "joined"), mesh).values()
    assert torch.equal(joined.full_tensor(), torch.cat([stored["q"], stored["k"]]).bfloat16())
    with pytest.raises(ValueError, match=r"'qk' cannot be a DTensor: .* concatenated"):
        to_dtensors(attach(socket, "fused"), mesh)

    with pytest.raises(ValueError, match="not every rank has a shard of 'q'"):
        to_dtensors(attach(socket, "placed"), mesh)
    [(name, own)] = to_dtensors(attach(socket, "placed"), mesh["inner"]).items()
    assert name == "qk"[dist.get_rank() // 2]
    assert torch.equal(own.full_tensor(), stored[name])

    with pytest.raises(ValueError, match=r"no placements .* 'k'"):
        to_dtensors(attach(socket, "repeated"), mesh_of(4))
    assert torch.equal(
        to_dtensors(attach(socket, "repeated"), mesh)["k"].full_tensor(), stored["k"]
    )


@pytest.mark.slow
def test_transformed_shards_become_dtensors_or_are_refused(ranks, cluster, tmp_path):
    split, q_and_k = checkpoints.split, save_q_and_k(tmp_path)
    concat = {"rename": "qk", "concat": {"part": r"\1", "order": ["q", "k"]}, "dtype": "bf16"}
    layouts = {
        "joined": [split("(q|k)", 1, "inner") | concat],
        "fused": [split("(q|k)", 0, "inner") | concat],
        "placed": [
            split(name, 0, "inner") | {"place": [{"axis": "outer", "at": [str(stage)]}]}
            for stage, name in enumerate("qk")
        ],
        "repeated": [split("k", 0, "outer", "inner", granule=32, repeat=True)],
    }
    [worker] = cluster.add_workers(1, devices="4xcpu")
    client = weightlift.Client(cluster.address)
    for name, rules in layouts.items():
        client.load(q_and_k, name, 1, layout={"rules": rules}, mesh="outer=2,inner=2")
    ranks.run(transformed_as_dtensors, worker.socket, q_and_k)
