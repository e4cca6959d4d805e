"""Runs what every Storage must do, loader/storage/conformance.cc, against one address."""

import re

import numpy as np

from tests.support.command import BUILT, run

FILE_BYTES = 5 * 2**20 + 137
NAMES = ["100%", "a b", "a#b?c", "a&b=c", "a+b", "größe"]


def write_fixture(folder):
    """Writes the files that the suite expects, and returns `folder`."""
    words = np.arange(1, FILE_BYTES // 8 + 2, dtype="<u8") * np.uint64(0x9E3779B97F4A7C15)
    files = {"data": words.tobytes()[:FILE_BYTES], "data.d/inner": b"inner", "empty": b""}
    for name, contents in (files | {f"names/{name}": name.encode() for name in NAMES}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def check(address, env=None):
    """`address` is that of a copy of the folder, and `env` has what it takes to reach it."""
    env = {**(env or {}), "CONFORMANCE_FOLDER": str(address)}
    result = run([BUILT / "loader/storage/conformance", "--gtest_color=no"], env)
    assert result.status == 0, result.stdout + result.stderr
    assert re.search(r"PASSED  \] [1-9]", result.stdout), result.stdout
