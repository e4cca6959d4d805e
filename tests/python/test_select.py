"""What load and stream share: select, progress and the report; and inspect and the version."""

import json
import os
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tqdm import tqdm

import weightlift
from tests.support import checkpoints
from tests.support.checkpoints import KIB, Tensor, write_file
from tests.support.command import ROOT, run, started
from tests.support.python_package import contents, program, stored_bytes


def streamed(path, **options):
    return dict(weightlift.stream(path, **options))


@pytest.fixture(params=[weightlift.load, streamed])
def load(request):
    return lambda path, **options: request.param(path, framework="numpy", **options)


@pytest.fixture
def path(tmp_path):
    """Its tensors are closer together than the gaps that a read runs across."""
    tensors = [Tensor(f"layer.{i}.{kind}", "F32", (4 * KIB,)) for i in range(12) for kind in "wb"]
    return write_file(tmp_path / "model.safetensors", tensors)


@pytest.mark.parametrize("prepare", [checkpoints.make_cached, checkpoints.make_cold])
@pytest.mark.parametrize(
    ("select", "names"),
    [
        (r"layer\.1\..*", ["layer.1.w", "layer.1.b"]),
        (re.compile(r".*\.[01]\.W", re.IGNORECASE), ["layer.0.w", "layer.1.w"]),
        (["layer.11.b", "layer.2.w", "layer.2.w"], ["layer.2.w", "layer.11.b"]),
        ([], []),
    ],
)
def test_a_selection_comes_in_file_order(load, path, prepare, select, names):
    prepare(path)
    loaded, stored = contents(load(path, select=select)), stored_bytes(path)
    assert list(loaded.items()) == [(name, stored[name]) for name in names]


def test_nothing_of_the_rest_is_read(load, path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    checkpoints.make_cached(path)
    reports, counts = [], []
    for select in [], [], r".*\.w":
        before = bytes_read()
        load(path, select=select, report=reports.append)
        counts.append(bytes_read() - before)
    assert counts[2] - counts[1] == pytest.approx(12 * 16 * KIB, rel=0.25)
    assert [int(reports[2][key]) for key in ("tensors", "skipped_tensors")] == [12, 12]
    assert int(reports[2]["hosts"][0]["storage_bytes"]) == 12 * 16 * KIB


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("layer.1", r"matches no tensor.*whole name, such as 'layer\.0\.w'"),
        ("layer.(", "not a regular expression"),
        (["layer.0.w", "absent", "gone"], "no tensor 'absent', nor 1 more"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(load, path, select, message):
    with pytest.raises(ValueError, match=message):
        load(path, select=select)


def test_a_selection_is_cast_as_the_whole_would_be(load, tmp_path):
    tensors = {"bias": np.ones(4, np.float32), "w": np.ones(4096, np.float16)}
    save_file(tensors, tmp_path / "f")
    whole = load(tmp_path / "f", dtype="bf16")
    assert whole["bias"].dtype == np.float32 != whole["w"].dtype
    for name in tensors:
        assert contents(load(tmp_path / "f", dtype="bf16", select=[name])) == contents(
            {name: whole[name]}
        )


def test_progress_adds_up_to_the_bytes_of_the_result(load, large_file):
    steps = []
    loaded = load(large_file, select="layer[01]", dtype="f32", progress=steps.append)
    total = sum(tensor.nbytes for tensor in loaded.values())
    assert (sum(steps), min(steps) > 0) == (total, True)
    with (
        Path(os.devnull).open("w") as nowhere,
        tqdm(file=nowhere) as bar,
        tqdm(file=nowhere) as plain,
    ):
        load(large_file, progress=bar)
        load(large_file, progress=plain.update)
        assert bar.total == bar.n == plain.n == 48 << 20


def test_progress_comes_before_the_end_and_its_error_ends_the_load(large_file, gate):
    code = """
        def progress(size):
            raise LookupError(size)
        try:
            weightlift.load(sys.argv[1], framework="numpy", progress=progress, staging_bytes="16M")
        except LookupError as error:
            print(error, flush=True)
    """
    with started([*gate.at(47 << 20), *program(code, large_file)]) as process:
        gate.wait()
        assert 0 < int(process.finish().succeeded().stdout) < 48 << 20


def test_the_report_is_the_commands(load, model):
    reports = []
    load(model, report=reports.append)
    [report], expected = reports, run(["weightlift", "load", model, "--json"]).report()
    assert report.keys() == expected.keys()
    for key in "tensors", "files", "checkpoint_bytes", "strategy":
        assert report[key] == expected[key]
    assert report["seconds"] > 0


def test_inspect_is_the_commands(tmp_path):
    save_file({"w": np.ones((2, 3), np.float16)}, tmp_path / "f", metadata={"format": "pt"})
    found = weightlift.inspect(tmp_path / "f")
    assert found == run(["weightlift", "inspect", tmp_path / "f", "--json"]).report()
    assert '{"format": "pt"}' in json.dumps(found["files"])
    with pytest.raises(FileNotFoundError):
        weightlift.inspect(tmp_path / "absent")


def test_the_version_is_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert weightlift.__version__ == project["version"]
    assert run(["weightlift", "--version"]).stdout == f"weightlift {weightlift.__version__}\n"


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_a_missing_framework_says_what_to_install(model, framework):
    code = """
        sys.modules[sys.argv[2]] = None
        uses = [lambda: weightlift.load(sys.argv[1], framework=sys.argv[2])]
        if sys.argv[2] != "numpy":
            uses.append(lambda: __import__(f"weightlift.{sys.argv[2]}"))
        for use in uses:
            try:
                use()
            except ModuleNotFoundError as error:
                print(error)
    """
    lines = run(program(code, model, framework)).succeeded().stdout.splitlines()
    assert len(lines) == (1 if framework == "numpy" else 2)
    assert all(line.endswith(f"pip install 'weightlift[{framework}]'") for line in lines)
