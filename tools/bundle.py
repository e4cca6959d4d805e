"""Makes built programs relocatable, by giving them private copies of the toolchain's libraries.

They then need only glibc 2.28 or later, and libgcc_s, from the machine. The copies and all of their
symbols are renamed. Otherwise another gRPC, Protobuf or libstdc++ in the process would stand in for
ours if it was loaded globally, and share its singletons with ours even if it was not.

The toolchain must be active.
"""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# A process can have just one unwinder, and glibc loads the machine's libgcc_s by name.
SYSTEM = re.compile(r"(libc|libm|libdl|libpthread|librt|libresolv|libutil|libgcc_s)\.so\.\d+")
# The newest versions of their symbols that manylinux_2_28 allows.
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}
BINUTILS = "x86_64-conda-linux-gnu-"


def output_of(*command: str | Path) -> str:
    # The build recorded where each library is; the caller's search path must not change that.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def libraries_of(binary: Path) -> dict[str, Path]:
    """All that it loads at start-up, the system's aside, by the name that it asks for."""
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", output_of("ldd", binary), re.M)
    libraries = {}
    for name, path in found:
        if path == "not found":
            raise RuntimeError(f"{binary} needs {name}, which is not found")
        if not SYSTEM.fullmatch(name) and "ld-linux" not in name:
            libraries[name] = Path(path).resolve()
    return libraries


@functools.cache
def symbols_of(library: Path) -> frozenset[str]:
    """The dynamic symbols that it defines."""
    flags = ["--dynamic", "--defined-only", "--without-symbol-versions", "--no-sort"]
    rows = (line.split() for line in output_of(BINUTILS + "nm", *flags, library).splitlines())
    # Those of kind A only name a version.
    return frozenset(name for _, kind, name in rows if kind != "A")


def check_portable(binary: Path) -> None:
    needs = output_of(BINUTILS + "objdump", "--private-headers", binary)
    for family, version in re.findall(r"\b(GLIBC|GCC)_(\d[\d.]*)$", needs, re.M):
        if tuple(map(int, version.split("."))) > NEWEST[family]:
            raise RuntimeError(f"{binary} needs {family}_{version}, which older machines lack")


def private_name(library: str) -> str:
    return "libweightlift-" + library.removeprefix("lib")


def relink(source: Path, target: Path, search_path: str, soname: str | None = None) -> None:
    """Writes a copy of `source` that uses the private libraries, or with `soname` is one."""
    check_portable(source)
    libraries = libraries_of(source)
    owners = [*libraries.values(), *([source] if soname else [])]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.", dir=target.parent) as scratch:
        copy, renames = Path(scratch, "copy"), Path(scratch, "renames")
        excess = "--strip-unneeded" if soname else "--strip-debug"
        output_of(BINUTILS + "strip", excess, "-o", copy, source)
        # Demanglers take what follows a dot for a remark, so stack traces stay readable.
        lines = (f"{name} {name}.weightlift\n" for name in set().union(*map(symbols_of, owners)))
        renames.write_text("".join(lines))
        output_of("patchelf", "--rename-dynamic-symbols", renames, copy)
        if flags := [
            w for name in libraries for w in ("--replace-needed", name, private_name(name))
        ]:
            output_of("patchelf", *flags, copy)
        if soname:
            output_of("patchelf", "--set-soname", soname, copy)
        # DT_RPATH, unlike DT_RUNPATH, wins over whatever the machine has on LD_LIBRARY_PATH.
        output_of("patchelf", "--force-rpath", "--set-rpath", search_path, copy)
        copy.chmod(0o755)
        copy.replace(target)


def store() -> Path:
    """The folder in which private libraries are kept, once made."""
    inputs = os.environ["WEIGHTLIFT_TOOLCHAIN"].encode() + Path(__file__).read_bytes()
    return Path(
        os.environ["WEIGHTLIFT_CACHE"], f"private-{hashlib.sha256(inputs).hexdigest()[:12]}"
    )


def private_libraries(binary: Path) -> list[Path]:
    """Those that `binary` needs once it is relinked. They are in the store."""

    def made(name: str, source: Path) -> Path:
        target = store() / private_name(name)
        if not target.exists():
            relink(source, target, "$ORIGIN", soname=target.name)
        return target

    libraries = libraries_of(binary)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(made, libraries, libraries.values()))


def bundle(targets: Mapping[Path, Path], library_folder: Path) -> None:
    """Copies each binary to its target, and their libraries into `library_folder`."""
    library_folder.mkdir(parents=True, exist_ok=True)
    for library in {library for source in targets for library in private_libraries(source)}:
        shutil.copy(library, library_folder)
    for source, target in targets.items():
        relink(source, target, "$ORIGIN/" + os.path.relpath(library_folder, target.parent))
        for name, path in libraries_of(target).items():
            if not path.parent.samefile(library_folder):
                raise RuntimeError(f"{target} still takes {name} from {path}")
