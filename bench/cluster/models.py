"""The checkpoints in the store, their layouts, and what each host should hold of them."""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import deserialize

from bench import checkpoints, rig

RULES = Path(__file__).with_name("tensor_parallel.json")
LAYOUTS = {"replicate": "replicate", "fsdp": "fsdp", "tp": str(RULES)}  # With weightlift's word.
INDEX = "model.safetensors.index.json"

Digests = dict[tuple[str, int], str]  # By tensor and host.


@dataclass(frozen=True)
class Model:
    folder: Path

    @property
    def mounted(self) -> str:
        return f"{rig.MOUNT}/{self.folder.name}"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def write(store: Path, name: str, shapes: checkpoints.Shapes, files: int = 1) -> Model:
    """A folder as Hugging Face lays it out. An earlier one of this name is kept."""
    model = Model(store / name)
    if (model.folder / INDEX).exists():
        return model
    shutil.rmtree(model.folder, ignore_errors=True)
    model.folder.mkdir(parents=True)
    names = list(shapes)
    weight_map: dict[str, str] = {}
    for i in range(files):
        part = names[i * len(names) // files : (i + 1) * len(names) // files]
        file = f"model-{i + 1:05}-of-{files:05}.safetensors"
        path = checkpoints.generate(model.folder, {n: shapes[n] for n in part}).path
        path.with_suffix(".json").unlink()
        path.rename(model.folder / file)
        weight_map |= dict.fromkeys(part, file)
    (model.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return model


def llama(store: Path, small: bool) -> Model:
    """Llama-3-8B's layers at a quarter of their width, as many as make 513 MB."""
    shrink = 16 if small else 4
    width, key_width, hidden, vocabulary = (n // shrink for n in (4096, 1024, 14_336, 128_256))
    shapes = checkpoints.decoder_shapes(14, width, key_width, hidden, vocabulary)
    shapes["lm_head.weight"] = [vocabulary, width]
    return write(store, f"llama-{width}", shapes, files=4)


@functools.cache
def tensor_parallel_rules() -> Any:
    return json.loads(RULES.read_text())["rules"]


def split_dimension(layout: str, tensor: str) -> int | None:
    if layout != "tp":
        return 0 if layout == "fsdp" else None
    rules = (rule for rule in tensor_parallel_rules() if re.fullmatch(rule["match"], tensor))
    return next((int(rule["split"][0]["dim"]) for rule in rules), None)


@functools.cache
def expected_digests(model: Model, layout: str, hosts: int) -> Digests:
    digests: Digests = {}
    for path in model.files:
        for name, tensor in deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
            whole = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
            dimension = split_dimension(layout, name)
            shards = [whole] if dimension is None else np.split(whole, hosts, dimension)
            each = [hashlib.sha256(shard.tobytes()).hexdigest() for shard in shards]
            digests |= {(name, host): each[host % len(each)] for host in range(hosts)}
    return digests


def verify(who: str, shards: Iterable[Any], model: Model, layout: str, hosts: int) -> None:
    """Raises unless `shards`, in the form of weightlift's report, are the reference's."""
    found = {(shard["name"], shard["global_device"]): shard["sha256"] for shard in shards}
    if found != expected_digests(model, layout, hosts):
        raise RuntimeError(f"{who} loaded wrong bytes ({layout}, {hosts} hosts)")
