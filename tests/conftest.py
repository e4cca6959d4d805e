import shutil

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints  # noqa: E402
from tests.support.read_gate import ReadGate  # noqa: E402
from tests.support.stand_in import StandIn  # noqa: E402


def pytest_sessionstart():
    if not shutil.which("weightlift"):
        raise pytest.UsageError("weightlift is not on PATH: use ./run test")


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Unlike pytest's, not named after the test, whose words a quoted path would then mention."""
    folder = tmp_path_factory.mktemp("t")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def model(tmp_path):
    """A folder of two small files and their index."""
    return checkpoints.write_folder(tmp_path / "model", checkpoints.SMALL_MODEL, files=2)


@pytest.fixture
def large_file(tmp_path):
    """A cached file of 48 MiB, which takes several reads."""
    tensors = [checkpoints.Tensor(f"layer{i}", "F16", (2048, 4096)) for i in range(3)]
    path = checkpoints.write_file(tmp_path / "large.safetensors", tensors)
    checkpoints.make_cached(path)
    return path


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path)


@pytest.fixture
def gate():
    read_gate = ReadGate()
    yield read_gate
    read_gate.close()
