"""Packs the GPU checks into one archive, for a machine with no network and no Bazel."""

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tools import package
from tools.bundle import BINUTILS, bundle, libraries_of, output_of
from tools.licences import copy_licences
from tools.package import ROOT, without_owner

NAME = "weightlift-gpu-kit"
MAX_BYTES = 60 << 20

# From bazel-bin to the kit. The stand-in stays out of lib/, where it would hide the real driver.
PROGRAMS = {
    "bench/gpu/copy_probe": "bin/copy_probe",
    "bench/read_probe": "bin/read_probe",
    "cli/weightlift": "bin/weightlift",
    "cli/weightlift-net": "bin/weightlift-net",
    "loader/device/device_suite": "bin/device_suite",
    "loader/device/stand_in/libcuda.so.1": "stand_in/libcuda.so.1",
    "python/_engine.abi3.so": "python/weightlift/_engine.abi3.so",
    "tests/attach_probe": "bin/attach_probe",
}
MODULES = ["bench/*.py", "bench/race/*.py", "tools/gpu_kit_files/*.py"]
MPI = ["bin/mpirun", "bin/prterun", "lib/libmpi.so.40"]


def toolchain() -> Path:
    return Path(os.environ["WEIGHTLIFT_TOOLCHAIN"])


def copy_mpi(folder: Path) -> None:
    """The toolchain's Open MPI, since a GPU machine may have none. Its plug-ins are not needed."""
    files = {name: toolchain() / name for name in MPI}
    for file in list(files.values()):
        files |= {f"lib/{name}": path for name, path in libraries_of(file).items()}
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        output_of(BINUTILS + "strip", "--strip-unneeded", "-o", folder / name, file)
    for messages in ("share/openmpi", "share/pmix", "share/prte"):
        shutil.copytree(toolchain() / messages, folder / messages)


def assemble(kit: Path, peers: Path | None = None) -> None:
    """Fills the folder `kit` from what //tools:gpu_kit_programs has built.

    `peers` has a folder of installed packages for each version of Python, such as 3.12.
    """
    binaries = {ROOT / "bazel-bin" / built: kit / to for built, to in PROGRAMS.items()}
    bundle(binaries, kit / "lib")
    for module in (path for pattern in MODULES for path in ROOT.glob(pattern)):
        target = kit / "python" / module.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module, target)
    package.copy_sources(kit / "python/weightlift")
    # So that a package named `tools` on the machine cannot take this one's place.
    (kit / "python/tools/__init__.py").touch()
    for file in ("tools/gpu_kit_files/run", "docs/gpu-kit.md", "LICENSE"):
        shutil.copy(ROOT / file, kit)
    copy_mpi(kit / "mpi")
    copy_licences([*binaries, *(toolchain() / name for name in MPI)], kit / "licenses")
    shutil.copy(ROOT / "tools/gpu_kit_files/mpirun", kit / "bin")
    if peers is not None:
        shutil.copytree(peers, kit / "peers", ignore=shutil.ignore_patterns(".*", "bin"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run gpu-kit", description=__doc__)
    parser.add_argument("--peers", type=Path, help=argparse.SUPPRESS)  # ./run installs them.
    peers = parser.parse_args().peers
    archive = ROOT / "dist" / f"{NAME}.tar.xz"
    archive.parent.mkdir(exist_ok=True)
    archive.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        kit, packed = Path(scratch, NAME), Path(scratch, archive.name)
        assemble(kit, peers)
        with tarfile.open(packed, "w:xz", preset=3) as tar:
            tar.add(kit, NAME, filter=without_owner)
        size = packed.stat().st_size
        if size >= MAX_BYTES:
            sys.exit(f"the kit takes {size / 2**20:.1f} MiB; it must stay under {MAX_BYTES >> 20}")
        packed.rename(archive)
    print(f"{archive} ({size / 2**20:.1f} MiB)")
    print(f"On a machine with a GPU: tar xf {archive.name} && {NAME}/run")


if __name__ == "__main__":
    main()
