"""load_into on one process, against load_state_dict of what safetensors reads."""

import copy
import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.support import checkpoints
from tests.support.torch_module import Net, assert_equal, on_meta, random_state, save_in, without
from weightlift.torch import load_into


@pytest.fixture
def state():
    return random_state()


@pytest.fixture
def save(tmp_path):
    return functools.partial(save_in, tmp_path)


def test_a_module_is_filled_in_place(state, save):
    net = Net()
    addresses = [tensor.data_ptr() for tensor in net.state_dict().values()]
    result = load_into(net, save(state))
    assert_equal(net.state_dict(), state)
    assert [tensor.data_ptr() for tensor in net.state_dict().values()] == addresses
    assert result == ([], [])
    assert int(result.report["checkpoint_bytes"]) == sum(t.nbytes for t in state.values())
    assert result.report["limited_by"] == result.report["hosts"][0]["limited_by"] != ""


def test_a_state_dict_fills_its_module(state, save):
    net = Net()
    load_into(net.state_dict(), save(state))
    assert_equal(net.state_dict(), state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_dtype_and_odd_shapes(tmp_path, device):
    dtypes = [dtype for dtype in checkpoints.BITS if not dtype.startswith("F6")]
    tensors = [checkpoints.Tensor(dtype, dtype, (3, 10)) for dtype in dtypes]
    shapes = {"scalar": (), "empty": (0, 3), "large": (1025, 1025)}
    tensors += [checkpoints.Tensor(name, "F32", shape) for name, shape in shapes.items()]
    path = checkpoints.write_file(tmp_path / "all.safetensors", tensors, misalignment=3)
    expected = load_file(checkpoints.write_file(tmp_path / "aligned.safetensors", tensors))
    target = {k: torch.empty(v.shape, dtype=v.dtype, device=device) for k, v in expected.items()}
    load_into(target, path)
    for name, tensor in expected.items():
        assert (target[name].dtype, target[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (target[name], tensor))), name


def test_views_are_written_and_their_neighbours_are_not(save):
    state = {name: torch.rand(3, 4) for name in ("rows", "strided", "transposed")}
    state["conjugate"] = torch.rand(3, dtype=torch.complex64)

    def views(memory):
        conjugate = torch.view_as_complex(memory[4, :3, :2]).conj()
        parts = memory[0].flatten()[1:13].view(3, 4), memory[1, :3, ::2], memory[2, :4, :3].T
        return dict(zip(state, [*parts, conjugate], strict=True))

    actual, expected = torch.zeros(5, 8, 8), torch.zeros(5, 8, 8)
    load_into(views(actual), save(state))
    for name, view in views(expected).items():
        view.copy_(state[name])
    assert torch.equal(actual, expected)


def test_autograd_notices_the_write(state, save):
    net = Net()
    loss = net.head(torch.ones(6, requires_grad=True)).sum()
    load_into(net, save(state))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_inference_mode(state, save, device):
    with torch.inference_mode():
        with torch.device(device):
            net = Net()
        load_into(net, save(state))
    assert_equal(net.state_dict(), state)


def test_missing_and_unexpected_keys_are_those_of_load_state_dict(state, save):
    state = without(state, "body.0.bias", "body.1.num_batches_tracked") | {"extra": torch.ones(2)}
    net = Net()
    oracle = copy.deepcopy(net)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"body.0.bias".*Unexpected.*"extra"'):
        load_into(net, save(state))
    assert_equal(net.state_dict(), oracle.state_dict())

    result = load_into(net, save(state), strict=False)
    assert result == oracle.load_state_dict(state, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["body.0.bias"], ["extra"])
    assert_equal(net.state_dict(), oracle.state_dict())


def test_a_checkpoint_with_no_key_in_common(state, save):
    assert load_into({}, save({"a": torch.ones(1)}), strict=False) == ([], ["a"])


def test_all_misfits_are_named_and_nothing_changes(state, save):
    state |= {"head.weight": torch.ones(6, 11), "body.0.bias": torch.ones(7)}
    net = Net()
    net.embed = on_meta(nn.Embedding, 11, 6)
    before = net.body[0].weight.clone()
    with pytest.raises(RuntimeError) as raised:
        load_into(net, save(state), strict=False)
    assert raised.match(r'"head.weight": size mismatch: it is \[11, 6\], but stored as \[6, 11\]')
    assert raised.match(r'"body.0.bias": size mismatch: it is \[6\], but stored as \[7\]')
    assert "undefined" not in str(raised.value)
    assert net.embed.weight.is_meta
    assert torch.equal(net.body[0].weight, before)


def freed():
    tensor = torch.ones(2, 2)
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(2).expand(2, 2), "expanded"),
        (lambda: torch.eye(2).to_sparse(), "not a dense tensor"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2)), "it is a Wrapper"),
        (nn.UninitializedParameter, "lazy"),
        (freed, "freed"),
        (lambda: [1, 2], "not a parameter or buffer"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(save, make, reason):
    with pytest.raises(RuntimeError, match=f'Cannot load "w": .*{reason}'):
        load_into({"w": make()}, save({"w": torch.ones(2, 2)}))


def test_an_entry_that_a_hook_computes_loads_unless_the_model_is_on_meta(state, save):
    def double(module, entries, *_):
        entries["head.weight"] = 2 * entries["head.weight"]

    net, empty = Net(), on_meta(Net)
    for one in net, empty:
        one.register_state_dict_post_hook(double)
    load_into(net, save(state))
    assert torch.equal(net.head.weight, state["head.weight"])
    with pytest.raises(RuntimeError, match=r'"head\.weight": it is not a parameter or buffer'):
        load_into(empty, save(state))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("stored", [torch.float64, torch.half, torch.int32])
def test_other_types_and_old_scalars_load_as_in_load_state_dict(state, save, device, stored):
    state = {key: (9 * value).to(stored) for key, value in state.items()}
    state["body.1.num_batches_tracked"] = torch.tensor([5], dtype=stored)
    oracle = Net()
    oracle.load_state_dict(state)
    with torch.device(device):
        net = Net()
    load_into(net, save(state))
    torch.testing.assert_close(net.state_dict(), oracle.state_dict(), rtol=0, atol=0)


def test_any_cast_that_overflows_is_refused(save):
    path, state = save({"w": torch.tensor([1e300], dtype=torch.float64)}), {"w": torch.zeros(1)}
    with pytest.raises(ValueError, match=r'"w" to F32 makes finite values infinite'):
        load_into(state, path)
    assert state["w"].item() == 0
    load_into(state, path, allow_overflow=True)
    assert state["w"].isinf().all()


@pytest.mark.parametrize(("ours", "theirs"), [("net.", ""), ("", "module."), ("net.", "a.b.")])
def test_an_error_fits_a_screen_and_leads_with_the_prefix(save, ours, theirs):
    keys = [f"layers.{n}.{part}.weight" for n in range(200) for part in ("up", "down")]
    path = save({theirs + key: torch.ones(1) for key in keys})
    state = {ours + key: torch.empty(1, device="meta") for key in keys}
    with pytest.raises(RuntimeError) as raised:
        load_into(state, path)
    assert len(str(raised.value)) < 1000
    advice = str(raised.value).splitlines()[1].partition("Pass names=")[2].removesuffix(".")
    assert load_into(state, path, names=eval(advice)) == ([], [])


def test_post_hooks_see_the_loaded_values(state, save):
    net, seen = on_meta(Net), []
    net.head.register_load_state_dict_post_hook(lambda head, _: seen.append(head.weight.clone()))
    load_into(net, save(state))
    torch.testing.assert_close(seen, [state["head.weight"]])


def test_a_later_failure_says_that_the_contents_are_undefined(state, save):
    path, net = save(state), Net(table=True)
    net.table = torch.empty(4, device="meta")

    def init(name, tensor):  # After the checks, and before the reading.
        (path / "model.safetensors").unlink()
        return torch.ones(4)

    with pytest.raises(FileNotFoundError, match=r"safetensors.*contents .* are now undefined"):
        load_into(net, path, init=init)
    assert net.table.is_meta


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dropped", [["head.weight"], ["embed.weight"], []])
def test_tied_weights_need_one_name_and_stay_tied(state, save, device, dropped):
    with torch.device(device):
        net = Net(tied=True)
    state = without(state | {"head.weight": state["embed.weight"].clone()}, *dropped)
    assert load_into(net, save(state)) == ([], [])
    oracle = Net(tied=True)
    oracle.load_state_dict(state, strict=False)
    assert_equal(net.state_dict(), oracle.state_dict())
    assert net.head.weight is net.embed.weight

    with torch.device(device):
        entries = Net(tied=True).state_dict()
    assert load_into(entries, save(state)) == ([], [])
    assert_equal(entries, oracle.state_dict())
    assert entries["head.weight"].data_ptr() == entries["embed.weight"].data_ptr()


def test_names_by_a_function(state, save):
    net = Net()
    load_into(net, save({f"net.{k}": v for k, v in state.items()}), names="net.{}".format)
    assert_equal(net.state_dict(), state)


def test_names_by_a_dict_share_a_stored_tensor_and_leave_a_key_out(state, save):
    net = Net()
    expected = state | {"head.weight": state["embed.weight"], "body.0.bias": net.body[0].bias + 0}
    path = save(without(state, "head.weight", "body.0.bias"))
    load_into(net, path, names={"head.weight": "embed.weight", "body.0.bias": None})
    assert_equal(net.state_dict(), expected)


def test_activation_checkpointing_keeps_its_keys(state, save):
    net = on_meta(Net)
    net.body = checkpoint_wrapper(net.body)
    load_into(net, save(state))
    assert_equal(net.state_dict(), state)


@pytest.mark.slow
def test_a_compiled_module_has_the_keys_of_its_state_dict(state, save):
    net = on_meta(Net)
    compiled = torch.compile(net, backend="eager")
    with pytest.raises(RuntimeError, match=r'Missing key.*"_orig_mod.embed.weight"'):
        load_into(compiled, save(state))
    load_into(compiled, save(state), names=lambda key: key.removeprefix("_orig_mod."))
    assert_equal(net.state_dict(), state)


def test_bad_arguments(state, save, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_into(Net(), tmp_path / "nowhere")
    with pytest.raises(TypeError, match="module or a state dict"):
        load_into([], save(state))
    with pytest.raises(TypeError, match="ProcessGroup"):
        load_into(Net(), save(state), "world")
    with pytest.raises(ValueError, match="`device`"):
        load_into(on_meta(Net), save(state), device="meta")
