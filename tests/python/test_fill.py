"""What load_into and jax.load share: limits, and one version of the checkpoint."""

import os
import resource

import jax
import pytest
import torch
from safetensors.torch import save_file

import weightlift.jax
from tests.support.checkpoints import GIB, Tensor, write_folder, write_sparse
from weightlift import _fill
from weightlift.torch import load_into


def test_a_model_too_large_for_the_machine_is_refused_though_each_tensor_fits(tmp_path):
    count = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // GIB
    names, path = [f"t{i}" for i in range(count)], tmp_path / "model.safetensors"
    write_sparse(path, [Tensor(name, "U8", (GIB,)) for name in names])
    with pytest.raises(MemoryError, match="shortfall"):
        load_into({n: torch.empty(GIB, dtype=torch.uint8, device="meta") for n in names}, path)
    with pytest.raises(MemoryError, match="shortfall"):
        weightlift.jax.load(path, {n: jax.ShapeDtypeStruct((GIB,), "uint8") for n in names})


def test_more_files_than_the_soft_limit(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = len(os.listdir("/proc/self/fd")) + 100
    tensors = [Tensor(f"t{i}", "U8", (4,)) for i in range(count)]
    model = write_folder(tmp_path / "model", tensors, files=count)
    state = {tensor.name: torch.zeros(4, dtype=torch.uint8) for tensor in tensors}
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        load_into(state, model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(torch.equal(state[name], value) for name, value in weightlift.load(model).items())


def test_a_file_that_is_replaced_between_two_passes_is_an_error(tmp_path, monkeypatch):
    values = {name: torch.ones(8, dtype=torch.uint8) for name in "abc"}
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    save_file(values, old)
    save_file(values, new)
    fill = _fill.Session.fill

    def fill_and_replace(*arguments):
        report = fill(*arguments)
        if new.exists():
            new.replace(old)
        return report

    monkeypatch.setattr(_fill.Session, "fill", fill_and_replace)
    # Tied tensors are read in a pass of their own.
    state = dict.fromkeys("ab", torch.zeros(8, dtype=torch.uint8)) | {"c": values["c"]}
    with pytest.raises(OSError, match=r"changed after its header was read.*undefined"):
        load_into(state, old)
