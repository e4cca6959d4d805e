"""Loads of a file that another program has open for writing."""

import contextlib
import ctypes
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
from tests.support.command import load, load_command, run, started
from tests.support.oracle import assert_shards
from tests.support.python_package import contents, stored_bytes
from weightlift import _engine, _fill, _group

# Root without the right to take a lease on another user's file.
NO_LEASES = ["setpriv", "--bounding-set=-lease"]


@contextlib.contextmanager
def overlay(parent):
    lower, upper, work, merged = (parent / name for name in ("lower", "upper", "work", "merged"))
    for layer in lower, upper, work, merged:
        layer.mkdir()
    layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
    if os.geteuid() != 0 or run(["mount", "-t", "overlay", "-o", layers, "none", merged]).status:
        pytest.skip("this needs the right to mount an overlay")
    try:
        yield merged
    finally:
        run(["umount", "--lazy", merged]).succeeded()


@contextlib.contextmanager
def mapped_with_no_descriptor(file):
    """Python's mmap would keep one."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype, size = ctypes.c_void_p, ctypes.c_size_t(file.stat().st_size)
    with file.open("r+b") as opened:
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, size, rights, mmap.MAP_SHARED, opened.fileno(), ctypes.c_long(0))
    try:
        yield
    finally:
        assert libc.munmap(ctypes.c_void_p(address), size) == 0


@pytest.fixture(params=["disk", "tmpfs", "overlay"])
def folder(request, tmp_path):
    if request.param == "overlay":
        with overlay(tmp_path) as merged:
            yield merged
        return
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
    with mapped_with_no_descriptor(file):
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
def test_a_store_to_a_dirty_page_is_noticed_without_a_lease(file, gate):
    if file.is_relative_to("/dev/shm"):
        pytest.skip("on tmpfs, a store to a dirty page leaves no trace")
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


def test_writers_that_come_and_go_neither_kill_a_load_nor_fail_it(folder):
    """Some meet the lease, which sends its holder a signal."""
    file = write_file(folder / "w.safetensors", [Tensor(f"w{i}", "U8", (8,)) for i in range(8)])
    opener = 'echo; while :; do : >> "$0"; done'
    with started(["sh", "-c", opener, file]) as process:
        process.popen.stdout.readline()
        for _ in range(30):
            assert contents(weightlift.load(file, framework="numpy")) == stored_bytes(file)
            streamed = dict(weightlift.stream(file, framework="numpy", prefetch=8))
            assert contents(streamed) == stored_bytes(file)


@pytest.mark.parametrize("how", ["in place", "by a shorter file"])
def test_a_truncation_after_the_scan_is_an_os_error(how, tmp_path):
    file = write_file(tmp_path / "w.safetensors", [Tensor("w", "U8", (8,))])
    checkpoint = _engine.Checkpoint(str(file), "", False, "")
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
