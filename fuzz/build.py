"""Builds the fuzzer: Bazel's ordinary build, with the code under test compiled again by clang."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.compile_commands import (
    ROOT,
    bazel,
    for_clang,
    members_of,
    standard_library_flags,
    without_source,
)

PROGRAM = "//fuzz:seeds_test"
# The sources that guide the fuzzer and that the sanitizers watch.
UNDER_TEST = re.compile(
    r"""(base/(encoding|json_tree|text|unix_socket)
        |loader/checkpoint/(?!verify|content_hash|hash_cache|no_weights|manifest_wire)\w+
        |loader/(family|layout)/(?!boxes)\w+
        |loader/plan/(plan|host_plan|fills|read_volume|strided_copy|chunks|wants)
        |worker/exchange/(chunk_header|inbox|payload)
        |worker/client/(attach|shard_table)
        |worker/resident/(catalog|connection)
        )\.cc""",
    re.VERBOSE,
)
SANITIZERS = "address,undefined"
FLAGS = [
    "-O1",
    "-gline-tables-only",
    "-w",
    f"-fsanitize=fuzzer-no-link,{SANITIZERS}",
    "-fno-sanitize-recover=undefined",
    "-D_GLIBCXX_ASSERTIONS",
    # The libraries were built by GCC, and without sanitizers.
    "-fclang-abi-compat=17",
    "-include",
    "bazel/uninstrumented_abi.h",
]


def commands(query: str) -> list[list[str]]:
    graph = json.loads(bazel("aquery", "--output=jsonproto", "--include_param_files", query))
    return [
        [
            *action["arguments"],
            *(w for file in action.get("paramFiles", []) for w in file["arguments"]),
        ]
        for action in graph["actions"]
    ]


def instrument(command: list[str], library: list[str], folder: Path) -> Path | None:
    """Compiles what is under test in one of Bazel's units, unless that was done before."""
    unit, ordinary = (command[command.index(flag) + 1] for flag in ("-c", "-o"))
    sources = list(filter(UNDER_TEST.fullmatch, members_of(unit) or [unit]))
    if not sources:
        return None
    # The ordinary object changes whenever the sources or their headers do.
    key = hashlib.sha256((ROOT / ordinary).read_bytes() + repr([sources, FLAGS]).encode())
    result = folder / f"{Path(unit).stem}-{key.hexdigest()[:12]}.o"
    if not result.exists():
        print(f"fuzz: compiling {' '.join(sources)}", file=sys.stderr, flush=True)
        flags = [*for_clang(without_source(command))[1:], *library, *FLAGS]
        subprocess.run(
            ["clang++-22", *flags, "-xc++", "-", "-o", result],
            input="".join(f'#include "{source}"\n' for source in sources).encode(),
            cwd=ROOT,
            check=True,
        )
    return result


def build(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    bazel("build", PROGRAM)
    library = standard_library_flags()
    units = commands(f"mnemonic(CppCompile, deps({PROGRAM}))")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(filter(None, pool.map(lambda c: instrument(c, library, folder), units)))
    for stale in set(folder.glob("*.o")) - set(objects):
        stale.unlink()

    [link] = commands(f"mnemonic(CppLink, {PROGRAM})")
    libraries = [w for w in link if re.fullmatch(r"-[lL].*|-Wl,(-rpath|--).*|.*\.a", w)]
    program = folder / "fuzzer"
    subprocess.run(
        [
            "clang++-22",
            library[0],
            f"-fsanitize=fuzzer,{SANITIZERS}",
            # Where an ordinary object repeats an instrumented one, the first counts.
            "-Wl,--allow-multiple-definition,--undefined=LLVMFuzzerTestOneInput",
            *objects,
            *libraries,
            "-o",
            program,
        ],
        cwd=ROOT,
        check=True,
    )
    return program
