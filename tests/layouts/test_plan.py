"""`plan` and `inspect`, which read only headers. test_properties.py holds plans to their loads."""

import pytest

from tests.support.checkpoints import GIB, MIB, SMALL_MODEL, Tensor, write_sparse
from tests.support.command import devices_of, plan, total, weightlift

# The address space is too small to hold, or even map, any real part of the weights.
LITTLE_MEMORY = ["bash", "-c", f'ulimit -v {4 * GIB // 1024} && exec "$@"', "bash"]


@pytest.fixture
def huge(tmp_path):
    """512 GiB in 512 tensors."""
    path = tmp_path / "huge.safetensors"
    write_sparse(path, [Tensor(f"layer{i}", "BF16", (16384, 32768)) for i in range(512)])
    return path


def test_a_huge_cluster_is_planned_without_gpus_or_memory(huge):
    flags = ["--layout", "fsdp", "--mesh", "dp=4,fsdp=1024"]
    report = plan(huge, *flags, hosts=512, devices="8xcuda", under=LITTLE_MEMORY).report()
    devices = devices_of(report)
    assert [device["global_device"] for device in devices] == list(range(4096))
    assert {int(device["bytes"]) for device in devices} == {512 * MIB}
    assert {int(host["storage_bytes"]) for host in report["hosts"]} == {4 * GIB}
    assert all(0 < int(host["staging_bytes"]) <= 512 * MIB for host in report["hosts"])


def test_a_host_reads_once_for_all_its_devices(huge):
    report = plan(huge, "--max-buffer-bytes", "64G", hosts=2, devices="8xcuda").report()
    assert total(report, "storage_bytes") == 2 * 512 * GIB
    assert {tuple(device["buffers"]) for device in devices_of(report)} == {(str(64 * GIB),) * 8}


def test_a_readable_plan(huge):
    flags = ["--hosts", "16", "--devices", "8xcuda", "--layout", "fsdp"]
    text = weightlift("plan", huge, *flags).succeeded().stdout
    assert "fsdp=128" in text
    assert "512 GiB" in text


def test_inspect_lists_every_tensor_and_file(model):
    inspection = weightlift("inspect", model, "--json").report()
    assert {
        Tensor(tensor["name"], tensor["dtype"], tuple(map(int, tensor["shape"])))
        for tensor in inspection["tensors"]
    } == set(SMALL_MODEL)
    assert int(inspection["checkpoint_bytes"]) == sum(tensor.size for tensor in SMALL_MODEL)
    assert {file["name"]: int(file["bytes"]) for file in inspection["files"]} == {
        path.name: path.stat().st_size for path in model.glob("*.safetensors")
    }
    text = weightlift("inspect", model).succeeded().stdout
    assert all(tensor.name in text and tensor.dtype in text for tensor in SMALL_MODEL)
