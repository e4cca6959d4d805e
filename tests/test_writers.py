"""Loads of a file that another program has open for writing."""

import contextlib
import mmap
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import weightlift
from tests.support.checkpoints import MIB, Tensor, write_file, write_sparse
from tests.support.command import load, load_command, started
from tests.support.oracle import assert_shards
from tests.support.python_package import contents, stored_bytes
from weightlift import _engine, _fill, _group

# Root without the right to take a lease on another user's file.
NO_LEASES = ["setpriv", "--bounding-set=-lease"]


@pytest.fixture(params=["disk", "tmpfs"])
def folder(request, tmp_path):
    with tempfile.TemporaryDirectory(dir=tmp_path if request.param == "disk" else "/dev/shm") as at:
        yield Path(at)


@pytest.fixture
def file(folder):
    return write_file(folder / "w.safetensors", [Tensor("w", "U8", (MIB,))])


def test_a_file_that_is_only_open_for_writing_or_privately_mapped_loads(file):
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY):
        assert_shards(load(file).report(), file)
        assert contents(weightlift.load(file, framework="numpy")) == stored_bytes(file)


def test_a_file_that_is_mapped_for_writing_does_not(file):
    with file.open("r+b") as opened:
        mapping = mmap.mmap(opened.fileno(), 0)
    with mapping:
        load(file).failed(file.name, "mapped for writing")
        for call in weightlift.load, weightlift.stream:
            with pytest.raises(OSError, match="mapped for writing"):
                call(file, framework="numpy")
    assert_shards(load(file).report(), file)


def test_a_mapping_that_comes_in_mid_load_fails_it(file, gate):
    with started([*gate.everywhere(), *load_command(file)]) as process:
        read = gate.wait()
        with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
            mapping[-1] ^= 1
            gate.open()
            read.release()
            process.finish().failed(file.name, "being read")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="this needs root")
def test_a_store_to_a_dirty_page_is_noticed_without_a_lease(tmp_path, gate):
    file = write_file(tmp_path / "w.safetensors", [Tensor("w", "U8", (MIB,))])
    os.chown(file, 65534, 65534)
    assert_shards(load(file, under=NO_LEASES).report(), file)
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
        mapping[-1] ^= 1  # From now on, stores to this page would not change the file's times.
        with started([*NO_LEASES, *gate.everywhere(), *load_command(file)]) as process:
            read = gate.wait()
            mapping[-1] ^= 1
            gate.open()
            read.release()
            process.finish().failed(file.name, "changed")


@pytest.mark.slow
def test_a_load_that_starts_within_one_long_write(folder):
    size, path = 256 * MIB, folder / "w.safetensors"
    start = write_sparse(path, [Tensor("w", "U8", (size,))])
    loaded = 0
    with path.open("r+b") as opened:
        for value in range(1, 5):
            data = bytes([value]) * size
            writer = threading.Thread(target=os.pwrite, args=(opened.fileno(), data, start))
            writer.start()
            while os.pread(opened.fileno(), 1, start)[0] != value:
                pass
            with contextlib.suppress(OSError):
                tensor = weightlift.load(path, framework="numpy")["w"]
                assert tensor.min() == tensor.max() == value
                loaded += 1
            writer.join()
    assert loaded > 0


def test_writers_that_come_and_go_neither_kill_a_load_nor_fail_it(tmp_path):
    """Some meet the lease, which sends its holder a signal."""
    file = write_file(tmp_path / "w.safetensors", [Tensor("w", "U8", (8,))])
    opener = 'echo; while :; do : >> "$0"; done'
    with started(["sh", "-c", opener, file]) as process:
        process.popen.stdout.readline()
        for _ in range(100):
            assert contents(weightlift.load(file, framework="numpy")) == stored_bytes(file)


@pytest.mark.parametrize("how", ["in place", "by a shorter file"])
def test_a_truncation_after_the_scan_is_an_os_error(how, tmp_path):
    file = write_file(tmp_path / "w.safetensors", [Tensor("w", "U8", (8,))])
    checkpoint = _engine.Checkpoint(str(file), "{}")
    scan = _fill.scan(_group.Alone(), _fill.Source(file))
    if how == "in place":
        os.truncate(file, 20)
    else:
        write_file(tmp_path / "next", [Tensor("w", "U8", (4,))]).replace(file)
    with pytest.raises(OSError, match="truncated"):
        checkpoint.load("cpu:0", None, 1)
    memory = np.zeros(8, np.uint8)
    shard = _fill.Shard((0,), (8,), "U8", memory.ctypes.data)
    with pytest.raises(OSError, match="truncated"):
        _fill.fill(_group.Alone(), scan, ["cpu:0"], {"w": [shard]})
