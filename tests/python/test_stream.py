"""weightlift.stream: its order, its bounds, and how it ends."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

import weightlift
from tests.support import checkpoints
from tests.support.checkpoints import MIB, Tensor, write_file, write_sparse
from tests.support.command import run, started
from tests.support.python_package import address_of, contents, program, stored_bytes
from tests.support.waiting import eventually


def stream(path, *args, **options):
    return weightlift.stream(path, *args, framework="numpy", **options)


def open_files():
    return {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}


@pytest.mark.parametrize("prepare", [checkpoints.make_cached, checkpoints.make_cold])
@pytest.mark.parametrize(("prefetch", "staging"), [(0, None), (2, 4096), (10**12, "100K")])
def test_kept_tensors_are_right_and_in_file_order(model, prepare, prefetch, staging):
    prepare(model)
    pairs = list(stream(model, prefetch=prefetch, staging_bytes=staging))
    in_files = checkpoints.SMALL_MODEL[0::2] + checkpoints.SMALL_MODEL[1::2]
    assert [name for name, _ in pairs] == [t.name for t in in_files]
    assert contents(pairs) == stored_bytes(model)


def test_replicas_come_from_one_read(large_file):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    pairs = list(stream(large_file, ["cpu", "cpu:1", "cpu"]))
    assert 48 * MIB <= bytes_read() - before < 60 * MIB
    assert len({address_of(one) for _, replicas in pairs for one in replicas}) == 9
    expected = stored_bytes(large_file)
    for i in range(3):
        assert contents((name, replicas[i]) for name, replicas in pairs) == expected


def test_a_tensor_in_pieces_is_put_together(tmp_path):
    whole = np.arange(300 * 100, dtype=np.int32).reshape(300, 100)
    for rank, (begin, end) in enumerate([(0, 37), (37, 100)]):
        data = whole[:, begin:end].tobytes()
        info = json.dumps({"w": {"saved_offsets": [0, begin]}})
        entry = {"dtype": "I32", "shape": [300, end - begin], "data_offsets": [0, len(data)]}
        text = json.dumps({"__metadata__": {"DCP_SHARDING_INFO": info}, "w": entry}).encode()
        path = tmp_path / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    [(_, streamed)] = stream(tmp_path, staging_bytes=4096, files=2)
    assert np.array_equal(streamed, whole)


def test_bad_arguments_are_refused_by_the_call(model):
    with pytest.raises(ValueError, match="prefetch"):
        stream(model, prefetch=-1)
    with pytest.raises(ValueError, match="no device"):
        stream(model, [])


def test_a_file_that_changes_spoils_no_tensor(tmp_path):
    path = write_file(tmp_path / "f", [Tensor(f"t{i}", "U8", (100,)) for i in range(3)])
    os.utime(path, (1, 1))
    tensors = stream(path, prefetch=0)
    next(tensors)
    with path.open("r+b") as file:
        file.seek(-150, os.SEEK_END)
        file.write(b"new")
    with pytest.raises(OSError, match="changed while it was being read"):
        next(tensors)
    assert str(path) not in open_files()


def test_the_next_tensors_are_read_unasked(large_file, gate):
    code = """
        tensors = weightlift.stream(sys.argv[1], framework="numpy", prefetch=2)
        next(tensors)
        __import__("signal").pause()
    """
    with started([*gate.at(40 * MIB), *program(code, large_file)]) as process:
        assert gate.wait().pid == process.popen.pid


def test_memory_is_bounded_and_leaving_early_frees_it(tmp_path):
    write_sparse(tmp_path / "f", [Tensor(f"t{i}", "U8", (16 * MIB,)) for i in range(16)])
    code = """
        import json, os, re, numpy
        def status(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        def stream():
            return weightlift.stream(sys.argv[1], framework="numpy", staging_bytes="1M")
        idle, files = status("VmRSS"), len(os.listdir("/proc/self/fd"))
        count = sum(1 for _ in stream())
        peak = status("VmHWM") - idle
        for _, kept in stream():
            break
        with_one = status("VmRSS") - idle
        del kept
        stream()
        print(json.dumps([count, peak, with_one, status("VmRSS") - idle]))
        assert len(os.listdir("/proc/self/fd")) == files
    """
    count, *kibibytes = run(program(code, tmp_path / "f")).report()
    peak, with_one, after = (size / 1024 for size in kibibytes)
    assert count == 16
    # The one kept by the loop, the one asked for, and two ahead.
    assert 32 <= peak < 4 * 16 + 12
    assert 16 <= with_one < 16 + 8
    assert after < 8


def test_closing_ends_its_threads(model):
    def threads():
        return set(os.listdir("/proc/self/task"))

    tensors = stream(model, prefetch=0)
    next(tensors)
    during = threads()
    tensors.close()
    eventually(threads, lambda now: len(during - now) >= 8)
    assert not any(path.startswith(str(model)) for path in open_files())
    assert list(tensors) == []
