"""Installs the package as its users do, and runs it outside the checkout, beside other packages."""

import contextlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.command import ROOT, Result, load_command
from tools.lint import project_files

pytestmark = pytest.mark.slow

TOOLCHAIN = Path(os.environ["WEIGHTLIFT_TOOLCHAIN"])
CACHE = Path(os.environ["WEIGHTLIFT_CACHE"])
BUILD_TIMEOUT = 1800  # Seconds, which is enough for a build that finds nothing in the disk cache.
PEERS = ["torch", "jax", "grpcio", "protobuf"]


def outside(folder, *command, **settings):
    """Runs a command in `folder`, without what ./run has put on the search paths."""
    ours = (str(CACHE), str(ROOT))
    path = [entry for entry in os.get_exec_path() if not entry.startswith(ours)]
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CONDA_PREFIX")}
    env |= {"PATH": os.pathsep.join(path)} | {k: str(v) for k, v in settings.items()}
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=BUILD_TIMEOUT,
        check=False,
    )
    return Result(words, done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    outside(folder, ROOT / "run", "wheel", "--folder", folder).succeeded()
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A folder from which the tests' own Python, which has the peers, can import the wheel."""
    folder = tmp_path_factory.mktemp("installed")
    pip = [TOOLCHAIN / "bin/uv", "pip", "install", "--no-cache", "--python", sys.executable]
    outside(folder, *pip, "--target", folder, wheel).succeeded()
    return folder


@pytest.fixture
def use(cluster, model, tmp_path):
    """Runs use_packages.py and checks its results. Returns the binaries of ours that it mapped."""
    cluster.add_worker("node0", allow=[tmp_path])
    digests = {name: shard[2] for (name, _), shard in oracle.expected_shards(model).items()}

    def run(python, *order, **env):
        script = ROOT / "tests/support/use_packages.py"
        first, second = outside(
            tmp_path, python, script, model, cluster.address, *order, **env
        ).report()
        for result in (first, second):
            assert result["digests"] == digests
            assert result["models"] == ["remote"]
            assert "absent" in result["refusal"]
        assert any("libweightlift-grpc" in file for file in second["files"])
        return [Path(file) for file in second["files"]]

    return run


def committed_copy(folder):
    """A repository of the working tree, whose changes may not be committed yet."""
    for name in project_files([]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        outside(folder, *git, *words).succeeded()
    return folder


def left_by_bazel(folder):
    """Servers and output bases of workspaces under `folder`."""
    marks = [
        *Path("/proc").glob("[0-9]*/cmdline"),
        *TOOLCHAIN.glob("share/bazel/*/DO_NOT_BUILD_HERE"),
        *CACHE.glob("build-*/base/DO_NOT_BUILD_HERE"),
    ]
    left = []
    for mark in marks:
        with contextlib.suppress(OSError):
            if bytes(folder) in mark.read_bytes():
                left.append(mark)
    return left


@pytest.mark.parametrize("source", ["wheel", "checkout", "git"])
def test_pip_installs_a_package_and_a_command_that_work(source, wheel, use, model, tmp_path):
    venv, scratch = tmp_path / "venv", tmp_path / "scratch"
    scratch.mkdir()
    python = [ROOT / "run", "python3.10"] if source == "git" else [TOOLCHAIN / "bin/python"]
    outside(tmp_path, *python, "-m", "venv", venv).succeeded()
    if source == "git":
        wanted = [f"git+{committed_copy(tmp_path / 'origin').as_uri()}", "numpy", "ml_dtypes"]
    else:
        wanted = [f"{wheel if source == 'wheel' else ROOT}[numpy]"]
    pip = [venv / "bin/pip", "install", "--no-compile", *wanted]
    outside(tmp_path, *pip, TMPDIR=scratch, PIP_NO_CACHE_DIR=1).succeeded()
    assert left_by_bazel(scratch) == []

    assert all(file.is_relative_to(venv) for file in use(venv / "bin/python", "weightlift"))
    load = [venv / "bin/weightlift", *load_command(model, "--layout", "fsdp")[1:]]
    oracle.assert_shards(outside(tmp_path, *load).report(), model, oracle.FSDP, {"fsdp": 1})
    report = outside(tmp_path, TOOLCHAIN / "bin/mpirun", "-np", "2", *load).report()
    oracle.assert_shards(report, model, oracle.FSDP, {"fsdp": 2})


def test_the_wheel_is_typed_and_licensed_and_requires_nothing(wheel, installed, tmp_path):
    name, version, tag = wheel.stem.split("-", 2)
    assert tag == "cp310-abi3-manylinux_2_28_x86_64"
    command = outside(tmp_path, installed / "bin/weightlift", "--version", PYTHONPATH=installed)
    assert command.succeeded().stdout == f"{name} {version}\n"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        assert {
            "weightlift/py.typed",
            "weightlift/_engine.pyi",
            f"{info}/licenses/LICENSE",
            f"{info}/licenses/libgrpc/LICENSE",
        } <= set(archive.namelist())
        points = archive.read(f"{info}/entry_points.txt").decode()
        assert "[vllm.general_plugins]\nweightlift = weightlift._vllm:register" in points
        metadata = archive.read(f"{info}/METADATA").decode().splitlines()
    required = [line for line in metadata if line.startswith("Requires-Dist:")]
    assert required
    assert all("extra ==" in line for line in required)


def test_the_command_passes_on_no_signal_that_python_ignores(installed, model, tmp_path):
    load = ["load", model, "--devices", "cpu", "--", "grep", "SigIgn", "/proc/self/status"]
    built = outside(tmp_path, shutil.which("weightlift"), *load)
    shipped = outside(tmp_path, installed / "bin/weightlift", *load, PYTHONPATH=installed)
    assert shipped.succeeded().stdout == built.succeeded().stdout


def test_stubs_generated_as_the_manual_says_import_beside_the_package(installed, tmp_path):
    protoc = [
        "-m",
        "grpc_tools.protoc",
        "-I",
        ROOT / "proto",
        "--python_out=.",
        "--grpc_python_out=.",
    ]
    protos = ROOT.glob("proto/weightlift/v1/*.proto")
    outside(tmp_path, sys.executable, *protoc, *protos).succeeded()
    script = "import weightlift.v1.coordinator_pb2_grpc; print(weightlift.Client.__name__)"
    result = outside(tmp_path, sys.executable, "-c", script, PYTHONPATH=installed)
    assert result.succeeded().stdout == "Client\n"


@pytest.mark.parametrize(
    "order",
    [
        ["weightlift", *PEERS],
        ["weightlift:global", *PEERS, "libgrpc"],
        [*PEERS, "weightlift"],
        *([f"{peer}:global", "weightlift"] for peer in [*PEERS, "libgrpc"]),
    ],
    ids=" ".join,
)
def test_it_works_before_and_after_other_packages(order, installed, use):
    files = use(sys.executable, *order, PYTHONPATH=installed)
    assert all(file.is_relative_to(installed) for file in files)


def test_so_does_the_checkout(use):
    files = use(sys.executable, "libgrpc:global", *PEERS, "weightlift", PYTHONPATH=ROOT / "python")
    assert ROOT / "python/weightlift/_engine.abi3.so" in files
