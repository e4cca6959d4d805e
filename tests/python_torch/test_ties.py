"""load_into, where tensors that share memory are stored under several names."""

import itertools

import pytest
import torch

from tests.support.torch_module import Net, assert_equal, random_state, save_in
from weightlift.torch import load_into


@pytest.fixture
def state():
    state = random_state()
    return state | {"head.weight": state["embed.weight"].clone()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("strict", [True, False])
def test_copies_that_differ_in_one_element_are_refused_before_any_write(
    state, tmp_path, device, strict
):
    with torch.device(device):
        net = Net(tied=True)
    before = {key: (value.clone(), value._version) for key, value in net.state_dict().items()}
    state["head.weight"][-1, -1] += 1
    with pytest.raises(RuntimeError, match=r'"embed.weight" and "head.weight": they are tied') as e:
        load_into(net, save_in(tmp_path, state), strict=strict)
    assert "undefined" not in str(e.value)
    for key, value in net.state_dict().items():
        assert value.is_meta if device == "meta" else torch.equal(value, before[key][0])
        assert value._version == before[key][1]


def test_the_cure_that_the_error_names_works(tmp_path):
    net, state = Net(tied=True), random_state()
    load_into(net, save_in(tmp_path, state), names={"head.weight": None}, strict=False)
    assert_equal(net.state_dict(), state | {"head.weight": state["embed.weight"]})


def test_equal_copies_may_hold_nans_and_differ_in_type(tmp_path):
    values = torch.tensor([1.5, torch.nan, -torch.inf], dtype=torch.bfloat16)
    memory = torch.zeros(3)
    load_into({"a": memory, "b": memory}, save_in(tmp_path, {"a": values, "b": values.float()}))
    torch.testing.assert_close(memory, values.float(), equal_nan=True)


def test_the_first_report_is_that_of_the_model(state, tmp_path):
    reports = load_into(Net(tied=True), save_in(tmp_path, state)).reports
    assert [int(report["tensors"]) for report in reports] == [len(state) - 2, 2]


def test_names_that_send_several_stored_tensors_to_one(tmp_path):
    path = save_in(tmp_path, {"x": torch.ones(4), "y": torch.ones(4), "z": torch.arange(4.0)})
    memory = torch.zeros(4)
    target = dict.fromkeys("abc", memory)
    with pytest.raises(RuntimeError, match='"a" from "x" and "c" from "z"'):
        load_into(target, path, names={"a": "x", "b": "y", "c": "z"})
    assert not memory.any()
    load_into(target, path, names={"a": "x", "b": "y", "c": "x"}, strict=False)
    assert memory.tolist() == [1] * 4


VIEWS = {
    "whole": lambda memory: memory,
    "transposed": lambda memory: memory.T,
    "rows": lambda memory: memory[1:3],
    "even": lambda memory: memory[:, ::2],
    "odd": lambda memory: memory[:, 1::2],
    "one": lambda memory: memory[2, 2],
    "bytes": lambda memory: memory.view(torch.uint8)[2, 7:10],
    "conjugate": lambda memory: memory.view(torch.complex64).conj(),
}


@pytest.mark.parametrize("pair", list(itertools.combinations(VIEWS, 2)), ids="+".join)
def test_overlapping_views_load_only_if_each_keeps_its_values(tmp_path, pair):
    def views(memory):
        return {name: VIEWS[name](memory) for name in pair}

    def stored(memory):
        contiguous = torch.contiguous_format
        return {
            k: v.resolve_conj().clone(memory_format=contiguous) for k, v in views(memory).items()
        }

    torch.manual_seed(0)
    first, second = (stored(torch.rand(4, 4)) for _ in range(2))
    for state in first, first | {pair[1]: second[pair[1]]}:
        actual, expected = torch.zeros(4, 4), torch.zeros(4, 4)
        for name, view in views(expected).items():
            view.copy_(state[name])
        if all(torch.equal(value, state[name]) for name, value in stored(expected).items()):
            load_into(views(actual), save_in(tmp_path, state))
            assert torch.equal(actual, expected)
        else:
            assert state is not first
            with pytest.raises(RuntimeError, match=f'"{pair[0]}" and "{pair[1]}"'):
                load_into(views(actual), save_in(tmp_path, state))
            assert not actual.any()


def test_of_many_overlapping_meta_views_the_two_that_differ_are_named(tmp_path):
    whole = torch.empty(3, 2, device="meta")
    target = {"first": whole[0], "whole": whole, "second": whole[1], "third": whole[2]}
    state = {key: torch.ones(value.shape) for key, value in target.items()}
    with pytest.raises(RuntimeError, match='"whole" and "third"'):
        load_into(target, save_in(tmp_path, state | {"third": torch.zeros(2)}))
    assert all(value.is_meta for value in target.values())
