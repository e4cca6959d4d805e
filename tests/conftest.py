import shutil
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints, servers  # noqa: E402
from tests.support.api import generate_stubs  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.read_gate import ReadGate  # noqa: E402
from tests.support.stand_in import StandIn  # noqa: E402


def pytest_sessionstart():
    # A shell's background job or nohup ignores these, and so would every process that tests start.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    servers.seal_environment()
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
def tuned(tmp_path):
    """The tensors of `model`, with other values."""
    return checkpoints.write_folder(tmp_path / "tuned", checkpoints.SMALL_MODEL, files=2, seed=1)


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


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with servers.s3_server(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def own_s3(s3, monkeypatch):
    """The same server, for loads within the test's own process."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    with servers.web_server(tmp_path_factory.mktemp("nginx")) as server:
        yield server


@pytest.fixture(scope="session")
def v1(tmp_path_factory):
    return generate_stubs(tmp_path_factory.mktemp("stubs"))


@pytest.fixture
def empty_cluster(v1, tmp_path):
    """Has no coordinator yet."""
    with Cluster(v1, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def take_cluster(v1, tmp_path_factory):
    """A new coordinator holds calls back for returning workers, so a few are started ahead."""
    spares = []

    def take():
        while len(spares) < 4:
            spares.append(Cluster(v1, tmp_path_factory.getbasetemp()))
            spares[-1].start_coordinator()
        return spares.pop(0)

    yield take
    for spare in spares:
        spare.close()


@pytest.fixture
def cluster(take_cluster):
    """Has a coordinator that no other test has used, and no workers yet."""
    with take_cluster() as taken:
        yield taken
