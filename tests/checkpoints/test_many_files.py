"""Checkpoints of more files than the hard limit on descriptors allows to be open."""

import shutil

import pytest

from tests.support.checkpoints import Tensor, files_of, write_folder
from tests.support.command import load, run
from tests.support.oracle import FSDP, assert_shards
from tests.support.python_package import program, stored_bytes

pytestmark = pytest.mark.slow

FILES = 5000
LIMITED = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]  # Both the soft and the hard limit.


def write_many(folder, files):
    return write_folder(folder, [Tensor(f"t{i}", "U8", (4, 16)) for i in range(files)], files)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_many(tmp_path_factory.mktemp("many"), FILES)
    yield folder
    shutil.rmtree(folder)


def test_the_command(many):
    assert_shards(load(many, under=LIMITED).report(), many)


def test_an_exchange(many):
    report = load(many, "--layout=fsdp", "--strategy=exchange", ranks=2, under=LIMITED).report()
    assert report["strategy"] == "exchange"
    assert_shards(report, many, FSDP, {"fsdp": 2})


def test_the_service(cluster, many):
    (worker,) = cluster.add_workers(1, under=LIMITED)
    for name in ("first", "second"):
        flags = ["--name", name, "--hosts=1", "--digest", "--json"]
        assert_shards(cluster.cli("load", many, *flags).report(), many)
    assert not [target for target in worker.descriptors() if str(many) in target]


def test_python(many):
    code = """
        import json
        loaded = weightlift.load(sys.argv[1], framework="numpy")
        print(json.dumps({name: array.tobytes().hex() for name, array in loaded.items()}))
    """
    expected = {name: data.hex() for name, data in stored_bytes(many).items()}
    assert run([*LIMITED, *program(code, many)]).report() == expected


def test_a_file_that_is_replaced_before_its_turn_fails_the_load(tmp_path):
    folder = write_many(tmp_path / "model", 1100)
    victim = files_of(folder)[1000]
    shutil.copy2(victim, tmp_path / "copy")
    code = """
        import os
        for i, _ in enumerate(weightlift.stream(sys.argv[1], framework="numpy", prefetch=0)):
            if i == 0:
                os.rename(sys.argv[2], sys.argv[3])
    """
    result = run([*LIMITED, *program(code, folder, tmp_path / "copy", victim)])
    assert f"{victim} was replaced" in result.stderr.splitlines()[-1]
