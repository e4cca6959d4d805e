"""clang-tidy's cache must forget a pass whenever the outcome could differ."""

import shutil

import pytest

from tools import clang_tidy

COMMAND = ["gcc", "-iquote", ".", "-isystem", "generated", "-c", "lib/a.cc"]
TREE = {
    ".clang-tidy": "Checks: '*'",
    "lib/a.cc": '#include "lib/a.h"\n#include "absl/status/status.h"',
    "lib/a.h": '#include "b.h"',
    "lib/b.h": '#include "lib/a.h"\n#include "report.pb.h"',
    "generated/report.pb.h": "",
    "lib/unrelated.h": "",
}


@pytest.fixture
def checkout(tmp_path):
    for name, text in TREE.items():
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "checkout" / name).write_text(text)
    return tmp_path / "checkout"


@pytest.fixture
def key(monkeypatch):
    def of(root, command=COMMAND):
        monkeypatch.setattr(clang_tidy, "ROOT", root)
        clang_tidy.includes_of.cache_clear()
        inputs = clang_tidy.inputs_of("lib/a.cc", command)
        return clang_tidy.fingerprint("lib/a.cc", command, inputs)

    return of


@pytest.mark.parametrize("name", TREE)
def test_the_key_follows_exactly_the_files_that_matter(checkout, key, name):
    before = key(checkout)
    with (checkout / name).open("a") as file:
        file.write("\n")
    assert (key(checkout) == before) == (name == "lib/unrelated.h")


def test_the_key_follows_the_flags_but_not_the_checkouts_path(checkout, key, tmp_path):
    assert key(checkout) == key(shutil.copytree(checkout, tmp_path / "elsewhere"))
    assert key(checkout) != key(checkout, [*COMMAND, "-DX"])
