"""Nested state is saved, and load_into restores it."""

import collections
import copy
import math
import random

import numpy as np
import pytest
import torch

from tests.support.saved import assert_same, read
from weightlift.torch import load_into, save

VALUES = {
    "step": 7,
    "none": None,
    "nested": {"best": math.inf, 3: [(1, 2.5), "x"], "empty": {}},
    "kinds": [b"\0\xff", {1, 2}, torch.bfloat16, collections.Counter(a=2), True, 2**80],
    "random": random.Random(1).getstate(),
}


def test_values_come_back_with_their_types(tmp_path):
    generator = np.random.RandomState(1)
    save(
        VALUES
        | {"numpy": generator.get_state(), "pair": (torch.ones(2), 5), "late": torch.ones(1)},
        tmp_path,
    )
    state = dict.fromkeys([*VALUES, "late"]) | {"pair": (torch.zeros(2), 0)}
    state["numpy"] = np.random.RandomState(2).get_state()
    assert load_into(state, tmp_path) == ([], [])
    assert repr({key: state[key] for key in VALUES}) == repr(VALUES)
    assert (state["pair"][0].tolist(), state["pair"][1], state["late"].item()) == ([1, 1], 5, 1)
    (restored := np.random.RandomState()).set_state(state["numpy"])
    assert restored.rand() == generator.rand()


def training(kind, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1].parameters()}]
    optimiser = kind(groups, lr=0.01, **({"momentum": 0.9} if kind is torch.optim.SGD else {}))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimiser, [2, 4])
    return {"model": model, "optimiser": optimiser, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(20.0).view(5, 4).sin()).pow(3).sum().backward()
        state["optimiser"].step()
        state["optimiser"].zero_grad()
        state["scheduler"].step()
    return state["model"].state_dict()


@pytest.mark.parametrize(("saved_after", "own_steps"), [(3, 0), (3, 1), (0, 0)])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor])
def test_training_goes_on_exactly(tmp_path, kind, saved_after, own_steps):
    first, second = training(kind, 0), training(kind, 1)
    train(first, saved_after)
    train(second, own_steps)
    save(first, tmp_path)
    assert load_into(second, tmp_path) == ([], [])
    assert_same(train(second, 3), train(first, 3))


def test_an_optimiser_alone_and_as_its_state_dict(tmp_path):
    first, second, third = (training(torch.optim.AdamW, seed) for seed in range(3))
    train(first, 2)
    save(first["optimiser"].state_dict(), tmp_path, dtype="bf16")
    expected = first["optimiser"].state_dict()
    load_into(second["optimiser"], tmp_path)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        load_into(third["optimiser"].state_dict(), tmp_path)
    train(third, 1)
    load_into(state := third["optimiser"].state_dict(), tmp_path)
    for found in second["optimiser"].state_dict(), state:
        torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)
        assert found["param_groups"] == expected["param_groups"]


def test_a_cast_is_for_the_weights_alone(tmp_path):
    train(state := training(torch.optim.AdamW, 0), 1)
    save(state, tmp_path, dtype="bf16")
    types = {name: tensor.dtype for name, tensor in read(tmp_path).items()}
    assert types["model.0.weight"] == torch.bfloat16
    assert {dtype for name, dtype in types.items() if ".state." in name} == {torch.float32}


def test_a_mismatch_changes_nothing(tmp_path):
    train(saved := training(torch.optim.AdamW, 0), 1)
    save(saved | {"step": 1}, tmp_path)
    state = training(torch.optim.AdamW, 1) | {"step": 0, "epoch": 0}
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(RuntimeError, match=r'Missing key.*"epoch"'):
        load_into(state, tmp_path)
    assert_same(state["model"].state_dict(), before)
    assert (state["step"], len(state["optimiser"].state)) == (0, 0)
    assert load_into(state, tmp_path, strict=False).missing_keys == ["epoch"]
    assert (state["step"], state["epoch"]) == (1, 0)


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_the_extra_state_of_a_module(tmp_path):
    saved, model = Counting(2, 2), Counting(2, 2)
    saved.calls = 5
    save(saved, tmp_path)
    load_into(model, tmp_path)
    assert model.calls == 5
    assert torch.equal(model.weight, saved.weight)
