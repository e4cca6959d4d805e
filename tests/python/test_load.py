"""weightlift.load in each framework, against the reference."""

import json
import os
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import weightlift
from tests.support import checkpoints
from tests.support.checkpoints import BITS, MIB, Tensor, write_file, write_sparse
from tests.support.python_package import address_of, bytes_of, contents, stored_bytes
from weightlift import _engine, _frameworks

FRAMEWORKS = ["torch", "numpy", "jax"]
NAMES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
}
KINDS = {"I": "int", "U": "uint", "F": "float"}


def types_of(framework):
    return [dtype for dtype in BITS if framework != "torch" or BITS[dtype] != 6]


def of_every_shape(dtypes):
    shapes = [(3, 5, 4), (0, 4), (), (12,)]
    return [
        Tensor(f"{dtype}{shape}", dtype, shape)
        for dtype in dtypes
        for shape in shapes
        if shape or BITS[dtype] >= 8
    ]


def unpacked(data, bits):
    number = int.from_bytes(data, "little")
    return bytes(number >> at & (1 << bits) - 1 for at in range(0, 8 * len(data), bits))


@pytest.mark.parametrize("how", [weightlift.load, weightlift.stream])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_dtype_arrives_as_the_frameworks_own(tmp_path, framework, how):
    tensors = of_every_shape(types_of(framework))
    path = write_file(tmp_path / "all.safetensors", tensors, misalignment=3)
    with jax.enable_x64(True):
        loaded = dict(how(path, framework=framework))
    assert len(BITS) == 22
    assert loaded.keys() == {t.name for t in tensors}
    stored = stored_bytes(path)
    for t in tensors:
        name = NAMES.get(t.dtype) or KINDS[t.dtype[0]] + t.dtype[1:]
        shape, data = t.shape, stored[t.name]
        if framework == "torch" and t.dtype == "F4":
            name, shape = f"{name}_x2", (*shape[:-1], shape[-1] // 2)
        elif BITS[t.dtype] < 8:
            data = unpacked(data, BITS[t.dtype])
        got = loaded[t.name]
        assert isinstance(
            got, {"torch": torch.Tensor, "numpy": np.ndarray, "jax": jax.Array}[framework]
        )
        assert (str(got.dtype).removeprefix("torch."), tuple(got.shape)) == (name, shape)
        assert bytes_of(got) == data, t.name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_type_that_is_stored_alike_is_copied(framework):
    for dtype in types_of(framework):
        if BITS[dtype] >= 8 or framework == "torch":
            [buffer] = _engine.allocate("cpu:0", [BITS[dtype]], 64)
            with jax.enable_x64(True):
                tensor = _frameworks.converter(framework)(buffer, dtype, (2, 4))
            assert address_of(tensor) == buffer.address, dtype


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_loads_tensors_lie_side_by_side_where_they_were_read(tmp_path, framework):
    tensors = [Tensor(f"t{i}", "BF16", (MIB // 2 + 32 * i,)) for i in range(4)]
    loaded = weightlift.load(write_file(tmp_path / "f.safetensors", tensors), framework=framework)
    addresses = [address_of(tensor) for tensor in loaded.values()]
    assert np.diff(addresses).tolist() == [t.size for t in tensors[:-1]]


def test_it_stands_in_for_load_file(tmp_path):
    tensors = of_every_shape(types_of("torch"))
    path = write_file(tmp_path / "all.safetensors", [t for t in tensors if t.size])
    theirs, before = safetensors.torch.load_file(path), path.read_bytes()
    for device in "cpu", "cpu:0", torch.device("cpu"):
        ours = weightlift.load(str(path), device)
        assert list(ours) == list(theirs)
        for name, tensor in ours.items():
            other = theirs[name]
            assert (tensor.dtype, tensor.shape, tensor.device) == (
                other.dtype,
                other.shape,
                other.device,
            )
        assert contents(ours) == contents(theirs)

    torch.nn.Parameter(ours["F32(12,)"]).data.fill_(1)
    safetensors.torch.save_file(ours, tmp_path / "again.safetensors")
    expected = stored_bytes(path) | {"F32(12,)": np.ones(12, np.float32).tobytes()}
    assert stored_bytes(tmp_path / "again.safetensors") == expected
    assert path.read_bytes() == before


def test_fp4_has_its_first_element_in_the_low_bits(tmp_path):
    path = tmp_path / "f.safetensors"
    path.write_bytes(checkpoints.header([Tensor("w", "F4", (2,))]) + b"\x72")
    values = weightlift.load(path, framework="numpy")["w"]
    assert values.dtype == ml_dtypes.float4_e2m1fn
    assert values.astype(float).tolist() == [1, 6]
    assert values.flags.writeable


@pytest.mark.parametrize("how", [weightlift.load, weightlift.stream])
@pytest.mark.parametrize(
    ("framework", "dtype", "shape", "words"),
    [
        ("torch", "F6_E2M3", (4,), "no type for F6_E2M3"),
        ("torch", "F4", (2, 3), "pairs"),
        *(("jax", dtype, (1,), "enable_x64") for dtype in ("I64", "U64", "F64")),
    ],
)
def test_a_type_that_is_lacking_is_refused_before_any_read(
    tmp_path, how, framework, dtype, shape, words
):
    # Were the types not checked first, this would be a MemoryError.
    write_sparse(tmp_path / "f", [Tensor("huge", "U8", (MIB, MIB)), Tensor("odd", dtype, shape)])
    with pytest.raises(ValueError, match=f"'odd'.*{words}"):
        how(tmp_path / "f", framework=framework)


def test_numpy_names_the_package_that_has_bf16(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    _frameworks.numpy_dtype.cache_clear()
    with pytest.raises(ValueError, match=r"embed\.weight.*install ml_dtypes"):
        weightlift.load(model, framework="numpy")


@pytest.mark.parametrize("how", [weightlift.load, weightlift.stream])
def test_options_and_a_cold_folder(tmp_path, model, how):
    checkpoints.make_cold(model)
    assert contents(how(model, staging_bytes="64K")) == stored_bytes(model)

    folder = tmp_path / os.fsdecode(b"not utf-8 \xff")
    path = write_file(folder / "model.fp16.safetensors", checkpoints.SMALL_MODEL)
    expected = stored_bytes(path)
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(ValueError, match="trailing"):
        how(folder, variant="fp16")
    assert contents(how(folder, variant="fp16", allow_trailing_bytes=True)) == expected

    with pytest.warns(UserWarning, match="no tensors"):
        assert dict(how(write_file(tmp_path / "nothing.safetensors", []))) == {}


def test_the_engines_warnings_point_at_the_caller(model):
    index = model / "model.safetensors.index.json"
    listed = json.loads(index.read_text())
    del listed["weight_map"]["step"]
    index.write_text(json.dumps(listed))
    for call in weightlift.load, weightlift.stream, lambda path: weightlift.plan(path, 1, "cpu"):
        with pytest.warns(UserWarning, match="left out: 'step'") as caught:
            call(model)
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("how", [weightlift.load, weightlift.stream])
def test_bad_input_is_a_fitting_exception(tmp_path, model, how):
    (tmp_path / "junk.safetensors").write_bytes(b"\xff" * 100)
    write_sparse(tmp_path / "huge.safetensors", [Tensor("huge", "U8", (MIB, MIB))])
    for error, words, path, options in [
        (FileNotFoundError, "absent does not exist", tmp_path / "absent", {}),
        (ValueError, "junk.safetensors", tmp_path / "junk.safetensors", {}),
        (MemoryError, "does not fit.*TiB", tmp_path / "huge.safetensors", {}),
        (ValueError, "no checkpoint", "", {}),
        (ValueError, "null", "a\0b", {}),
        (ValueError, "no framework 'tf'", model, {"framework": "tf"}),
        (ValueError, "device 'mps'", model, {"device": "mps"}),
        (ValueError, "NumPy cannot.*cuda:1", model, {"device": 1, "framework": "numpy"}),
        (ValueError, "JAX has no device cpu:999", model, {"device": "cpu:999", "framework": "jax"}),
        (RuntimeError, "cuda:99", model, {"device": torch.device("cuda", 99)}),
        (ValueError, "at least 4", model, {"staging_bytes": 100}),
        (ValueError, "lots", model, {"staging_bytes": "lots"}),
        (ValueError, "-1", model, {"staging_bytes": -1}),
    ]:
        with pytest.raises(error, match=words):
            how(path, **options)


def test_a_buffer_is_exported_only_as_what_it_is():
    first, empty, last = _engine.allocate("cpu:3", [10, 0, 10], 4096)
    assert (last.address - first.address, empty.nbytes, last.device) == (4096, 0, "cpu:3")
    with pytest.raises(ValueError, match="size"):
        first.view(0, 16, (6,))
    with pytest.raises(BufferError):
        first.__dlpack__(dl_device=(2, 0))
    with pytest.raises(BufferError):
        first.__dlpack__(copy=True)
    with pytest.raises(MemoryError):
        _engine.allocate("cpu:0", [1 << 62] * 4, 64)
