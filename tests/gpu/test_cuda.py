"""The CUDA back end under the whole command, on the stand-in driver."""

import os

import pytest

from tests.support.checkpoints import MIB, Tensor, split, write_folder, write_layout
from tests.support.command import BUILT, ROOT, devices_of, load, run, total, weightlift
from tests.support.oracle import FSDP, assert_shards


def test_gpus_are_the_default_where_there_are_any(model, stand_in):
    report = weightlift("load", model, "--json", env=stand_in.env(devices=3)).report()
    assert [device["name"] for device in devices_of(report)] == ["cuda:0", "cuda:1", "cuda:2"]


def test_without_a_gpu_the_default_is_host_memory_and_is_said(model, stand_in):
    result = weightlift("load", model, "--json", env=stand_in.env(devices=0))
    assert [device["name"] for device in devices_of(result.report())] == ["cpu:0"]
    assert "cpu" in result.stderr


def test_chosen_gpus(model, stand_in):
    report = load(model, "--layout", "fsdp", devices="cuda:1,3", env=stand_in.env()).report()
    assert [device["name"] for device in devices_of(report)] == ["cuda:1", "cuda:3"]
    assert_shards(report, model, FSDP, {"fsdp": 2})


@pytest.mark.parametrize(("devices", "present"), [("cuda", 0), ("cuda:4", 4), ("8xcuda", 4)])
def test_gpus_that_are_not_there(model, stand_in, devices, present):
    load(model, devices=devices, env=stand_in.env(devices=present)).refused("GPU")


def test_one_read_serves_every_gpu_through_a_small_ring(large_file, stand_in):
    flags = ["--staging-bytes", "4M", "--max-buffer-bytes", "6M"]
    report = load(large_file, *flags, devices="cuda", env=stand_in.env()).report()
    assert total(report, "storage_bytes") == int(report["checkpoint_bytes"])
    assert total(report, "staging_bytes") <= 4 * MIB
    # Each 16 MiB shard lies across buffers.
    assert {tuple(device["buffers"]) for device in devices_of(report)} == {(str(6 * MIB),) * 8}
    assert stand_in.calls("cuMemCreate") == 4 * 8
    assert_shards(report, large_file, mesh={"replicate": 4})
    stand_in.assert_used_correctly()


def test_refused_pinning_is_noted_and_done_without(large_file, stand_in):
    env = stand_in.env(fail="cuMemHostRegister")
    report = load(large_file, "--layout", "fsdp", devices="2xcuda", env=env).report()
    assert stand_in.entries("injected")
    assert any("pinning" in note for note in report["hosts"][0]["fallbacks"])
    assert_shards(report, large_file, FSDP, {"fsdp": 2})
    stand_in.assert_used_correctly()


@pytest.mark.parametrize(
    "fail", ["cuMemCreate:2", "cuMemMap:2", "cuMemcpyHtoDAsync:3", "cuEventRecord:2"]
)
def test_a_failed_driver_call_fails_the_load_and_is_named(large_file, stand_in, fail):
    unknown_error = 999
    result = load(large_file, devices="2xcuda", env=stand_in.env(fail=f"{fail}:{unknown_error}"))
    assert stand_in.entries("injected")
    result.failed("cuda:", fail.partition(":")[0])
    assert stand_in.entries("violation") == []


@pytest.mark.slow
def test_a_failure_is_named_while_another_read_is_stuck(large_file, stand_in, gate):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core means one read at a time")
    env = stand_in.env(fail="cuMemcpyHtoDAsync:3:999")
    result = load(large_file, devices="1xcuda", env=env, under=gate.at(MIB))
    gate.wait()
    result.failed("cuMemcpyHtoDAsync")


@pytest.fixture
def floats(tmp_path):
    """Random bits, misaligned in the file. Only `wide` has values too large for another type."""
    tensors = [Tensor("wide", "F32", (701, 1027)), Tensor("half", "F16", (33, 129))]
    return write_folder(tmp_path / "floats", tensors, misalignment=1)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_casts_give_the_bits_and_the_warning_of_the_cpu(floats, stand_in, tmp_path, dtype):
    layout = write_layout(tmp_path, [split(".*", 1, "tp")])
    flags = ["--dtype", dtype, "--layout", layout, "--mesh", "tp=2", "--allow-overflow"]
    expected = load(floats, *flags, devices="2xcpu").report()["shards"]
    result = load(floats, *flags, devices="2xcuda", env=stand_in.env())
    assert result.report()["shards"] == expected
    assert stand_in.calls("cuLaunchKernel") > 0
    assert stand_in.calls("cuModuleLoadData") == 2
    warnings = [text for text in result.messages("warning") if "infinite" in text]
    assert ["wide" in text for text in warnings] == ([] if dtype == "f32" else [True])
    stand_in.assert_used_correctly()


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuLaunchKernel", "cuMemcpyDtoHAsync"])
def test_a_cast_that_fails_fails_the_load(floats, stand_in, function):
    env = stand_in.env(fail=function)
    result = weightlift("load", floats, "--dtype", "bf16", "--devices", "1xcuda", "--json", env=env)
    assert stand_in.entries("injected")
    result.failed("cuda:0", function)
    assert stand_in.entries("violation") == []


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_50", "sm_80", "sm_90", "sm_120"])
def test_nvidias_assembler_accepts_the_kernel(gpu, tmp_path):
    ptx = BUILT / "loader/cast/kernel.ptx"
    flags = [f"--gpu-name={gpu}", "--verbose", "--output-file", tmp_path / "cubin"]
    result = run([ROOT / "run", "ptxas", *flags, ptx]).succeeded()
    assert f"entry function 'CastRows' for '{gpu}'" in result.stdout + result.stderr
