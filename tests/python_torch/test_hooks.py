"""load_into on modules with hooks: what load_state_dict gives, or an error that names them."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

from tests.support.torch_module import Net, assert_equal, on_meta, random_state, save_in, without
from weightlift._fill import Stored
from weightlift._torch_targets import match
from weightlift.torch import load_into


def stored(*keys):
    torch.manual_seed(1)
    return {f"part.{key}": torch.rand(3, 3) for key in keys}


def model_of(part):
    return nn.ModuleDict({"part": part})


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.zeros(3, 3))
        self.register_buffer("b", torch.ones(3, 3))


def pre_hooked(hook):
    def make():
        part = Pair()
        part.register_load_state_dict_pre_hook(lambda own, state, at, *_: hook(own, state, at))
        return model_of(part)

    return make


def with_methods(**methods):
    return lambda: model_of(type("Custom", (Pair,), methods)())


def after_loading(step):
    def load(self, *arguments):
        Pair._load_from_state_dict(self, *arguments)
        step(self, *arguments)

    return with_methods(_load_from_state_dict=load)


def save_hooked(hook):
    def make():
        part = Pair()
        part.register_state_dict_post_hook(lambda own, state, at, _: hook(own, state, at))
        return model_of(part)

    return make


def assert_as_load_state_dict(make, state, folder, strict=True, device="cpu"):
    oracle = make()
    with torch.device(device):
        model = make()
    path = save_in(folder, state)
    expected = oracle.load_state_dict(load_file(path / "model.safetensors"), strict=strict)
    with warnings.catch_warnings(action="error"):
        missing, unexpected = load_into(model, path, strict=strict)
    assert (missing, sorted(unexpected)) == (expected[0], sorted(expected[1]))
    for tensors in nn.Module.named_parameters, nn.Module.named_buffers:
        assert_equal(tensors(model), tensors(oracle))
    return model


def rename(own, state, at):
    state[f"{at}a"] = state.pop(f"{at}old")


def swap(own, state, at):
    state[f"{at}a"], state[f"{at}b"] = state[f"{at}b"], state[f"{at}a"]


def grow(own, state, at):
    own.b = torch.empty(state[f"{at}b"].shape)


def copy_by_hand(self, state, at, *_):
    self.a.data.copy_(state[f"{at}x"])
    self.b.copy_(state[f"{at}y"])


SUPPORTED = {
    "rename": (pre_hooked(rename), stored("old", "b")),
    "swap": (pre_hooked(swap), stored("a", "b")),
    "drop": (pre_hooked(lambda own, state, at: state.pop(f"{at}old")), stored("a", "b", "old")),
    "repeat": (pre_hooked(lambda own, s, at: s.update({f"{at}b": s[f"{at}a"]})), stored("a")),
    "default": (pre_hooked(lambda own, s, at: s.setdefault(f"{at}b", torch.eye(3))), stored("a")),
    "overrule": (pre_hooked(lambda _, s, at: s.update({f"{at}b": torch.eye(3)})), stored("a", "b")),
    "grow": (pre_hooked(grow), stored("a") | {"part.b": torch.rand(5)}),
    "pass on": (after_loading(lambda *_: None), stored("a", "b")),
    "copy by hand": (with_methods(_load_from_state_dict=copy_by_hand), stored("x", "y")),
    "save swapped": (save_hooked(swap), stored("a", "b")),
    "save transposed": (
        save_hooked(lambda own, s, at: s.update({f"{at}a": own.a.T})),
        stored(*"ab"),
    ),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("case", SUPPORTED)
def test_hooks_that_only_move_entries_have_their_effect(tmp_path, case, device):
    assert_as_load_state_dict(*SUPPORTED[case], tmp_path, device=device)


@pytest.mark.parametrize(
    ("case", "unproven"), [("rename", []), ("default", ["part.b"]), ("grow", ["part.b"])]
)
def test_what_a_hook_makes_up_does_not_prove_a_checkpoint_whole(case, unproven):
    make, state = SUPPORTED[case]
    tensors = {name: Stored("F32", tuple(value.shape)) for name, value in state.items()}
    assert match(make(), tensors, None, True, lambda _: False).unproven == unproven


def test_hooks_decide_what_is_missing_and_unexpected(tmp_path):
    excusing = after_loading(lambda own, state, at, _, __, missing, *rest: missing.remove(f"{at}b"))
    keeping = pre_hooked(lambda own, state, at: state.setdefault(f"{at}b", own.b))
    for make in excusing, keeping:
        assert_as_load_state_dict(make, stored("a"), tmp_path)
    dropping, state = pre_hooked(lambda own, state, at: state.pop(f"{at}b")), stored(*"abc")
    assert_as_load_state_dict(dropping, state, tmp_path, strict=False)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"part.b".*Unexpected key.*"part.c"'):
        load_into(dropping(), save_in(tmp_path, state))


def test_a_hook_runs_once_and_the_module_is_left_as_it_was_built(tmp_path):
    calls = []
    model = pre_hooked(lambda own, state, at: calls.append(sorted(state)))()
    model.part.register_load_state_dict_post_hook(lambda own, _: calls.append(own.a.sum().item()))
    attributes = [set(vars(module)) for module in model.modules()]
    load_into(model, save_in(tmp_path, state := stored("a", "b")))
    assert calls == [["part.a", "part.b"], state["part.a"].sum().item()]
    assert [set(vars(module)) for module in model.modules()] == attributes


def changing(change):
    return pre_hooked(lambda own, state, at: state.update({f"{at}a": change(own, state[f"{at}a"])}))


def swallow(own, value):
    try:
        return value * 2
    except Exception:
        return value


def fail(own, state, at, metadata, strict, missing, unexpected, errors):
    errors.append("part is too old")


NEEDING_VALUES = {
    "transpose": changing(lambda own, value: value.t()),
    "attribute": changing(lambda own, value: value.T),
    "in place": changing(lambda own, value: value.mul_(2)),
    "in a list": changing(lambda own, value: torch.stack([value, value]).sum(0)),
    "numpy": changing(lambda own, value: torch.from_numpy(value.numpy() + 1)),
    "swallowed": changing(swallow),
    "from the module": changing(lambda own, value: own.b),
    "keep": pre_hooked(lambda own, state, at: setattr(own, "kept", state[f"{at}a"])),
    "assign": pre_hooked(lambda own, state, at: setattr(own, "b", state[f"{at}b"])),
    "assign data": pre_hooked(lambda own, state, at: setattr(own.a, "data", state[f"{at}a"])),
    "scale afterwards": after_loading(lambda own, *_: own.a.data.mul_(2)),
    "cache afterwards": after_loading(lambda own, *_: setattr(own, "sum", own.a.sum())),
    "extra state": with_methods(
        get_extra_state=lambda own: own.b, set_extra_state=lambda own, value: own.b.add_(value)
    ),
}


def state_for(case):
    return stored("a", "b", *["_extra_state"] * (case == "extra state"))


@pytest.mark.parametrize("case", NEEDING_VALUES)
def test_hooks_that_need_values_get_them(tmp_path, case):
    model = assert_as_load_state_dict(NEEDING_VALUES[case], state_for(case), tmp_path)
    assert {type(one) for one in vars(model.part).values() if torch.is_tensor(one)} <= {
        torch.Tensor
    }


@pytest.mark.parametrize("case", NEEDING_VALUES)
def test_with_names_they_are_refused_by_module_and_change_nothing(tmp_path, case):
    model = NEEDING_VALUES[case]()
    attributes = set(vars(model.part))
    with pytest.raises(RuntimeError, match=r'Cannot load the module "part" \((Pair|Custom)\)'):
        load_into(model, save_in(tmp_path, state_for(case)), names={})
    assert_equal({"a": model.part.a, "b": model.part.b}, Pair().state_dict())
    assert set(vars(model.part)) == attributes


def test_beside_such_a_hook_keys_and_ties_are_still_checked(tmp_path):
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"part.c"'):
        load_into(NEEDING_VALUES["transpose"](), save_in(tmp_path, stored("a", "b", "c")))
    tied = NEEDING_VALUES["transpose"]()
    tied.part.b = tied.part.a.data
    with pytest.raises(RuntimeError, match=r'"part.a" and "part.b": they are tied'):
        load_into(tied, save_in(tmp_path, stored("a", "b")))


def test_the_state_dict_loads_without_the_hooks(tmp_path):
    model, state = NEEDING_VALUES["transpose"](), stored("a", "b")
    load_into(model.state_dict(), save_in(tmp_path, state))
    assert_equal(model.state_dict(), state)


def test_a_hooks_own_objection_is_raised(tmp_path):
    path = save_in(tmp_path, stored("a", "b"))
    with pytest.raises(RuntimeError, match="part is too old"):
        load_into(after_loading(fail)(), path, strict=False)
    with pytest.raises(RuntimeError, match=r'the module "part" \(Pair\): ZeroDivisionError'):
        load_into(changing(lambda own, value: 1 / 0)(), path)
    model = model_of(Pair())
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.append("more"))
    with pytest.raises(RuntimeError, match=r'Missing key.*"more"'):
        load_into(model, path)


@pytest.mark.parametrize(
    ("step", "refusal"),
    [
        (lambda own, *_: own.b.copy_(torch.eye(3)), 'also gives "part.b" values of its own'),
        (lambda own, *_: setattr(own, "b", torch.eye(3)), "a load hook copies it into a tensor"),
    ],
)
def test_copies_that_depend_on_their_order(tmp_path, step, refusal):
    assert_as_load_state_dict(after_loading(step), stored("a", "b"), tmp_path)
    with pytest.raises(RuntimeError, match=refusal):
        load_into(after_loading(step)(), tmp_path, names={})


def test_the_post_hook_of_a_shared_module_has_its_effect_once(tmp_path):
    def double(own, _):
        own.b.mul_(2)

    def make():
        (part := Pair()).register_load_state_dict_post_hook(double)
        return nn.ModuleDict({"x": model_of(part), "y": model_of(part)})

    state = {f"{at}.{key}": value for at in "xy" for key, value in stored("a", "b").items()}
    assert_as_load_state_dict(make, state, tmp_path)


@pytest.mark.parametrize("returns", [True, False])
def test_an_override_of_load_state_dict(tmp_path, returns):
    class Prefixed(nn.ModuleDict):
        def load_state_dict(self, state, **options):
            keys = super().load_state_dict({f"part.{k}": v for k, v in state.items()}, **options)
            return keys if returns else None

    model, state = Prefixed({"part": Pair()}), {"a": torch.rand(3, 3), "c": torch.rand(1)}
    assert load_into(model, save_in(tmp_path, state), strict=False) == (["part.b"], ["part.c"])
    assert torch.equal(model.part.a, state["a"])


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("swapping", [False, True])
def test_weight_norm_takes_its_old_names(tmp_path, device, swapping):
    def make():
        return parametrizations.weight_norm(nn.Conv1d(2, 4, 3))

    state = {
        "weight_g": torch.rand(4, 1, 1),
        "weight_v": torch.rand(4, 2, 3),
        "bias": torch.rand(4),
    }
    torch.__future__.set_swap_module_params_on_conversion(swapping)
    try:
        assert_as_load_state_dict(make, state, tmp_path, device=device)
        assert torch.__future__.get_swap_module_params_on_conversion() == swapping
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(3, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(3, 4)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 4)),
        torch.ao.quantization.FakeQuantize,
    ],
)
def test_torchs_own_modules_load(tmp_path, make):
    state = {key: (9 * torch.rand(v.shape)).to(v.dtype) for key, v in make().state_dict().items()}
    assert_as_load_state_dict(make, state, tmp_path)


def test_a_spectral_norm_that_must_be_solved_for(tmp_path):
    state = without(nn.utils.spectral_norm(nn.Linear(3, 4)).state_dict(), "weight_v")
    state["weight"] = torch.rand(4, 3)
    assert_as_load_state_dict(
        lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), state, tmp_path, False
    )


def test_ties_names_counters_and_wrappers_work_beside_a_hook(tmp_path):
    net, state = on_meta(Net, tied=True), random_state()
    net.body = checkpoint_wrapper(net.body)
    net.register_load_state_dict_pre_hook(lambda *_: None)
    kept = without(state, "head.weight", "body.1.num_batches_tracked")
    path = save_in(
        tmp_path, {f"net.{k}": v for k, v in kept.items()} | {"body.0.bias": torch.ones(6)}
    )

    def names(key):
        return None if key == "body.0.bias" else f"net.{key}"

    result = load_into(net, path, names=names, strict=False, init=lambda _, t: t.fill_(7))
    assert (result.missing_keys, sorted(result[1])) == ([], ["body.0.bias", "net.body.0.bias"])
    others = {"body.0.bias": torch.full((6,), 7.0), "body.1.num_batches_tracked": torch.tensor(0)}
    assert_equal(net.state_dict(), state | others | {"head.weight": state["embed.weight"]})
    with pytest.raises(RuntimeError, match=r'"embed.weight" and "head.weight": they are tied'):
        load_into(net, save_in(tmp_path, state))
