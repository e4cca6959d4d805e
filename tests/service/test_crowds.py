"""What many clients, and clients that never read, cost a coordinator."""

import os

import grpc
import pytest

from tests.chaos.leaks import status_of
from tests.support.api import ready, until
from tests.support.checkpoints import MIB, Tensor, write_file
from tests.support.cluster import IN_LARGE_FILE
from tests.support.waiting import PATIENCE


def test_waiting_calls_take_no_threads(cluster, large_file, gate):
    cluster.add_worker("node0", under=gate.at(IN_LARGE_FILE))
    load = cluster.api.start("m", large_file, hosts=1)
    read = gate.wait()
    watches = [cluster.api.watch("m") for _ in range(300)]
    for watch in watches:
        until(watch, "LOADING")
    assert len(os.listdir(f"/proc/{cluster.coordinator.pid}/task")) <= 64
    read.release()
    assert {ready(stream).version for stream in [load, *watches]} == {1}


@pytest.mark.slow
def test_clients_that_never_read_hold_no_copy_of_the_digests(cluster, v1, tmp_path):
    tensors = [Tensor(f"{i}{'x' * 1000}", "U8", (1,)) for i in range(30_000)]
    path = write_file(tmp_path / "many.safetensors", tensors)
    cluster.add_worker("node0")
    spec = {"checkpoint": str(path), "digest": True}
    request = v1.LoadRequest(name="m", hosts=1, request_id="one", spec=spec)
    replies = sum(event.ByteSize() for event in cluster.api.call("Load", request))
    assert replies > 30 * MIB
    before = status_of(cluster.coordinator.pid, "RssAnon")

    # Without this, gRPC would take in for the clients what they do not read.
    with grpc.insecure_channel(cluster.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        deaf = [v1.CoordinatorStub(channel).Load(request, timeout=PATIENCE) for _ in range(20)]
        for stream in deaf:
            next(stream)
        assert sum(len(event.shards) for event in cluster.api.call("Load", request)) == len(tensors)
        assert status_of(cluster.coordinator.pid, "RssAnon") - before < 4 * replies
