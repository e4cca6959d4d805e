"""Builds the wheel: the Python package and the command, with the libraries that they need."""

import argparse
import configparser
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from pyproject_metadata import StandardMetadata

from tools import bundle, package
from tools.licences import copy_licences
from tools.package import EXTENSION, ROOT

TAG = "cp310-abi3-manylinux_2_28_x86_64"
TARGETS = ["//cli:weightlift", "//python:extension"]
# From bazel-bin to the package.
BINARIES = {
    "cli/weightlift": "_bin/weightlift",
    "cli/weightlift-net": "_bin/weightlift-net",
    f"python/{EXTENSION}": EXTENSION,
}


@contextlib.contextmanager
def built(isolated: bool) -> Iterator[Path]:
    """Bazel's folder of outputs."""

    def bazel(*args: str) -> None:
        command = ["bazel", *args, "--show_result=0", *TARGETS]
        if status := subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
            sys.exit(status)

    if not isolated:
        bazel("build")
        yield ROOT / "bazel-bin"
        return
    with tempfile.TemporaryDirectory(prefix="build-", dir=os.environ["WEIGHTLIFT_CACHE"]) as folder:
        bazel("--batch", f"--output_base={folder}/base", "build", f"--symlink_prefix={folder}/")
        yield Path(folder, "bin")


def write_metadata(tree: Path) -> Path:
    """Returns the .dist-info folder."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = StandardMetadata.from_pyproject(settings, ROOT)
    info = tree / f"{project.name}-{project.version}.dist-info"
    (info / "licenses").mkdir(parents=True)
    for licence in project.license_files or []:
        shutil.copyfile(ROOT / licence, info / "licenses" / licence)
    (info / "METADATA").write_bytes(project.as_rfc822().as_bytes())
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: weightlift\nRoot-Is-Purelib: false\nTag: {TAG}\n"
    )
    with (info / "entry_points.txt").open("w") as file:
        groups = configparser.ConfigParser()
        groups.read_dict({"console_scripts": project.scripts, **project.entrypoints})
        groups.write(file)
    return info


def assemble(outputs: Path, tree: Path) -> None:
    folder = tree / "weightlift"
    package.copy_sources(folder)
    binaries = {outputs / source: folder / target for source, target in BINARIES.items()}
    bundle.bundle(binaries, folder / "_lib")
    copy_licences(binaries, write_metadata(tree) / "licenses")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run wheel", description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "dist", help="where to put it, from the root"
    )
    parser.add_argument(
        "--isolated",
        action="store_true",
        help="leave no Bazel server and no outputs behind, except in the disk cache",
    )
    args = parser.parse_args()
    for number in (signal.SIGHUP, signal.SIGTERM):  # So that temporary folders are removed.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    args.folder.mkdir(parents=True, exist_ok=True)
    with built(args.isolated) as outputs, tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        tree = Path(scratch, "tree")
        assemble(outputs, tree)
        bundle.output_of(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, tree)
        (wheel,) = Path(scratch).glob("*.whl")
        print(wheel.replace(args.folder / wheel.name))


if __name__ == "__main__":
    main()
