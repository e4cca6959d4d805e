"""weightlift.torch.save from one process: the files, the folder, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightlift
from tests.support import command
from tests.support.checkpoints import files_of, flipped
from tests.support.namespaces import unshared
from tests.support.python_package import CUDA_CONSUMER, program
from tests.support.saved import INDEX, assert_same, names_in, read
from weightlift import _frameworks
from weightlift.torch import load_into, save


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(100, 30, generator=generator) for name in "abcd"}


def test_every_type_and_kind_of_view(tmp_path):
    torch.manual_seed(0)
    state = {}
    for name in (name for name in _frameworks._TYPES if not name.startswith("F6")):
        dtype = _frameworks.torch_dtype(name)
        noise = torch.randint(2 if name == "BOOL" else 256, (3, 5 * dtype.itemsize))
        state[name] = noise.to(torch.uint8).view(dtype)
    base = torch.randn(6, 7, 8)
    state |= {
        "transposed": base.permute(2, 0, 1),
        "stepped": base[1::2, :, 3],
        "scalar": base[1, 2, 3],
    }
    state |= {
        "expanded": base[0, 0].expand(4, 8),
        "empty": base[:0],
        "conjugate": state["C64"].conj(),
    }
    state['a "quoted" näme\n'] = torch.arange(3)
    report = save(state, tmp_path / "new/folder")
    assert_same(read(tmp_path / "new/folder"), state)
    assert_same(weightlift.load(tmp_path / "new/folder"), state)
    (file,) = files_of(tmp_path / "new/folder")
    assert [(one["name"], one["bytes"]) for one in report["files"]] == [
        (file.name, file.stat().st_size)
    ]


@pytest.mark.parametrize("shape", [(3_000_001,), (3, 700_001), (2, 3, 5, 90_001), (40_000, 77)])
def test_tensors_that_span_many_windows(tmp_path, shape):
    state = {
        "odd": torch.ones(3, dtype=torch.int8),
        "large": torch.randn(shape),
        "last": torch.ones(1),
    }
    save(state, tmp_path, staging_bytes="2M")
    assert_same(read(tmp_path), state)


@pytest.mark.parametrize(
    ("size", "files"), [("24KB", 2), ("23.5KB", 4), ("23.5KiB", 2), (1, 4), ("5GB", 1)]
)
def test_max_shard_size_counts_as_in_transformers(tmp_path, size, files):
    save(weights(), tmp_path, max_shard_size=size)
    shards = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    assert names_in(tmp_path) == [*shards, INDEX]
    assert json.loads((tmp_path / INDEX).read_text())["metadata"] == {"total_size": 48_000}
    assert_same(read(tmp_path), weights())


def test_tied_tensors_are_written_once_and_load_back(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    save(saved := tied(), tmp_path)
    assert read(tmp_path).keys() == {"0.weight", "0.bias", "1.bias"}
    load_into(model := tied(), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_cast_is_as_careful_as_a_loads(tmp_path):
    state = weights() | {"gate.e_score_correction_bias": torch.randn(4), "ids": torch.arange(4)}
    report = save(state, tmp_path, dtype=torch.bfloat16)
    assert_same(read(tmp_path), state | {name: one.bfloat16() for name, one in weights().items()})
    assert report["kept_f32_tensors"] == ["gate.e_score_correction_bias"]

    before, state = read(tmp_path), {"large": torch.tensor([1e6])}
    with pytest.raises(ValueError, match=r"large.*infinite|infinite.*large"):
        save(state, tmp_path, dtype="f16", overwrite=True)
    assert_same(read(tmp_path), before)
    save(state, tmp_path, dtype="f16", overwrite=True, allow_overflow=True)
    assert read(tmp_path)["large"].isinf()


@pytest.mark.parametrize("old", ["ours", "one file", "shards with no index"])
def test_only_overwrite_replaces_and_only_the_checkpoint(tmp_path, old):
    if old == "ours":
        save(weights(1), tmp_path, max_shard_size=1)
    else:
        name = "model.safetensors" if old == "one file" else "model-00001-of-00001.safetensors"
        save_file(weights(1), tmp_path / name)
    others = ["config.json", "model.fp16.safetensors", "optimizer.safetensors", "tokenizer.json"]
    for name in others:
        (tmp_path / name).write_text("{}")
    before = names_in(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(weights(), tmp_path)
    assert names_in(tmp_path) == before
    save(weights(), tmp_path, overwrite=True)
    assert names_in(tmp_path) == sorted([*others, INDEX, "model-00001-of-00001.safetensors"])
    assert {(tmp_path / name).read_text() for name in others} == {"{}"}
    assert_same(read(tmp_path), weights())


def test_a_config_that_names_other_weights_is_not_left_to_hide_the_save(tmp_path):
    (tmp_path / "config.json").write_text('{"transformers_weights": "mine.safetensors"}')
    with pytest.raises(ValueError, match="transformers_weights"):
        save(weights(), tmp_path, overwrite=True)


def test_loads_and_verify_check_the_recorded_hashes(tmp_path):
    save(weights(), tmp_path, max_shard_size="24KB")
    first, second = files_of(tmp_path)
    assert command.load(tmp_path).report()["checked_files"] == [first.name, second.name]
    command.weightlift("verify", tmp_path).succeeded()
    second.write_bytes(flipped(second.read_bytes()))
    with pytest.raises(OSError, match="changed since it was saved"):
        weightlift.load(tmp_path)
    assert command.weightlift("verify", tmp_path).status == 1

    save_file(load_file(second), second)  # Another program's file is its own affair.
    assert command.load(tmp_path).report()["unchecked_files"] == [second.name]


def test_files_of_two_saves_are_not_mixed(tmp_path):
    for seed in 0, 1:
        save(weights(seed), tmp_path / str(seed), max_shard_size="24KB")
    shutil.copy(files_of(tmp_path / "1")[0], tmp_path / "0")
    command.load(tmp_path / "0", "--select=a").refused("another save")


def test_a_record_of_a_later_version_is_passed_over_with_a_warning(tmp_path):
    save(weights(), tmp_path)
    index = json.loads((tmp_path / INDEX).read_text())
    (tmp_path / INDEX).write_text(json.dumps(index | {"weightlift": {"version": 2, "hashes": 1}}))
    with pytest.warns(UserWarning, match="version is 2"):
        assert_same(weightlift.load(tmp_path), weights())


@pytest.mark.parametrize(
    ("state", "kind", "mention"),
    [
        ({}, ValueError, "no tensors"),
        ([torch.ones(1)], TypeError, "not list"),
        ({"a": torch.ones(1, device="meta")}, ValueError, '"a": it is a meta tensor'),
        ({"a": torch.ones(1).to_sparse()}, ValueError, "dense"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, ValueError, "complex128"),
        ({"__metadata__": torch.ones(1)}, ValueError, "keeps that name"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, ValueError, 'both be saved as "a.b"'),
        ({"a": {"b": object()}}, TypeError, "nothing is pickled"),
    ],
)
def test_state_that_is_refused_makes_no_folder(tmp_path, state, kind, mention):
    with pytest.raises(kind, match=mention):
        save(state, tmp_path / "new")
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    ("path", "options", "mention"),
    [
        ("gs://bucket/model", {}, "a folder or to s3://"),
        ("hf://org/model", {}, "a folder or to s3://"),
        (Path("s3://bucket/model"), {}, "lost a slash"),
        ("model.safetensors", {}, "goes to a folder"),
        ("", {}, "goes to a folder"),
        ("model", {"max_shard_size": 0}, "max_shard_size"),
        ("model", {"staging_bytes": 1}, "staging_bytes"),
        ("model", {"dtype": torch.int8}, "int8"),
    ],
)
def test_arguments_that_are_refused(tmp_path, monkeypatch, path, options, mention):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=mention):
        save(weights(), path, **options)
    assert not names_in(tmp_path)


def test_without_waiting_the_caller_may_change_its_tensors_at_once(tmp_path):
    state = {"a": torch.zeros(8 << 20), "b": torch.zeros(500, 500).t()}
    handles = []
    for step in range(3):
        handles.append(save(state, tmp_path / str(step), wait=False, staging_bytes="8M"))
        assert all(handle.done() for handle in handles[:-1])
        for tensor in state.values():
            tensor.add_(1)
    for step, handle in enumerate(handles):
        assert handle.result()["tensors"] == 2
        assert all((one == step).all() for one in read(tmp_path / str(step)).values())


def test_an_error_in_the_background_is_raised_by_the_handle_or_by_the_next_save(tmp_path):
    too_large = {"a": torch.tensor([1e6])}
    with pytest.raises(ValueError, match="infinite"):
        save(too_large, tmp_path, dtype="f16", wait=False).result()
    save(too_large, tmp_path, dtype="f16", wait=False)
    with pytest.raises(RuntimeError, match=r"last save.*infinite"):
        save(weights(), tmp_path)
    save(weights(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("value", [1, 1e6])
def test_the_exit_waits_and_fails_if_the_save_has(tmp_path, value):
    code = """
        import torch, weightlift.torch
        state = {"a": torch.full((8 << 20,), float(sys.argv[2]))}
        weightlift.torch.save(state, sys.argv[1], dtype="f16", wait=False, staging_bytes="1M")
    """
    result = command.run(program(code, tmp_path, value))
    assert (result.status, "infinite" in result.stderr) == (value > 1, value > 1)
    assert (INDEX in names_in(tmp_path)) == (value == 1)


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(tmp_path):
    code = """
        import json, os, subprocess, torch, weightlift.torch
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6M", "none", sys.argv[1]], check=True)
        weightlift.torch.save({"a": torch.ones(1 << 20)}, sys.argv[1])
        try:
            weightlift.torch.save({"a": torch.zeros(1 << 20)}, sys.argv[1], overwrite=True)
        except OSError as error:
            total = weightlift.load(sys.argv[1])["a"].sum().item()
            print(json.dumps([str(error), total, len(os.listdir(sys.argv[1]))]))
    """
    error, total, files = command.run([*unshared("--mount"), *program(code, tmp_path)]).report()
    assert "No space left" in error
    assert (total, files) == (1 << 20, 2)


def test_a_folder_that_another_process_is_saving_to(tmp_path):
    code = """
        import fcntl, time
        fcntl.lockf(held := open(sys.argv[1], "w"), fcntl.LOCK_EX)
        print(flush=True)
        time.sleep(600)
    """
    with command.started(program(code, tmp_path / ".weightlift-lock")) as other:
        other.popen.stdout.readline()
        with pytest.raises(FileExistsError, match="another process"):
            save(weights(), tmp_path)
    save(weights(), tmp_path)
    assert len(names_in(tmp_path)) == 2


@pytest.mark.parametrize("wait", [True, False])
def test_from_gpus(tmp_path, stand_in, wait):
    """torch cannot run on the stand-in driver, so the boxes are given by hand."""
    save_file(state := {"a": torch.randn(700, 900)}, tmp_path / "in.safetensors")
    code = """
        from weightlift import _group, _save
        checkpoint = _engine.Checkpoint(sys.argv[1], "", False, "")
        (buffer,), *_ = checkpoint.load("cuda:1", None, 1, None, False)
        capsule = buffer.__dlpack__(stream=1)
        address = c_uint64.from_address(pointer_of(capsule, b"dltensor")).value
        tensors = [
            _save.Tensor(name, "F32", shape, [_save.Box((0, 0), shape, strides, address, "cuda:1")])
            for name, shape, strides in [("a", (700, 900), (900, 1)), ("t", (900, 700), (1, 900))]
        ]
        options = _save.Options(sys.argv[2], "5GB", None, False, False, "4M")
        how = _save.save if sys.argv[3] == "True" else _save.start
        how(_group.Alone(), lambda: _save.Contents("pt", tensors, buffer), options)
    """
    words = program(CUDA_CONSUMER + code, tmp_path / "in.safetensors", tmp_path / "out", wait)
    command.run(words, stand_in.env()).succeeded()
    assert_same(read(tmp_path / "out"), state | {"t": state["a"].t()})
    assert stand_in.entries("violation") == []
