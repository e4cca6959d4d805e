"""Packs the command, the Python package and deploy/ into an archive that runs from any folder."""

import argparse
import shutil
import tarfile
import tempfile
from pathlib import Path

from tools import package
from tools.bundle import bundle
from tools.licences import copy_licences
from tools.package import EXTENSION, ROOT, without_owner

ARCHIVE = "weightlift-linux-x86_64.tar.gz"
# From bazel-bin to the release.
BINARIES = {
    "cli/weightlift": "bin/weightlift",
    "cli/weightlift-net": "bin/weightlift-net",
    f"python/{EXTENSION}": f"python/weightlift/{EXTENSION}",
}
FOLDERS = ["deploy", "docs", "examples", "proto"]
FILES = ["CHANGELOG.md", "LICENSE", "README.md"]


def assemble(release: Path) -> None:
    binaries = {ROOT / "bazel-bin" / built: release / to for built, to in BINARIES.items()}
    bundle(binaries, release / "lib")
    copy_licences(binaries, release / "licenses")
    package.copy_sources(release / "python/weightlift")
    for folder in FOLDERS:
        unwanted = shutil.ignore_patterns(".*", "BUILD", "__pycache__")
        shutil.copytree(ROOT / folder, release / folder, ignore=unwanted)
    for file in FILES:
        shutil.copy(ROOT / file, release)


def for_any_user(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """The builder's umask must not keep out the user that a container runs as."""
    return without_owner(member).replace(mode=0o755 if member.mode & 0o100 else 0o644, deep=False)


def pack(folder: Path, level: int = 6) -> Path:
    """Writes the archive of what has been built into `folder`, at that level of compression."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        release, packed = Path(scratch, "weightlift"), Path(scratch, ARCHIVE)
        assemble(release)
        with tarfile.open(packed, "w:gz", compresslevel=level) as tar:
            tar.add(release, release.name, filter=for_any_user)
        return packed.replace(folder / ARCHIVE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run release", description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "dist", help="where to put it, from the root"
    )
    print(pack(parser.parse_args().folder))


if __name__ == "__main__":
    main()
