"""Reads a saved checkpoint with the reference library."""

import json

import torch
from safetensors.torch import load_file

INDEX = "model.safetensors.index.json"


def read(folder):
    """Every tensor, from the file that the index names."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {name: load_file(folder / name) for name in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {name: files[file][name] for name, file in weight_map.items()}


def bits(tensor):
    own = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    data = own.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), data


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if bits(found[name]) != bits(expected[name])] == []


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
