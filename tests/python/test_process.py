"""The package within a process: signals, threads, forks, exit, and the stand-in CUDA driver."""

import errno
import hashlib
import re
import signal
import socket
import tempfile

import pytest

from tests.support.casts import remove_nans
from tests.support.checkpoints import MIB, Tensor, write_file, write_folder
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import TIMEOUT, read_until, run, started
from tests.support.namespaces import unshared
from tests.support.oracle import expected_shards
from tests.support.python_package import CUDA_CONSUMER, program, stored_bytes

HOWS = ["load", "stream"]


def digests(checkpoint):
    return {n: hashlib.sha256(data).hexdigest() for n, data in stored_bytes(checkpoint).items()}


def test_frameworks_are_imported_only_when_used(large_file):
    code = """
        heavy = {"torch", "jax", "numpy", "grpc", "google.protobuf"}
        weightlift.plan(sys.argv[1], devices="cpu")
        print(*sorted(heavy & set(sys.modules)))
        weightlift.load(sys.argv[1], framework="numpy")
        print(*sorted(heavy & set(sys.modules)))
    """
    result = run(program(code, large_file)).succeeded()
    assert (result.stdout, result.stderr) == ("\nnumpy\n", "")


@pytest.mark.parametrize("how", HOWS)
def test_other_threads_run_and_ctrl_c_ends_a_read_that_hangs(large_file, gate, how):
    code = f"""
        import os, signal, threading
        def answer():
            signal.sigwait([signal.SIGUSR1])
            print("another thread ran", flush=True)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        threading.Thread(target=answer).start()
        try:
            dict(weightlift.{how}(sys.argv[1], framework="numpy"))
        except KeyboardInterrupt:
            print("interrupted")
    """
    with started([*gate.at(IN_LARGE_FILE), *program(code, large_file)]) as process:
        gate.wait()
        process.popen.send_signal(signal.SIGUSR1)
        read_until(process.popen.stdout.fileno(), re.compile("another thread ran\n"))
        process.popen.send_signal(signal.SIGINT)
        result = process.finish().succeeded()
    assert (result.stdout, result.stderr) == ("interrupted\n", "")


def test_ctrl_c_ends_a_stream_whose_read_hangs_before_the_caller_has_it(large_file, gate):
    code = """
        import _thread, functools, operator, signal
        def once_the_read_hangs(*_):
            signal.sigwait([signal.SIGUSR1])
            raise KeyboardInterrupt
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.signal(signal.SIGINT, once_the_read_hangs)
        checkpoint = weightlift._engine.Checkpoint(sys.argv[1], "", False, "")
        start = functools.partial(checkpoint.stream, ["cpu:0"], None, 1, 2)
        try:
            # With no Python code between the two, it is the engine that meets the signal.
            list(map(operator.call, [_thread.interrupt_main, start]))
        except KeyboardInterrupt:
            print("interrupted")
    """
    with started([*gate.at(IN_LARGE_FILE), *program(code, large_file)]) as process:
        gate.wait()
        process.popen.send_signal(signal.SIGUSR1)
        result = process.finish().succeeded()
    assert (result.stdout, result.stderr) == ("interrupted\n", "")


def test_ctrl_c_withdraws_a_request_to_attach():
    code = """
        import signal
        try:
            weightlift.attach(name="model", socket=sys.argv[1], mode="own", framework="numpy")
        except KeyboardInterrupt:
            signal.pause()
    """
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as silent_worker:
        silent_worker.bind(f"{folder}/socket")
        silent_worker.listen()
        silent_worker.settimeout(TIMEOUT)
        with started(program(code, f"{folder}/socket")) as process:
            with silent_worker.accept()[0] as connection:
                connection.settimeout(TIMEOUT)
                process.popen.send_signal(signal.SIGINT)
                while connection.recv(4096):
                    pass
            process.popen.terminate()
            assert process.finish().status == -signal.SIGTERM


@pytest.mark.parametrize("how", HOWS)
def test_a_failed_read_is_an_os_error(large_file, gate, how):
    code = f"dict(weightlift.{how}(sys.argv[1], framework='numpy'))"
    with started([*gate.at(IN_LARGE_FILE), *program(code, large_file)]) as process:
        gate.wait().fail(errno.EIO)
        last_line = process.finish().stderr.splitlines()[-1]
    assert re.fullmatch(r"OSError: cannot read .*large.safetensors .*output error", last_line)


def test_an_unreadable_file_is_a_permission_error(large_file):
    large_file.chmod(0)
    # In a user namespace that maps no user, even root is refused.
    powerless = unshared("--user")
    result = run([*powerless, *program("weightlift.load(sys.argv[1])", large_file)])
    assert result.stderr.splitlines()[-1].startswith("PermissionError: no permission to read")


def test_more_files_than_the_limit_allows(tmp_path):
    write_folder(tmp_path, [Tensor(f"t{i}", "U8", (8,)) for i in range(300)], files=300)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, int(sys.argv[2])))
        print(len(weightlift.load(sys.argv[1], framework="numpy")))
    """
    for hard_limit in (1024, 128):
        assert run(program(code, tmp_path, hard_limit)).report() == 300


def test_running_out_of_descriptors_is_an_os_error(large_file):
    code = """
        import resource
        weightlift.load(sys.argv[1], framework="numpy")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        weightlift.load(sys.argv[1], framework="numpy")
    """
    error = run(program(code, large_file)).stderr.splitlines()[-1]
    assert re.match("(?i)OSError: .*too many open files", error)


def test_fork_and_exit_with_live_tensors_and_streams(large_file):
    code = """
        import os, threading, zlib
        def load():
            return weightlift.load(sys.argv[1], framework="numpy")
        loaded, streaming = load(), weightlift.stream(sys.argv[1], framework="numpy")
        _, first = next(streaming)
        expected = zlib.crc32(first)
        if os.fork() == 0:
            assert zlib.crc32(loaded["layer0"]) == zlib.crc32(load()["layer0"]) == expected
            try:
                next(streaming)
            except RuntimeError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0
        assert zlib.crc32(next(streaming)[1]) == zlib.crc32(loaded["layer1"])
        busy = threading.Event()
        def work():
            while load():
                busy.set()
        threading.Thread(target=work, daemon=True).start()
        busy.wait()
    """
    result = run(program(code, large_file), {"PYTHONWARNINGS": "ignore"}).succeeded()
    assert (result.stdout, result.stderr) == ("it cannot be used in a forked child\n", "")


@pytest.mark.parametrize("dtype", ["", "f16"])
def test_loading_and_streaming_onto_gpus(model, stand_in, dtype):
    code = """
        import os
        checkpoint = _engine.Checkpoint(sys.argv[1], "", False, sys.argv[2], False, True)
        names = [name for name, _, _ in checkpoint.contents()[0]]
        loaded, remarks, _ = checkpoint.load("cuda:1", None, 1)
        stream = checkpoint.stream(["cuda:2", "cuda:0"], 65536, 1, 2)
        streamed, own_remarks = zip(*[stream.next() for _ in names])
        assert (len(remarks), sum(map(len, own_remarks))) == ((1, 1) if sys.argv[2] else (0, 0))
        stream.close()
        if os.fork() == 0:
            del loaded, streamed
            os._exit(0)
        assert os.wait()[1] == 0
        results = zip(loaded, *zip(*streamed))
        print(json.dumps({n: {b.device: digest(b) for b in all} for n, all in zip(names, results)}))
    """
    found = run(program(CUDA_CONSUMER + code, remove_nans(model), dtype), stand_in.env()).report()
    gpus, expected = ["cuda:0", "cuda:1", "cuda:2"], expected_shards(model, dtype=dtype)
    assert found == {name: dict.fromkeys(gpus, shard[2]) for (name, _), shard in expected.items()}
    stand_in.assert_used_correctly()
    # The program's kernels are waited for before any of their memory goes.
    if not dtype:  # A cast also frees its scratch, which the program never saw.
        assert stand_in.calls("cuCtxSynchronize") == stand_in.calls("cuMemAddressFree") > 0


def test_a_stream_fits_a_gpu_that_the_whole_load_does_not(tmp_path, stand_in):
    tensors = [Tensor(f"large{i}", "U8", (2 * MIB,)) for i in range(12)]
    path = write_file(tmp_path / "f", tensors + [Tensor(f"t{i}", "U8", (9,)) for i in range(200)])
    code = """
        checkpoint = weightlift._engine.Checkpoint(sys.argv[1], "", False, "")
        stream = checkpoint.stream(["cuda:0"], None, 1, 2)
        for _ in range(12):
            stream.next()
        small = [stream.next() for _ in range(200)]
        for gpu in "cuda:0", "cuda:7":
            try:
                checkpoint.load(gpu, None, 1)
            except Exception as error:
                print(repr(error))
    """
    output = run(program(code, path), stand_in.env(memory=10 * MIB)).succeeded().stdout
    assert re.fullmatch(r"MemoryError.*fit in memory of cuda:0.*\nRuntimeError.*cuda:7.*\n", output)
    stand_in.assert_used_correctly()


def test_attaching_takes_the_gpu_of_the_callers_context(cluster, model, stand_in):
    [worker] = cluster.add_workers(1, devices="2xcuda", env=stand_in.env())
    cluster.api.load("m", model, hosts=1)
    code = """
        enter(1)
        weights = weightlift.attach("m", socket=sys.argv[1])
        leave(1)
        assert weights.device == "cuda:1"
        print(json.dumps({name: digest(shard.buffer) for name, shard in weights.shards.items()}))
    """
    found = run(program(CUDA_CONSUMER + code, worker.socket), stand_in.env()).report()
    assert found == digests(model)
    stand_in.assert_used_correctly()
