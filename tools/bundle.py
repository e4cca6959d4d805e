"""Makes built programs relocatable, by giving them copies of the toolchain's libraries.

They then need only glibc 2.28 or later from the machine. patchelf and strip must be on PATH.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

GLIBC = re.compile(r"(libc|libm|libdl|libpthread|librt|libresolv|libutil)\.so\.\d+")


def output_of(*command: str | Path) -> str:
    # The build recorded where each library is; the caller's search path must not change that.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def libraries_of(binary: Path) -> dict[str, Path]:
    """All that it loads at start-up, glibc aside, by the name that it asks for."""
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", output_of("ldd", binary), re.M)
    libraries = {}
    for name, path in found:
        if path == "not found":
            raise RuntimeError(f"{binary} needs {name}, which is not found")
        if not GLIBC.fullmatch(name) and "ld-linux" not in name:
            libraries[name] = Path(path)
    return libraries


def relocate(source: Path, target: Path, library_folder: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)
    output_of("x86_64-conda-linux-gnu-strip", "--strip-debug", target)
    # DT_RPATH, unlike DT_RUNPATH, wins over whatever the machine has on LD_LIBRARY_PATH.
    search_path = "$ORIGIN/" + os.path.relpath(library_folder, target.parent)
    output_of("patchelf", "--force-rpath", "--set-rpath", search_path, target)


def bundle(targets: Mapping[Path, Path], library_folder: Path) -> None:
    """Copies each binary to its target, and their libraries into `library_folder`."""
    libraries: dict[str, Path] = {}
    for source, target in targets.items():
        libraries |= libraries_of(source)
        relocate(source, target, library_folder)
    for name, source in libraries.items():
        relocate(source, library_folder / name, library_folder)

    for target in targets.values():
        for name, path in libraries_of(target).items():
            if not path.parent.samefile(library_folder):
                raise RuntimeError(f"{target} still takes {name} from {path}")
