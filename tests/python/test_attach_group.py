"""weightlift.attach(group=...), on two gloo ranks with a worker each."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import weightlift
from tests.support.torch_ranks import Ranks
from weightlift import _engine
from weightlift.torch import to_dtensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory, [__name__]) as started:
        yield started


@pytest.fixture
def paths(tmp_path):
    """Every element of paths[i] is i."""
    files = [tmp_path / f"{i}.safetensors" for i in range(4)]
    for i, path in enumerate(files):
        save_file({"w": torch.full((4,), i)}, path)
    return files


@pytest.fixture
def sockets(cluster):
    return [worker.socket for worker in cluster.add_workers(2)]


def attach(sockets, **options):
    options = {"group": dist.group.WORLD, "socket": sockets[dist.get_rank()]} | options
    return weightlift.attach("m", **options)


def attach_around_commits(sockets, address, checkpoints):
    """The ranks take turns, and each of the checkpoints is committed between two of those."""
    real, left = _engine.attach, [*checkpoints]
    pending = left[1:2] if dist.get_rank() == 0 else []

    def commit(path):
        weightlift.Client(address).load(path, "m", hosts=2, layout="fsdp")

    def in_turn(*arguments):
        if not left:
            if pending:
                commit(pending.pop())
            return real(*arguments)
        first = left[0]
        left.clear()
        if dist.get_rank() == 1:
            dist.barrier()
            commit(first)
            return real(*arguments)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(dist.barrier)
            return real(*arguments)

    with mock.patch.object(_engine, "attach", in_turn), attach(sockets) as weights:
        assert left + pending == [], "a commit did not come between two turns"
        return weights.version, weights["w"].tolist()


@pytest.mark.parametrize(("before", "commits"), [(0, 1), (1, 1), (1, 2)])
def test_ranks_agree_around_commits(ranks, cluster, sockets, paths, before, commits):
    if before:
        cluster.api.load("m", paths[1], {"preset": "fsdp"}, hosts=2)
    last = before + commits
    seen = ranks.run(attach_around_commits, sockets, cluster.address, paths[before + 1 : last + 1])
    assert seen == [(last, [last, last])] * 2
    cluster.api.wait_for_clients("m", 0)


def pin_and_fail(sockets):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    assert to_dtensors(attach(sockets, group=mesh), mesh)["w"].full_tensor().tolist() == [2] * 4
    with pytest.raises(FileNotFoundError, match="no version 1"):
        attach(sockets, version=[None, 1][rank])
    with pytest.raises(ValueError, match=r"versions \[1, 2\]"):
        attach(sockets, version=1 + rank)
    with pytest.raises(ValueError, match="no mode"):
        attach(sockets, mode=["read", "write"][rank])
    with pytest.raises(TypeError, match="group"):
        attach(sockets, group="world")
    with pytest.raises(FileNotFoundError, match="no model 'other'"):
        weightlift.attach("other", group=mesh, socket=sockets[rank])
    with pytest.raises(FileNotFoundError, match="nowhere") as failure:
        attach([sockets[0], "nowhere"])
    # The traceback is still alive, and holds no lease.
    assert attach(sockets, mode="own").version == 2, failure


def test_pins_hold_for_all_and_errors_reach_all(ranks, cluster, sockets, paths):
    for path in paths[1:3]:
        cluster.api.load("m", path, {"preset": "fsdp"}, hosts=2)
    ranks.run(pin_and_fail, sockets)


def attach_to_two_services(sockets):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    with pytest.raises(ValueError, match="2 loads"):
        attach(sockets, device=f"cpu:{rank}")
    with pytest.raises(ValueError, match="2 loads"):
        to_dtensors(attach(sockets, device=f"cpu:{rank}", group=None), mesh)


def test_halves_from_two_services_are_refused(ranks, take_cluster, paths):
    with take_cluster() as one, take_cluster() as other:
        sockets = []
        for service, path in (one, paths[0]), (other, paths[1]):
            sockets.append(service.add_worker("node0", devices="2xcpu").socket)
            service.api.load("m", path, {"preset": "fsdp"}, hosts=1)
        ranks.run(attach_to_two_services, sockets)
