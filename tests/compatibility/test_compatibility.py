"""What a release accepted, every later one accepts. The files in compatibility/ only grow."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests.compatibility import surface
from tests.support.command import BUILT, load, weightlift
from tests.support.oracle import mesh_flag, reported_shards
from weightlift.torch import load_into

FOLDER = Path(surface.__file__).parent
SHAPES = {
    "embed": (10, 4),
    "head": (5, 6),
    "fused": (16, 3),
    "fused_scale": (8, 1),
    "norm": (5,),
    "step": (),
    **{f"layers.{i}.{part}": (rows, 2) for i in range(3) for part, rows in [("q", 10), ("k", 4)]},
    **{f"experts.{i}": (2, 3) for i in range(3)},
}


def write_checkpoint(path):
    """No two elements are equal, and a cast has to round them."""
    arrays = {
        name: np.array((np.arange(math.prod(shape)) + 100 * i) / 3, np.float32).reshape(shape)
        for i, (name, shape) in enumerate(SHAPES.items())
    }
    save_file(arrays, path)
    return path


def by_tensor(shards, devices):
    """For each device, the type, the shape and the start of the digest, or None."""
    table = {name: [None] * devices for name, _ in shards}
    for (name, device), (dtype, shape, digest) in shards.items():
        table[name][device] = f"{dtype} {shape} {digest[:8]}"
    return table


@pytest.mark.parametrize("name", [path.name.split(".")[0] for path in FOLDER.glob("*.layout.json")])
def test_a_frozen_layout_gives_its_frozen_shards(tmp_path, name):
    frozen = json.loads((FOLDER / f"{name}.shards.json").read_text())
    devices = math.prod(frozen["mesh"].values())
    flags = [
        "--layout",
        FOLDER / f"{name}.layout.json",
        mesh_flag(frozen["mesh"]),
        *frozen["flags"],
    ]
    path = write_checkpoint(tmp_path / "model.safetensors")
    report = load(path, *flags, devices=f"{devices}xcpu").report()
    assert by_tensor(reported_shards(report), devices) == frozen["shards"]
    warned = [name for name in SHAPES if any(f"'{name}'" in text for text in report["warnings"])]
    assert warned == frozen["warned_of"]


def test_the_frozen_layouts_use_every_frozen_field():
    pattern = r"field weightlift\.v1\.(\w+)\.(\w+) = \d+ (?:\w+ )?(?:weightlift\.v1\.)?(\w+)"
    types = {}
    for match in filter(None, map(re.compile(pattern).fullmatch, surface.frozen())):
        types.setdefault(match[1], {})[match[2]] = match[3]

    def unused(message, values):
        for field, kind in types[message].items():
            given = [value[field] for value in values if field in value]
            if not given:
                yield f"{message}.{field}"
            elif kind in types:
                lists = [one if isinstance(one, list) else [one] for one in given]
                yield from unused(kind, [item for items in lists for item in items])

    layouts = [json.loads(path.read_text()) for path in FOLDER.glob("*.layout.json")]
    assert list(unused("Layout", layouts)) == []
    assert list(unused("Layout", [{"rules": [{"split": [{}]}]}])).count("Split.block") == 1


def test_a_frozen_cpp_program_builds_and_attaches(tmp_path):
    path = write_checkpoint(tmp_path / "model.safetensors")
    flags = ["--devices", "2xcpu", "--layout", "fsdp", "--name", "m"]
    done = weightlift("load", path, *flags, "--", BUILT / "tests/frozen_client")
    assert done.succeeded().stdout.splitlines() == [
        "m 1 cpu:1 [] 1 fsdp=2 15",
        "head F32 48 39.3333 2,6 5,6 3,0 3,0 0,0 2,6",
    ]


def test_the_public_surface_has_only_grown():
    frozen, current = set(surface.frozen()), set(surface.current())
    assert sorted(frozen - current) == []
    assert sorted(current - frozen) == [], "run ./run exec python -m tests.compatibility.surface"


def test_a_frozen_save_loads_and_is_checked(tmp_path):
    saved = shutil.copytree(FOLDER / "saved", tmp_path / "saved")
    [file] = saved.glob("*.safetensors")
    assert load(saved).report()["checked_files"] == [file.name]
    state = {"weight": torch.zeros(2, 3), "settings": None}
    load_into(state, saved)
    assert state.pop("weight").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state == {"settings": {"betas": (0.9, 0.95), 1: [None, b"x", {2}, torch.bfloat16]}}
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert weightlift("verify", saved).status == 1
