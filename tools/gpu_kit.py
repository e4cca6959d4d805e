"""Packs the GPU checks into one archive, for a machine with no network and no Bazel."""

import argparse
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tools import package
from tools.bundle import bundle
from tools.package import ROOT, without_owner

NAME = "weightlift-gpu-kit"
MAX_BYTES = 60 << 20

# From bazel-bin to the kit. The stand-in stays out of lib/, where it would hide the real driver.
PROGRAMS = {
    "bench/gpu/copy_probe": "bin/copy_probe",
    "bench/read_probe": "bin/read_probe",
    "cli/weightlift": "bin/weightlift",
    "loader/device/device_suite": "bin/device_suite",
    "loader/device/stand_in/libcuda.so.1": "stand_in/libcuda.so.1",
    "python/_engine.abi3.so": "python/weightlift/_engine.abi3.so",
    "tests/attach_probe": "bin/attach_probe",
}
MODULES = ["bench/*.py", "bench/race/*.py", "tools/gpu_kit_files/*.py"]


def assemble(kit: Path) -> None:
    """Fills the folder `kit` from what //tools:gpu_kit_programs has built."""
    bundle({ROOT / "bazel-bin" / built: kit / to for built, to in PROGRAMS.items()}, kit / "lib")
    for module in (path for pattern in MODULES for path in ROOT.glob(pattern)):
        target = kit / "python" / module.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module, target)
    package.copy_sources(kit / "python/weightlift")
    # So that a package named `tools` on the machine cannot take this one's place.
    (kit / "python/tools/__init__.py").touch()
    for file in ("tools/gpu_kit_files/run", "docs/gpu-kit.md", "LICENSE"):
        shutil.copy(ROOT / file, kit)


def main() -> None:
    argparse.ArgumentParser(prog="./run gpu-kit", description=__doc__).parse_args()
    archive = ROOT / "dist" / f"{NAME}.tar.xz"
    archive.parent.mkdir(exist_ok=True)
    archive.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        kit, packed = Path(scratch, NAME), Path(scratch, archive.name)
        assemble(kit)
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
