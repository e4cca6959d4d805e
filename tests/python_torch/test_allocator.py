"""weightlift.load into torch's own memory, which is how it fills a GPU.

Torch cannot use the stand-in driver. So the path runs with real tensors in host memory, and on the
stand-in with a model of torch's allocator and stream.
"""

import contextlib
import errno
import hashlib
import re
import select
import signal
from types import SimpleNamespace

import pytest
import torch

import weightlift
from tests.support.casts import remove_nans
from tests.support.checkpoints import BITS, MIB, Tensor, write_file
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import read_until, run, started
from tests.support.oracle import expected_shards
from tests.support.python_package import CUDA_CONSUMER, contents, program, stored_bytes
from weightlift import _engine, _torch_load

# Keeps freed blocks until it is told to let go, or runs out. The work that is queued on its stream
# overwrites every block, and ends only after it has been polled a few times.
TORCH_ON_THE_STAND_IN = """
        import contextlib, math, types, warnings, weakref
        cached, live, modes = [], weakref.WeakSet(), set()
        def capture_mode():
            mode = c_int(0)
            assert cuda.cuInit(0) == 0 == cuda.cuThreadExchangeStreamCaptureMode(byref(mode))
            assert cuda.cuThreadExchangeStreamCaptureMode(byref(c_int(mode.value))) == 0
            return mode.value
        class OutOfMemoryError(RuntimeError):
            pass
        class Block:
            def __init__(self, shape, dtype, device):
                size = math.prod(shape) * weightlift._frameworks.bits(dtype) // 8
                if not any(buffer.nbytes == size for buffer in cached):
                    if _engine.free_bytes(device) < size:
                        cached.clear()
                    if _engine.free_bytes(device) < size:
                        raise OutOfMemoryError("torch's own words")
                    cached.extend(_engine.allocate(device, [size], 512))
                self.buffer = next(buffer for buffer in cached if buffer.nbytes == size)
                cached.remove(self.buffer)
                weakref.finalize(self, cached.append, self.buffer)
                live.add(self)
                modes.add(capture_mode())
            def data_ptr(self):
                return self.buffer.address
        class Event:
            def __init__(self, device):
                self.gpu, self.polls = int(device[5:]), 0
                queued.append(self)
            def query(self):
                modes.add(capture_mode())
                self.polls += 1
                if self.polls == 3:
                    enter(self.gpu)
                    stream, zeros = c_void_p(), bytes(max(one.buffer.nbytes for one in live))
                    assert cuda.cuStreamCreate(byref(stream), 1) == 0
                    for buffer in (block.buffer for block in live if block.buffer.nbytes):
                        to, size = c_uint64(buffer.address), c_size_t(buffer.nbytes)
                        assert cuda.cuMemcpyHtoDAsync_v2(to, zeros, size, stream) == 0
                    assert cuda.cuStreamSynchronize(stream) == 0 == cuda.cuStreamDestroy_v2(stream)
                    leave(self.gpu)
                return self.polls >= 3
        queued = []
        torch = sys.modules["torch"] = types.SimpleNamespace(empty=Block)
        vars(torch).update({own.name: name for name, own in weightlift._frameworks._TYPES.items()})
        torch.cuda = types.SimpleNamespace(
            OutOfMemoryError=OutOfMemoryError,
            current_stream=lambda device: types.SimpleNamespace(record_event=lambda: Event(device)),
            device=contextlib.nullcontext,
            device_count=lambda: 4,
            empty_cache=cached.clear,
            is_available=lambda: True,
            is_current_stream_capturing=lambda: False,
        )
        assert cuda.cuInit(0) == 0
"""


def with_torch(code, *args):
    return program(CUDA_CONSUMER + TORCH_ON_THE_STAND_IN + code, *args)


@pytest.fixture
def host_as_gpu(monkeypatch):
    idle = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: True))
    monkeypatch.setattr(_torch_load, "suits", lambda device: True)
    monkeypatch.setattr(_torch_load, "_beside_captures", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: idle)


@pytest.mark.filterwarnings("ignore:the cast made finite values infinite")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_tensor_is_an_allocation_of_torchs(tmp_path, request, dtype):
    tensors = [
        Tensor(f"{kind}{shape}", kind, shape)
        for kind, bits in BITS.items()
        for shape in [(30, 50, 4), (0, 4), ()]
        if bits != 6 and (shape or bits >= 8)
    ]
    path = write_file(tmp_path / "all.safetensors", tensors, misalignment=3)
    in_one_region = weightlift.load(path, allow_overflow=True, dtype=dtype)
    request.getfixturevalue("host_as_gpu")
    torch.use_deterministic_algorithms(True)  # Then torch.empty() writes, and takes fewer types.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    loaded = weightlift.load(path, allow_overflow=True, dtype=dtype, staging_bytes="32K")
    assert [(name, t.dtype, t.shape) for name, t in loaded.items()] == [
        (name, t.dtype, t.shape) for name, t in in_one_region.items()
    ]
    assert contents(loaded) == (contents(in_one_region) if dtype else stored_bytes(path))
    for tensor in loaded.values():
        storage = tensor.untyped_storage()
        assert (storage.resizable(), storage.nbytes()) == (True, tensor.nbytes)


@pytest.mark.usefixtures("host_as_gpu")
def test_an_allowed_overflow_is_a_warning_that_points_at_the_caller(model):
    with pytest.warns(UserWarning, match="made finite values infinite") as caught:
        weightlift.load(model, dtype="f16", allow_overflow=True)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_fill_needs_an_address_for_each_tensor(tmp_path):
    path = write_file(tmp_path / "f", [Tensor("empty", "U8", (0,)), Tensor("w", "U8", (8,))])
    checkpoint = _engine.Checkpoint(str(path), "", False, "")
    with pytest.raises(ValueError, match="one address for each"):
        checkpoint.fill("cpu:0", None, [0])
    with pytest.raises(ValueError, match="no memory for 'w'"):
        checkpoint.fill("cpu:0", None, [0, 0])


@pytest.mark.parametrize("dtype", ["", "f16"])
def test_a_gpu_is_filled_after_the_work_that_is_queued(model, stand_in, dtype):
    code = """
        import logging
        logging.basicConfig(level="INFO", format="%(message)s")
        options = {"dtype": sys.argv[2] or None, "allow_overflow": True}
        with warnings.catch_warnings(record=True) as caught:
            loaded = weightlift.load(sys.argv[1], "cuda:1", **options)
        assert len(caught) == bool(sys.argv[2])
        assert [event.polls for event in queued] == [3]
        assert (modes, capture_mode()) == ({2}, 0)
        print(json.dumps({name: digest(block.buffer) for name, block in loaded.items()}))
        del loaded
        cached.clear()
    """
    env = stand_in.env(fail="cuMemHostRegister")
    result = run(with_torch(code, remove_nans(model), dtype), env)
    expected = expected_shards(model, dtype=dtype)
    assert result.report() == {name: shard[2] for (name, _), shard in expected.items()}
    assert "pinning refused" in result.stderr
    stand_in.assert_used_correctly()


def test_cached_blocks_are_room_and_a_load_that_does_not_fit_leaves_nothing(tmp_path, stand_in):
    def checkpoint(count):
        tensors = [Tensor(f"t{i}", "BF16", (2 * MIB,)) for i in range(count)]
        return write_file(tmp_path / f"{count}.safetensors", tensors)

    code = """
        def fill_the_cache():
            [Block((4 << 20,), "U8", "cuda:0") for _ in range(6)]
            assert _engine.free_bytes("cuda:0") == 0
        fill_the_cache()
        assert len(weightlift.load(sys.argv[1], "cuda:0")) == 2
        fill_the_cache()
        assert len(weightlift.load(sys.argv[1], "cuda:0", dtype="f32", staging_bytes="32K")) == 2
        for path, gpu in (sys.argv[2], "cuda:0"), (sys.argv[1], "cuda:4"):
            try:
                weightlift.load(path, gpu)
            except Exception as error:
                print(f"{type(error).__name__}: {error}")
                assert _engine.free_bytes("cuda:0") == 24 << 20
    """
    result = run(with_torch(code, checkpoint(2), checkpoint(7)), stand_in.env(memory=24 * MIB))
    assert result.succeeded().stdout.splitlines() == [
        "MemoryError: the load does not fit in memory of cuda:0: it needs 28 MiB, and torch ran "
        "out after 24 MiB (torch's own words)",
        "RuntimeError: cannot use device 'cuda:4': torch's last GPU is cuda:3",
    ]
    stand_in.assert_used_correctly()


def test_a_load_within_a_graphs_capture_takes_nothing_of_torchs(model, stand_in):
    code = """
        torch.cuda.is_current_stream_capturing = lambda: True
        weightlift._frameworks._CONVERTERS["torch"] = lambda buffer, dtype, shape: digest(buffer)
        print(json.dumps(weightlift.load(sys.argv[1], "cuda:1")))
        assert not cached and not queued
    """
    found = run(with_torch(code, model), stand_in.env()).report()
    assert found == {n: hashlib.sha256(data).hexdigest() for n, data in stored_bytes(model).items()}


def test_a_failed_read_leaves_no_copy_under_way_and_no_tensor(large_file, gate, stand_in):
    code = """
        try:
            weightlift.load(sys.argv[1], "cuda:0")
        except OSError as error:
            assert len(live) == 0 and len(cached) == 3
            cached.clear()  # Under a pending copy, this is a violation.
            print(error)
    """
    with started([*gate.at(IN_LARGE_FILE), *with_torch(code, large_file)], stand_in.env()) as job:
        gate.wait().fail(errno.EIO)
        assert "output error" in job.finish().succeeded().stdout
    stand_in.assert_used_correctly()


def test_ctrl_c_waits_for_a_read_that_would_still_be_written(large_file, gate, stand_in, tmp_path):
    code = """
        import os, signal
        def interrupt(*_):
            print("signalled", flush=True)
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, interrupt)
        try:
            weightlift.load(sys.argv[1], "cuda:0")
        except KeyboardInterrupt:
            print(os.path.exists(sys.argv[2]), len(live), flush=True)
        cached.clear()
    """
    released = tmp_path / "released"
    command = [*gate.at(IN_LARGE_FILE), *with_torch(code, large_file, released)]
    with started(command, stand_in.env()) as job:
        read = gate.wait()
        job.popen.send_signal(signal.SIGINT)
        read_until(job.popen.stdout.fileno(), re.compile("signalled\n"))
        # A load into the engine's own memory gives up on a read after two seconds.
        select.select([job.popen.stdout], [], [], 3)
        released.touch()
        read.release()
        assert job.finish().succeeded().stdout == "True 0\n"
    stand_in.assert_used_correctly()


SIDE_STREAMS = """
        class Side:
            def __init__(self, device):
                self.record_event = lambda: types.SimpleNamespace(query=lambda: True)
        current = []
        @contextlib.contextmanager
        def on_stream(stream):
            current.append(stream)
            yield
            current.pop()
        def empty(shape, dtype, device):
            assert isinstance(current[-1], Side)
            block = Block(shape, dtype, device)
            block.record_stream = functools.partial(setattr, weakref.proxy(block), "used_on")
            return block
        import functools
        torch.empty = empty
        work, awaited = [], []
        class Current(str):
            def record_event(self):
                work.append(len(live))
                number = len(work)
                return types.SimpleNamespace(query=lambda: not awaited.append(len(work) - number))
        vars(torch.cuda).update(Stream=Side, stream=on_stream, current_stream=Current)
"""


@pytest.mark.parametrize("dtype", ["", "f16"])
def test_a_stream_onto_gpus_takes_torchs_memory_and_waits_for_no_recent_work(
    model, stand_in, dtype
):
    code = """
        warnings.simplefilter("ignore")
        found, gpus = {}, ["cuda:2", "cuda:0"]
        options = {"dtype": sys.argv[2] or None, "allow_overflow": True}
        for name, replicas in weightlift.stream(sys.argv[1], gpus, **options):
            assert [replica.used_on for replica in replicas] == gpus
            [found[name]] = {digest(replica.buffer) for replica in replicas}
        del replicas
        assert not live and not queued and modes == {2} and all(age >= 4 for age in awaited)
        print(json.dumps(found))
        cached.clear()
    """
    result = run(with_torch(SIDE_STREAMS + code, remove_nans(model), dtype), stand_in.env())
    expected = expected_shards(model, dtype=dtype)
    assert result.report() == {name: shard[2] for (name, _), shard in expected.items()}
    stand_in.assert_used_correctly()


def test_a_stream_reuses_torchs_blocks_and_a_dropped_one_stops_writing_first(tmp_path, stand_in):
    path = write_file(tmp_path / "f", [Tensor(f"t{i}", "U8", (2 * MIB,)) for i in range(20)])
    code = """
        weightlift.stream(sys.argv[1], "cuda:0")
        assert not live
        cached.clear()  # Under a pending copy, this is a violation.
        found = {n: digest(t.buffer) for n, t in weightlift.stream(sys.argv[1], "cuda:0")}
        print(json.dumps(found))
        assert set(awaited) == {4}  # A slow consumer holds the stream back.
        try:
            dict(weightlift.stream(sys.argv[1], "cuda:0"))
        except MemoryError as error:
            print(error, file=sys.stderr)
        cached.clear()
    """
    result = run(with_torch(SIDE_STREAMS + code, path), stand_in.env(memory=16 * MIB))
    assert result.report() == {
        n: hashlib.sha256(data).hexdigest() for n, data in stored_bytes(path).items()
    }
    assert "does not fit in memory of cuda:0" in result.stderr
    stand_in.assert_used_correctly()
