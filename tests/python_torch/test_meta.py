"""How load_into materialises meta tensors."""

import weakref

import pytest
import torch
from torch import nn

from tests.support.torch_module import Net, assert_equal, on_meta, random_state, save_in, without
from weightlift.torch import load_into


@pytest.fixture
def state():
    return random_state()


def test_a_meta_module_keeps_its_parameters_and_their_properties(state, tmp_path):
    class Marked(nn.Parameter):
        pass

    net = on_meta(Net)
    net.head.weight = Marked(net.head.weight.data, requires_grad=False)
    net.embed.weight.note = "kept"
    net.body[0].weight = nn.Parameter(torch.empty(6, 6, device="meta").T.clone())
    before = [(id(p), type(p), p.requires_grad, p.stride()) for p in net.parameters()]
    load_into(net, save_in(tmp_path, state), device="cpu")
    assert_equal(net.state_dict(), state)
    assert [(id(p), type(p), p.requires_grad, p.stride()) for p in net.parameters()] == before
    assert net.embed.weight.note == "kept"
    net.head(net.body(net.embed(torch.arange(3)))).sum().backward()
    assert net.embed.weight.grad is not None


def test_a_meta_batch_norm_needs_no_stored_counter(state, tmp_path):
    net = on_meta(Net)
    load_into(net, save_in(tmp_path, without(state, "body.1.num_batches_tracked")))
    assert net.body[1].num_batches_tracked.item() == 0


def test_a_parameter_that_cannot_be_swapped_is_replaced_wherever_it_is(state, tmp_path):
    net = on_meta(Net, tied=True)
    reference = weakref.ref(net.embed.weight)
    load_into(net, save_in(tmp_path, without(state, "head.weight")))
    assert reference() is not net.embed.weight
    assert net.head.weight is net.embed.weight
    assert isinstance(net.head.weight, nn.Parameter)
    assert torch.equal(net.head.weight, state["embed.weight"])


def test_meta_views_of_one_storage_go_on_sharing_it(tmp_path):
    whole = torch.empty(2, 3, device="meta")
    target = {"whole": whole, "row": whole[1]}
    load_into(target, save_in(tmp_path, {"whole": torch.ones(2, 3), "row": torch.ones(3)}))
    target["row"].zero_()
    assert target["whole"].tolist() == [[1, 1, 1], [0, 0, 0]]


def test_an_unfilled_meta_tensor_is_named(state, tmp_path):
    net = on_meta(Net, table=True)
    net.body.scale = torch.ones(1, device="meta")
    path = save_in(tmp_path, without(state, "head.weight"))
    for init in None, lambda name, tensor: None:
        with pytest.raises(
            RuntimeError, match=r'Meta tensor.*"table", "body.scale", "head.weight"'
        ):
            load_into(net, path, strict=False, init=init)
    assert all(tensor.is_meta for tensor in net.state_dict().values())


@pytest.mark.parametrize(
    "init",
    [
        lambda name, tensor: torch.full((4,), 7),
        lambda name, tensor: nn.init.constant_(tensor, 7),
        lambda name, tensor: tensor.numpy().fill(7),
        lambda name, tensor: setattr(tensor, "data", torch.full((4,), 7.0)),
    ],
)
def test_init_fills_the_rest(state, tmp_path, init):
    net = on_meta(Net, table=True)
    load_into(net, save_in(tmp_path, state), init=init)
    assert_equal(net.state_dict(), state)
    assert net.table.tolist() == [7] * 4


def test_init_must_return_the_right_shape(state, tmp_path):
    with pytest.raises(ValueError, match=r'"table".*shape \[4\]'):
        load_into(on_meta(Net, table=True), save_in(tmp_path, state), init=lambda *_: torch.ones(1))
