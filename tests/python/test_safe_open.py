"""weightlift.safe_open against safetensors' own."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import save_file

import weightlift
from tests.support import checkpoints
from tests.support.checkpoints import KIB, Tensor, write_folder
from weightlift import _load

INDEXES = [
    *[..., 3, -1, slice(None), slice(2, 5), slice(-3, None), slice(4, 2), slice(1, 99, 3), None],
    *[(1, 2, 3), (slice(None), 2), (..., slice(8, 16)), (0, ..., -2), (None, slice(1, 3), None, 4)],
    *[[4, 0], (slice(1, 4), [1, 2])],
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("open") / "model.safetensors"
    types = [torch.float32, torch.float16, torch.int64]
    tensors = {f"w{i}": (99 * torch.rand(6, 5, 40)).to(types[i % 3]) for i in range(30)}
    save_file(tensors | {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)}, path, {"a": "b"})
    return path


def assert_same(ours, theirs):
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize("order", ["keys", "offset_keys", "random"])
def test_every_tensor_in_any_order(path, framework, order):
    theirs = safetensors.safe_open(path, framework)
    with weightlift.safe_open(
        filename=path, framework=framework, device="cpu", staging_bytes="64K"
    ) as ours:
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        names = (
            random.Random(0).choices(ours.keys(), k=50)
            if order == "random"
            else getattr(ours, order)()
        )
        for name in names:
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))
    with pytest.raises(ValueError, match="closed"):
        ours.get_tensor("w0")


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize("index", INDEXES, ids=str)
def test_slices(path, framework, index):
    ours, theirs = (one.safe_open(path, framework) for one in (weightlift, safetensors))
    part, oracle = ours.get_slice("w1"), theirs.get_slice("w1")
    assert (part.get_shape(), part.get_dtype()) == (oracle.get_shape(), oracle.get_dtype())
    assert_same(part[index], theirs.get_tensor("w1")[index])


def test_mistakes_are_named(path):
    file = weightlift.safe_open(path)
    with pytest.raises(KeyError, match="no tensor 'absent'"):
        file.get_slice("absent")
    with pytest.raises(IndexError, match="size 6"):
        file.get_slice("w0")[6]


def test_a_file_that_has_been_replaced_gives_nothing_new(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "f", {"step": "1"})
    file = weightlift.safe_open(tmp_path / "f")
    save_file({"w": torch.zeros(2)}, tmp_path / "g", {"step": "2"})
    (tmp_path / "g").replace(tmp_path / "f")
    for call in file.metadata, file.get_tensors, lambda: file.get_slice("w")[:1]:
        with pytest.raises(OSError, match="changed"):
            call()


def test_a_slice_reads_only_its_rows(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    folder = write_folder(tmp_path, [Tensor("w", "U8", (64, 64 * KIB))])
    checkpoints.make_cached(folder / "model.safetensors")
    part = weightlift.safe_open(folder, "np").get_slice("w")
    part[0]
    before = bytes_read()
    assert part[8:12].nbytes <= bytes_read() - before < 6 * 64 * KIB


def test_tensors_in_order_are_read_ahead_across_files(tmp_path, monkeypatch):
    tensors = [Tensor(f"layer.{i}", "F32", (KIB,)) for i in range(200)]
    folder, streams, real = write_folder(tmp_path, tensors, files=3), [], _load.stream_of
    expected = weightlift.load(folder, framework="np")
    monkeypatch.setattr(_load, "stream_of", lambda *args: streams.append(args) or real(*args))
    file = weightlift.safe_open(folder, "np", staging_bytes="512K")
    for name in file.keys():  # noqa: SIM118
        assert file.get_tensor(name).tobytes() == expected[name].tobytes()
    assert len(streams) <= 6


def test_from_several_threads_and_an_address(path, own_s3):
    expected, file = safetensors.torch.load_file(path), weightlift.safe_open(own_s3.upload(path))

    def take(name):
        return file.get_tensor(name) if len(name) % 2 else file.get_slice(name)[...]

    with ThreadPoolExecutor(4) as pool:
        for name, tensor in zip(file.keys() * 2, pool.map(take, file.keys() * 2), strict=True):
            assert_same(tensor, expected[name])


def test_load_takes_the_arguments_of_load_file(path):
    loaded = weightlift.load(filename=path, device="cpu", backend="mmap", framework="pt")
    torch.testing.assert_close(loaded, safetensors.torch.load_file(path), rtol=0, atol=0)
