"""Precompiles the libraries' headers for clang-tidy, which spends half of its time parsing them."""

import subprocess
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path

COMMON = """
    algorithm array atomic chrono condition_variable deque filesystem functional map memory mutex
    optional random ranges set span stop_token string thread vector
    absl/container/flat_hash_map.h absl/log/check.h absl/status/statusor.h absl/strings/str_cat.h
    absl/strings/str_format.h absl/time/time.h
"""
# For the sources that mention the key, themselves or through headers of ours.
HEAVY = {
    "google/protobuf/": """
        google/protobuf/extension_set.h google/protobuf/generated_message_reflection.h
        google/protobuf/generated_message_tctable_decl.h google/protobuf/map_field.h
        google/protobuf/message.h google/protobuf/repeated_field.h
    """,
    "grpcpp/": "grpcpp/grpcpp.h",
    "gtest/": "gmock/gmock.h gtest/gtest.h",
    "gmock/": "gmock/gmock.h gtest/gtest.h",
}
# With fewer, precompiling takes longer than it saves.
MIN_SOURCES = 3

# The flags and the headers.
Recipe = tuple[tuple[str, ...], tuple[str, ...]]


def recipe_of(command: list[str], texts: Iterable[str]) -> Recipe:
    flags = []
    rest = iter(command[1:])
    for flag in rest:
        if flag in ("-c", "-iquote", "-isystem"):
            next(rest)  # The source, or a folder that only some targets search.
        else:
            flags.append(flag)
    text = "".join(texts)
    lists = [COMMON, *(headers for key, headers in HEAVY.items() if key in text)]
    return tuple(flags), tuple(dict.fromkeys(" ".join(lists).split()))


def make(recipes: Mapping[str, Recipe], folder: Path, pool: Executor) -> dict[str, list[str]]:
    """From each source's recipe to clang-tidy's further flags for it."""
    wanted = list(recipes.values())
    shared = [recipe for recipe in set(wanted) if wanted.count(recipe) >= MIN_SOURCES]

    def precompile(number: int, recipe: Recipe) -> list[str]:
        flags, headers = recipe
        header, result = folder / f"{number}.h", folder / f"{number}.pch"
        header.write_text("".join(f"#include <{name}>\n" for name in headers))
        options = ["-xc++-header", "-w", "-fpch-instantiate-templates"]
        subprocess.run(["clang-22", *options, *flags, header, "-o", result], check=True)
        return ["--extra-arg=-include-pch", f"--extra-arg={result}"]

    made = dict(zip(shared, pool.map(precompile, range(len(shared)), shared), strict=True))
    return {source: made.get(recipe, []) for source, recipe in recipes.items()}
