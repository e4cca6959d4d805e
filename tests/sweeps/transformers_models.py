"""Compares from_pretrained, load_into and save with transformers' own, for each model type."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import weightlift.torch
from tests.support import saved
from tests.sweeps import tiny_models
from tests.sweeps.tally import Tally, one_line
from tests.sweeps.tiny_models import differing, tensors_of


def seeded(load):
    """Some models draw buffers, or weights that they do not save, at random."""
    torch.manual_seed(1)
    return load()


def compare(kind, folder, reference, reports):
    """What differs from `reference`."""
    expected = tensors_of(reference)
    ours = seeded(lambda: weightlift.torch.from_pretrained(kind, folder, report=reports.append))
    problems = [f"from_pretrained: {name}" for name in differing(tensors_of(ours), expected)]
    problems += [
        name for name, one in ours.named_parameters() if type(one) is not torch.nn.Parameter
    ]

    with torch.device("meta"):
        empty = kind._from_config(kind.config_class.from_pretrained(folder), dtype=reference.dtype)
    for name, tensor in tensors_of(empty).items():  # Such as those that it keeps in float32.
        if name in expected and tensor.dtype != expected[name].dtype:
            tensor.data = tensor.data.to(expected[name].dtype)
    seeded(lambda: weightlift.torch.load_into(empty, folder))
    problems += [f"load_into: {name}" for name in differing(tensors_of(empty), expected)]
    return problems + [f"save: {name}" for name in differing(*both_saves(reference))]


def both_saves(model):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        weightlift.torch.save(model, ours)
        model.save_pretrained(theirs)
        stored = load_file(f"{theirs}/model.safetensors")
        return saved.read(Path(ours)), stored


def sweep(names, prepare):
    """`prepare` gives a name's class and folder, and may use a scratch folder."""
    tally = Tally()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                kind, folder = prepare(name, scratch)
                load = functools.partial(kind.from_pretrained, folder, output_loading_info=True)
                reference, found = seeded(load)
                if any(found.values()):
                    raise ValueError(f"transformers itself reports {found}")
            except Exception as error:
                tally.skip(name, error)
                continue
            reports = []
            try:
                problems = compare(kind, folder, reference, reports)
            except Exception as error:
                problems = [one_line(error)]
            tally.add(name, problems, reports)
    return tally.conclude()


def tiny(model_type, folder):
    return tiny_models.save(model_type, folder), folder


def main():
    parser = argparse.ArgumentParser(prog="./run sweep transformers", description=__doc__)
    parser.add_argument("types", nargs="*", help="by default all")
    return sweep(parser.parse_args().types or tiny_models.model_types(), tiny)


if __name__ == "__main__":
    sys.exit(main())
