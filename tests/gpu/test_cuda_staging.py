"""How bytes reach GPUs and leave them: pinned memory, NUMA nodes, and the casts' scratch."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.checkpoints import MIB, Tensor, split, write_file, write_layout
from tests.support.command import devices_of, load, plan, total
from tests.support.oracle import FSDP, REPLICATE, assert_shards
from tests.support.waiting import eventually

EXCHANGE = ["--strategy", "exchange"]
COLUMNS = [split(".*", 1, "tp")]


def end(workers):
    """The stand-in logs its counts when a process exits."""
    for worker in workers:
        worker.terminate()
        assert worker.exit_status() == 0


@pytest.mark.parametrize("transport", ["mpi", "grpc", "shared memory"])
def test_a_peers_bytes_reach_the_gpu_from_pinned_memory(cluster, large_file, stand_in, transport):
    env = stand_in.env()
    if transport == "mpi":
        report = load(large_file, *EXCHANGE, devices="1xcuda", ranks=2, env=env).report()
    else:
        add = cluster.add_relayed_worker if transport == "grpc" else cluster.add_worker
        workers = [add(f"node{i}", devices=f"cuda:{i}", env=env) for i in range(2)]
        flags = ["--hosts", 2, "--digest", "--json", *EXCHANGE]
        report = cluster.cli("load", large_file, *flags).report()
        end(workers)
    assert total(report, "received_bytes") == int(report["checkpoint_bytes"])
    assert_shards(report, large_file, REPLICATE, {"replicate": 2})
    assert stand_in.total("pageable") == 0
    stand_in.assert_used_correctly()


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_resident_weights_leave_a_gpu_through_pinned_memory(cluster, stand_in, tmp_path, dtype):
    shapes = {"long": (4, 2_200_000), "short": (3001, 34)}
    normal = np.random.default_rng(0).standard_normal
    path = tmp_path / "rows.safetensors"
    save_file({name: normal(shape, np.float32) for name, shape in shapes.items()}, path)
    lender = cluster.add_worker("node0", devices="2xcuda", env=stand_in.env())
    cluster.add_worker("node1")
    cast = ["--dtype", dtype] if dtype else []
    layout = ["--layout", write_layout(tmp_path, COLUMNS)]
    cluster.cli("load", path, "--name=old", "--workers=node0", *layout, *cast).succeeded()
    flags = ["--name=new", "--workers=node1", "--digest", "--json", *cast]
    report = cluster.cli("load", path, *flags).report()
    end([lender])
    assert total(report, "storage_bytes") == 0
    assert_shards(report, path, REPLICATE, {"replicate": 1}, dtype)
    assert stand_in.total("slow-back") < 4096  # Only the words that tell of overflows.
    stand_in.assert_used_correctly()


@pytest.mark.slow
def test_loading_again_pins_nothing_more_and_an_idle_ring_is_freed(cluster, tmp_path, stand_in):
    def pinned_ranges(worker):
        flags = Path(f"/proc/{worker.pid}/smaps").read_text().splitlines()
        return sum(line.startswith("VmFlags:") and "dc" in line.split() for line in flags)

    # A ring of one slot, so that every load uses all of it.
    small = write_file(tmp_path / "small.safetensors", [Tensor("w", "U8", (9000,))])
    worker = cluster.add_worker("node0", devices="1xcuda", env=stand_in.env())
    for name in "abc":
        cluster.api.load(name, small, {"strategy": "local"}, hosts=1)
    assert pinned_ranges(worker) == 1
    eventually(lambda: pinned_ranges(worker), lambda count: count == 0)
    end([worker])
    assert stand_in.calls("cuMemHostRegister") == 1
    stand_in.assert_used_correctly()


def test_gpus_on_a_node_without_cores_get_their_bytes_too(large_file, stand_in):
    env = stand_in.env(devices=4, group_size=1)
    report = load(large_file, "--layout", "fsdp", devices="cuda", env=env).report()
    assert_shards(report, large_file, FSDP, {"fsdp": 4})
    assert stand_in.total("pageable") == 0
    stand_in.assert_used_correctly()


def test_the_casts_scratch_is_planned_and_admitted(large_file, stand_in):
    [plain] = devices_of(plan(large_file, devices="1xcuda").report())
    [on_cpu] = devices_of(plan(large_file, "--dtype=bf16", devices="cpu").report())
    [cast] = devices_of(plan(large_file, "--dtype=bf16", devices="1xcuda").report())
    assert (plain["scratch_bytes"], on_cpu["scratch_bytes"]) == ("0", "0")
    needed = int(cast["bytes"]) + int(cast["scratch_bytes"])

    flags = ["--dtype=bf16"]
    too_little = stand_in.env(memory=needed - 2 * MIB)
    load(large_file, *flags, devices="1xcuda", env=too_little).refused("cuda:0", "shortfall")
    assert stand_in.calls("cuMemCreate") == 0
    load(large_file, *flags, devices="1xcuda", env=stand_in.env(memory=needed)).succeeded()
    assert 1 < stand_in.calls("cuMemCreate") <= 1 + int(cast["scratch_bytes"]) // (2 * MIB)
