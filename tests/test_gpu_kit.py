"""Rehearses the GPU kit, so that it works on the day that it meets a GPU."""

import os
import subprocess

import pytest

from tests.support import command
from tools import bundle, gpu_kit
from tools.gpu_kit_files import digests, python_package

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    gpu_kit.assemble(folder / "packed")
    return (folder / "packed").rename(folder / "moved elsewhere")


def run(kit, folder, *flags, **env):
    return subprocess.run(
        [kit / "run", *flags],
        cwd=folder,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def test_programs_take_their_libraries_from_the_kit(kit):
    for program in gpu_kit.PROGRAMS.values():
        folders = {path.resolve().parent for path in bundle.libraries_of(kit / program).values()}
        assert folders == {(kit / "lib").resolve()}
    assert not list(kit.glob("lib/libcuda*"))


def test_rehearsal_passes_and_says_what_it_is(kit, tmp_path):
    result = run(kit, tmp_path, "--rehearse")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert lines[0].startswith("REHEARSAL")
    steps = ("suite", "digests", "casts", "attach", "torch", "jax", "exchange", "benchmark")
    assert {f"{step}: passed" for step in steps} <= set(lines)
    assert f"weightlift from {kit}/python" in result.stdout
    for call in ("load", "stream", "load_into", "attach"):
        assert f"{call} on cpu: all 8 tensors are right" in lines
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("step", ["digests", "casts", "attach"])
def test_checks_catch_copies_that_never_arrive(kit, tmp_path, step):
    # Result 0 makes the call report success and do nothing.
    fault = "cuMemcpyHtoDAsync:2:0"
    result = run(kit, tmp_path, "--rehearse", "--only", step, STAND_IN_CUDA_FAIL=fault)
    assert result.returncode == 1
    assert "are wrong" in result.stdout
    assert f"{step}: FAILED" in result.stdout


def test_the_python_checks_catch_a_wrong_byte(tmp_path):
    digests.write_checkpoint(tmp_path / "model")
    file = next(tmp_path.glob("model/*.safetensors"))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    result = command.run([*python_package.CHECKS, "cpu", tmp_path / "model"])
    assert result.status == 1
    assert "are wrong" in result.stderr


def test_a_machine_without_torch_is_told_what_did_not_run(kit, tmp_path):
    path = f"{os.environ['WEIGHTLIFT_TOOLCHAIN']}/bin:{os.environ['PATH']}"
    result = run(kit, tmp_path, "--rehearse", "--only", "torch", PATH=path)
    assert result.returncode == 3, result.stdout + result.stderr
    assert "has no torch" in result.stdout
    assert "torch: NOT RUN" in result.stdout


def test_the_stand_in_cannot_pass_for_a_gpu(kit, tmp_path):
    result = run(kit, tmp_path, LD_LIBRARY_PATH=str(kit / "stand_in"))
    assert result.returncode == 1
    assert "the driver is the stand-in" in result.stdout
