"""Runs the release archive by itself, under Slurm and under mpirun with a hostfile."""

import os
import re
import shutil
import sys

import pytest

from bench.rig.network import AGENT
from tests.support import checkpoints
from tests.support.command import ROOT, run
from tests.support.release import machines, unpack_release
from tests.support.slurm import start_slurm
from tools import bundle
from tools.release import BINARIES

pytestmark = pytest.mark.slow

CHECKED = rf"^cpu:(\d) is device (\d) of model: {len(checkpoints.SMALL_MODEL)} shards match"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    yield unpack_release(folder).rename(folder / "moved elsewhere")
    shutil.rmtree(folder)


def trainer(release, checkpoint):
    return ["--", sys.executable, "-S", f"{release}/examples/check_shards.py", str(checkpoint)]


def checked(output):
    return sorted((int(own), int(number)) for own, number in re.findall(CHECKED, output, re.M))


def test_the_release_has_its_own_libraries_and_their_licences(release):
    for binary in BINARIES.values():
        folders = {path.parent for path in bundle.libraries_of(release / binary).values()}
        assert folders == {(release / "lib").resolve()}
    assert not list(release.glob("lib/*mpi*"))
    for package in ("libgrpc", "openssl", "cli11"):
        assert len(list((release / "licenses" / package).iterdir())) > 1


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_example_trainer_notices_one_wrong_bit(release, model, stand_in, tmp_path, kind):
    rule = checkpoints.split("down.weight", 1, "tp", segments=[1000, 27])
    flags = ["--devices", f"2x{kind}", "--layout", checkpoints.write_layout(tmp_path, [rule])]
    load = [release / "bin/weightlift", "load", model, *flags, "--mesh", "tp=2"]
    env = stand_in.env() | {"PYTHONPATH": str(release / "python")}
    output = run([*load, *trainer(release, model)], env).succeeded().stdout
    assert re.findall(r"^(\S+) is device", output, re.M) == [f"{kind}:0", f"{kind}:1"]

    file = shutil.copytree(model, tmp_path / "other") / "model-00002-of-00002.safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    result = run([*load, *trainer(release, file.parent)], env)
    assert result.status == 1
    assert f"down.weight on {kind}:1 differs" in result.stderr


@pytest.mark.parametrize(
    ("aliases", "tasks", "expected"),
    [(False, 1, [(0, 0), (0, 2), (1, 1), (1, 3)]), (True, 2, [(0, 0), (0, 1), (0, 2), (0, 3)])],
)
def test_the_sbatch_script_runs_a_trainer_in_each_task(
    release, model, tmp_path, aliases, tasks, expected
):
    with machines(["login", "node0", "node1"]) as network:
        env = start_slurm(network, tmp_path, aliases)
        env += ["PYTHONPATH=", f"PATH={release}/bin:{os.environ['PATH']}"]
        sbatch = ["sbatch", "--wait", "--nodes=2", f"--chdir={tmp_path}", "--output=log"]
        sbatch += [f"--ntasks-per-node={tasks}"] if tasks > 1 else []
        script = [f"{release}/deploy/slurm/load.sbatch", str(model), f"--devices={2 // tasks}xcpu"]
        flags = ["--layout=fsdp", "--strategy=exchange"]
        job = network.start([*env, *sbatch, *script, *flags, *trainer(release, model)], "login")
        assert job.popen.wait(120) == 0, job.log.read_text() + (tmp_path / "log").read_text()
    assert checked((tmp_path / "log").read_text()) == expected
    assert not list(tmp_path.glob(".weightlift-*"))


@pytest.mark.parametrize("path", ["/usr/bin:/bin", os.environ["PATH"]], ids=["none", "another"])
def test_the_sbatch_script_asks_for_a_release_on_the_path(path):
    result = run(["bash", ROOT / "deploy/slurm/load.sbatch"], {"PATH": path})
    assert result.status == 2
    assert "release first on PATH" in result.stderr


def test_the_hostfile_puts_a_rank_on_each_machine(release, model):
    mpirun = ["mpirun", "--hostfile", f"{release}/deploy/mpi/hostfile", "--bind-to", "none"]
    mpirun += ["--prtemca", "plm_ssh_agent", AGENT, "-x", f"PYTHONPATH={release}/python"]
    load = [f"{release}/bin/weightlift", "load", str(model), "--devices=cpu", "--layout=fsdp"]
    with machines(["node0", "node1"]) as network:
        output = network.run([*mpirun, *load, *trainer(release, model)])
        assert network.received_bytes()["node1"] > 0
    assert checked(output) == [(0, 0), (0, 1)]
