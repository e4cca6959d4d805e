"""weightlift.stream: its order, its bounds, and how it ends."""

import json
import os
import random
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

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

    before = threads()
    tensors = stream(model, prefetch=0)
    next(tensors)
    assert threads() - before
    tensors.close()
    eventually(threads, lambda now: not now - before)
    assert not any(path.startswith(str(model)) for path in open_files())
    assert list(tensors) == []


def small_tensors(path, count=1024):
    """64 KiB each."""
    return write_file(path, [Tensor(f"t{i}", "U8", (64 << 10,)) for i in range(count)])


def test_it_reads_ahead_by_bytes_and_no_further(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    checkpoints.make_cached(path := small_tensors(tmp_path / "f"))
    before = bytes_read()
    tensors = stream(path, staging_bytes="32M")
    eventually(bytes_read, lambda now: now - before > 6 * MIB)
    tensors.close()
    del tensors
    assert bytes_read() - before < 16 * MIB


@pytest.mark.parametrize("prepare", [checkpoints.make_cached, checkpoints.make_cold])
@pytest.mark.parametrize("seed", range(3))
def test_dropped_memory_is_used_again_and_kept_tensors_stay(tmp_path, prepare, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 6, 1000, 40_000, 300_000, 1_100_000]) for _ in range(300)]
    tensors = [Tensor(f"t{i}", rng.choice(["U8", "F16"]), (size,)) for i, size in enumerate(sizes)]
    path = write_file(tmp_path / "f", tensors, misalignment=seed)
    stored, kept = stored_bytes(path), {}
    prepare(path)
    for name, tensor in stream(path, staging_bytes="64M"):
        assert tensor.tobytes() == stored[name], name
        if rng.random() < 0.04:
            kept[name] = tensor
        else:
            tensor.fill(1)  # It is the caller's to write to.
    assert contents(kept) == {name: stored[name] for name in kept}


def test_a_kept_tensor_pins_only_its_own_pages(tmp_path):
    write_sparse(tmp_path / "f", [Tensor(f"t{i}", "U8", (256 << 10,)) for i in range(1024)])
    code = """
        import itertools, json, re, numpy
        def status(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        idle = status("VmRSS")
        tensors = weightlift.stream(sys.argv[1], framework="numpy", staging_bytes="64M")
        kept = list(itertools.islice(tensors, 0, None, 16))
        print(json.dumps([len(kept), status("VmHWM") - idle, status("VmRSS") - idle]))
    """
    count, peak, after = run(program(code, tmp_path / "f")).report()
    assert count == 64
    assert peak / 1024 < 16 + 64
    assert 16 <= after / 1024 < 16 + 8


def test_each_tensor_that_overflows_is_named_just_before_it_comes(tmp_path):
    values = {f"t{i}": np.full(10, 1e9 if i in (3, 4, 7) else i, np.float32) for i in range(10)}
    save_file(values, tmp_path / "f")
    seen = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name, _ in stream(tmp_path / "f", dtype="f16", allow_overflow=True):
            if caught and f"'{name}'" in str(caught.pop().message):
                seen.append(name)
    assert (seen, caught) == (["t3", "t4", "t7"], [])
    tensors = stream(tmp_path / "f", dtype="f16")
    assert [next(tensors)[0] for _ in range(3)] == ["t0", "t1", "t2"]
    with pytest.raises(ValueError, match="'t3' infinite"):
        next(tensors)
