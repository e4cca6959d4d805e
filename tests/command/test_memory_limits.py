"""Loads that cannot fit are refused up front, and those that can stay within their budget."""

import os
import re
from pathlib import Path

import pytest

from tests.support.checkpoints import KIB, MIB, Tensor, split, write_layout, write_sparse
from tests.support.command import devices_of, load, total, weightlift

UNITS = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": KIB * MIB, "TiB": MIB * MIB}


def sizes_in(message):
    return [float(n) * UNITS[unit] for n, unit in re.findall(r"([\d.]+) (B|[KMGT]iB)", message)]


def zeros(folder, mib):
    path = folder / f"zeros{mib}.safetensors"
    write_sparse(path, [Tensor("zeros", "U8", (mib * 256, 4096))])
    return path


@pytest.fixture
def in_cgroup():
    """Words to put before a command to run it in a new cgroup of 256 MiB, inside our own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    if "memory" in own:
        parent, limit = f"/sys/fs/cgroup/memory{own['memory']}", "memory.limit_in_bytes"
    else:
        parent, limit = f"/sys/fs/cgroup{own.get('', '')}", "memory.max"
    child = Path(parent) / f"weightlift-test-{os.getpid()}"
    try:
        child.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (child / limit).exists():
            pytest.skip("the memory controller is not delegated to this cgroup")
        (child / limit).write_text(str(256 * MIB))
        yield ["bash", "-c", 'echo $$ >"$0" && exec "$@"', child / "cgroup.procs"]
    finally:
        child.rmdir()


def test_too_little_gpu_memory_is_refused_with_the_shortfall(large_file, stand_in):
    env = stand_in.env(memory=30 * MIB)
    error = load(large_file, devices="2xcuda", env=env).refused("cuda:0")
    assert {48 * MIB, 18 * MIB} <= set(sizes_in(error))
    assert stand_in.entries("calls")
    assert stand_in.calls("cuMemCreate") == 0
    load(large_file, "--layout", "fsdp", devices="2xcuda", env=env).succeeded()


def test_more_than_the_machine_has_is_refused(tmp_path):
    load(zeros(tmp_path, 1024 * 1024), devices="64xcpu").refused("memory", "TiB")


def test_a_cgroups_limit_is_refused_with_the_shortfall(tmp_path, in_cgroup):
    error = load(zeros(tmp_path, 400), under=in_cgroup).refused("cgroup")
    needed, free, shortfall = sizes_in(error)[-3:]
    assert 200 * MIB < free <= 256 * MIB
    assert needed >= 400 * MIB
    assert shortfall == pytest.approx(needed - free, abs=2 * MIB)


def test_ranks_in_one_cgroup_are_counted_together(tmp_path, in_cgroup):
    path = zeros(tmp_path, 96)
    load(path, "--staging-bytes", "8M", under=in_cgroup).succeeded()
    load(path, "--staging-bytes", "8M", under=in_cgroup, ranks=3).refused("cgroup")


@pytest.mark.parametrize("mib", [128, 512])
def test_host_memory_beyond_the_weights_stays_within_the_budget(tmp_path, mib):
    layout = write_layout(tmp_path, [split("zeros", 1, "tp")])
    flags = ["--devices", "4xcpu", "--layout", layout, "--staging-bytes", "16M", "--json"]
    # Forked from a shell, since a process inherits the peak of the one that it replaces.
    fresh = ["bash", "-c", '"$@"; exit', "bash"]
    report = weightlift("load", zeros(tmp_path, mib), *flags, under=fresh).report()
    weights = sum(int(device["weight_bytes"]) for device in devices_of(report))
    assert weights == mib * MIB
    assert 0 < total(report, "peak_memory_bytes") - weights <= (16 + 100) * MIB
