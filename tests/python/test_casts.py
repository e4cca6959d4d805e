"""Casts by load, stream, load_into, plan and Client, and the layout "tp" through the last two."""

import json
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightlift
from bench.checkpoints import decoder_shapes
from tests.support import checkpoints, command
from tests.support.casts import CASTS, TORCH, assert_cast, hard_values, write_values
from tests.support.checkpoints import Tensor, write_file, write_folder
from tests.support.python_package import address_of, bytes_of, contents, stored_bytes
from weightlift.torch import load_into

pytestmark = pytest.mark.filterwarnings("ignore:.*infinite")


@pytest.fixture(scope="module")
def values():
    return hard_values()


def streamed(path, **options):
    return dict(weightlift.stream(path, **options))


def filled(path, dtype, **options):
    dtype = TORCH[dtype.upper()]
    state = {
        name: torch.empty_like(stored, dtype=dtype) for name, stored in load_file(path).items()
    }
    load_into(state, path, **options)
    return state


WAYS = [weightlift.load, streamed, filled]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", CASTS)
@pytest.mark.parametrize(
    ("misalignment", "staging", "prepare"),
    [
        (0, None, checkpoints.make_cached),
        (0, "4K", checkpoints.make_cached),
        (3, "32K", checkpoints.make_cold),
    ],
)
def test_every_pattern(values, tmp_path, way, dtype, misalignment, staging, prepare):
    prepare(path := write_values(tmp_path / "f", values, misalignment))
    loaded = way(path, dtype=dtype, staging_bytes=staging, allow_overflow=True)
    for name, tensor in values.items():
        assert (loaded[name].dtype, loaded[name].shape) == (TORCH[dtype.upper()], tensor.shape)
        assert_cast(bytes_of(loaded[name]), tensor, loaded[name].dtype)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_large_tensors_are_aligned_for_their_new_type(tmp_path, way, framework):
    source = torch.rand(700, 1001).half()
    path = write_values(tmp_path / "f", {"w": source}, misalignment=2)
    array = way(path, framework=framework, dtype="f32")["w"]
    assert (array.dtype, array.shape, address_of(array) % 4) == (np.float32, (700, 1001), 0)
    assert_cast(bytes_of(array), source, torch.float32)


def test_a_type_is_a_string_or_any_frameworks(tmp_path):
    path = write_values(tmp_path / "f", {"w": torch.ones(3)})
    for dtype in "BF16", "bfloat16", torch.bfloat16, jnp.bfloat16, np.dtype(jnp.bfloat16):
        assert weightlift.load(path, dtype=dtype)["w"].dtype == torch.bfloat16
    for dtype in "fp16", torch.half, np.half, np.dtype("f2"), jnp.float16:
        assert weightlift.load(path, dtype=dtype)["w"].dtype == torch.float16
    for dtype in "f8", torch.int8, np.float64, float, np.dtype(">f2"), 16:
        for call in weightlift.load, weightlift.stream, weightlift.plan:
            with pytest.raises(ValueError, match="bf16"):
                call(path, dtype=dtype)


@pytest.mark.parametrize("way", WAYS[:2])
def test_integers_and_quantised_weights_stay(tmp_path, way):
    kept = [
        Tensor("up.weight", "F8_E4M3", (4, 4)),
        Tensor("up.weight_scale_inv", "F32", (1, 1)),
        Tensor("step", "I64", ()),
    ]
    path = write_file(tmp_path / "f", [*kept, Tensor("empty", "F16", (0, 3))])
    loaded = way(path, dtype="bf16")
    assert [t.dtype for t in loaded.values()] == [
        torch.float8_e4m3fn,
        torch.float32,
        torch.int64,
        torch.bfloat16,
    ]
    assert contents(loaded) == stored_bytes(path)


@pytest.mark.parametrize("way", WAYS)
def test_overflow_is_an_error_or_else_a_warning_at_the_callers_line(tmp_path, way):
    tensors = {"wild": torch.tensor([1, 65520.0]), "tame": torch.tensor([65519.0, float("inf")])}
    path = write_values(tmp_path / "f", tensors)
    with pytest.raises(ValueError, match=r"'wild' infinite.*allow_overflow=True"):
        way(path, dtype="f16")
    with pytest.warns(UserWarning, match="infinite") as caught:
        way(path, dtype="f16", allow_overflow=True)
    assert [("wild" in str(w.message), "tame" in str(w.message), w.filename) for w in caught] == [
        (True, False, __file__)
    ]
    with warnings.catch_warnings(action="error"):
        way(path, dtype="bf16")


def test_load_into_casts_each_tensor_in_its_own_storage(tmp_path):
    torch.manual_seed(0)
    stored = {
        "a": torch.randn(40, 30),
        "b": torch.randn(7).bfloat16(),
        "c": torch.randn(5, 3).half(),
    }
    save_file(stored, tmp_path / "f")
    state = {
        "a": torch.empty(40, 30, dtype=torch.bfloat16),
        "a again": torch.empty(40, 30, dtype=torch.float16),
        "b": torch.empty(7, device="meta"),
        "c": torch.empty(3, 5, dtype=torch.bfloat16).T,
    }
    before = {key: (tensor.dtype, tensor.data_ptr()) for key, tensor in state.items()}
    load_into(state, tmp_path / "f", names={"a again": "a"})
    for key, (dtype, address) in before.items():
        assert state[key].dtype == dtype
        assert torch.equal(state[key], stored[key[0]].to(dtype))
        assert key == "b" or state[key].data_ptr() == address


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("F8_E4M3", torch.bfloat16), ("I32", torch.float32), ("F16", torch.int16)],
)
def test_load_into_leaves_other_casts_to_torch(tmp_path, stored, wanted):
    path = write_file(tmp_path / "f", [Tensor("w", stored, (4,))])
    load_into(state := {"w": torch.zeros(4, dtype=wanted)}, path)
    expected = weightlift.load(path)["w"].to(wanted)
    torch.testing.assert_close(state["w"], expected, rtol=0, atol=0, equal_nan=True)


def test_plan_and_a_client_cast_and_know_the_family(cluster, tmp_path):
    shapes = decoder_shapes(layers=2, width=32, key_width=16, hidden=48, vocabulary=64)
    model = write_folder(
        tmp_path / "llama", [Tensor(n, "F32", tuple(s)) for n, s in shapes.items()]
    )
    config = {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "tie_word_embeddings": True,
        "vocab_size": 64,
    }
    (model / "config.json").write_text(json.dumps(config))
    options = {"layout": "tp", "mesh": {"pp": 2, "tp": 4}, "dtype": torch.float16}
    flags = ["--layout=tp", "--mesh=pp=2,tp=4", "--dtype=f16"]
    planned = command.plan(model, *flags, hosts=2, devices="4xcpu").report()
    assert weightlift.plan(model, 2, "4xcpu", **options) == planned

    workers = cluster.add_workers(2, devices="4xcpu")
    client = weightlift.Client(cluster.address)
    with pytest.raises(ValueError, match="infinite"):
        client.load(model, "refused", 2, **options)
    with pytest.warns(UserWarning, match="infinite"):
        loaded = client.load(model, "m", 2, allow_overflow=True, **options)
    for report in client.plan(model, 2, **options), loaded:
        for ours, theirs in zip(*map(command.devices_of, (report, planned)), strict=True):
            assert ours["weight_bytes"] == theirs["weight_bytes"]

    name = "model.layers.1.self_attn.k_proj.weight"
    first, second = (weightlift.attach("m", socket=w.socket, device="cpu:3") for w in workers)
    assert name not in first
    assert second.shards[name][:4] == ("F16", (8, 32), (16, 32), (8, 0))
    assert_cast(
        bytes_of(second[name]), load_file(model / "model.safetensors")[name][8:], torch.half
    )
