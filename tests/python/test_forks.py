"""A child that is forked while another thread is in the process's first load can load too."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.checkpoints import Tensor, write_file
from tests.support.command import TIMEOUT, run, started
from tests.support.python_package import program
from tests.support.waiting import eventually

QUIET = {"PYTHONWARNINGS": "ignore"}
CLOCK_NANOSLEEP = "230"

# Loading the CUDA driver is a static's initialiser, which lasts while the library is an open pipe.
IN_AN_INITIALISER = f"""
    import os, signal, threading
    def use_driver():
        try:
            weightlift._engine.free_bytes("cuda:0")
        except RuntimeError as error:
            return error
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    threading.Thread(target=use_driver).start()
    signal.sigwait([signal.SIGUSR1])
    if os.fork() == 0:
        signal.alarm({TIMEOUT // 2})
        print(use_driver(), flush=True)
        os._exit(0)
    os.mkdir(sys.argv[1])
    sys.exit(os.wait()[1])
"""


def fork_in_an_initialiser(folder, may_end):
    """What the child says. The initialiser ends after the fork, or once `may_end(pid)`."""
    os.mkfifo(library := folder / "libcuda.so.1")
    forked, env = folder / "forked", QUIET | {"LD_LIBRARY_PATH": str(folder)}
    with started(program(IN_AN_INITIALISER, forked), env) as process:
        with library.open("wb"):
            process.popen.send_signal(signal.SIGUSR1)
            eventually(lambda: forked.exists() or may_end(process.popen.pid))
        return process.finish().succeeded().stdout


def test_a_fork_waits_for_a_static_initialiser(tmp_path):
    def is_napping(pid):
        return Path(f"/proc/{pid}/syscall").read_text().split()[0] == CLOCK_NANOSLEEP

    assert "libcuda.so.1" in fork_in_an_initialiser(tmp_path, is_napping)


@pytest.mark.slow
def test_a_fork_gives_up_on_one_that_is_stuck_and_the_child_is_told_to_spawn(tmp_path):
    assert "spawn it instead" in fork_in_an_initialiser(tmp_path, lambda _: False)


def test_our_libraries_and_no_others_have_their_initialisers_waited_for():
    code = "import ctypes; ctypes.CDLL('libstdc++.so.6')"
    log = run(program(code), {"LD_DEBUG": "bindings", "LD_BIND_NOW": "1"}).stderr
    bound = dict(re.findall(r"binding file (\S+) .* to (\S+) .*`__cxa_guard_acquire", log))
    assert any("protobuf" in user for user in bound)
    assert any("/libstdc++" in user for user in bound)
    for user, owner in bound.items():
        ours = Path(user).name.startswith(("libweightlift-", "_engine."))
        assert Path(owner).name.startswith("_engine.") == ours, user


def test_a_fork_waits_for_the_import_of_a_framework(tmp_path):
    (tmp_path / "ml_dtypes.py").write_text(
        "import __main__, logging, numpy\n"
        "__main__.importing.set()\n"
        "__main__.forking.wait()\n"
        "logging.getLogger('a fork takes the lock that this needs')\n"
        "bfloat16 = numpy.uint16\n"
    )
    code = f"""
        import os, signal, threading
        def load():
            return weightlift.load(sys.argv[1], framework="numpy")
        sys.path.insert(0, os.path.dirname(sys.argv[1]))
        importing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        threading.Thread(target=load).start()
        importing.wait()
        if os.fork() == 0:
            signal.alarm({TIMEOUT // 4})
            os._exit(load()["w"].size)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    path = write_file(tmp_path / "w.safetensors", [Tensor("w", "BF16", (7,))])
    assert run(program(code, path), QUIET).report() == 7


AT_ANY_MOMENT = f"""
    import os, signal, threading, time, ml_dtypes, numpy
    def load():
        tensors = weightlift.load(sys.argv[1], framework="numpy")
        layout = {{"rules": [{{"match": ".*"}}]}}
        plan = weightlift.plan(sys.argv[1], layout=layout, devices="cpu")
        assert len(tensors) == int(plan["tensors"])
    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm({TIMEOUT // 2})
            work()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    def trial(delay):
        for _ in range(2):
            threading.Thread(target=load).start()
        time.sleep(delay)
        in_child(load)
    start = time.monotonic()
    in_child(load)
    span, trials = time.monotonic() - start, int(sys.argv[2])
    for number in range(trials):  # Each in a process that has not loaded yet.
        in_child(lambda: trial(span * (number / trials) ** 2))
"""


@pytest.mark.slow
def test_a_fork_at_any_moment_of_a_local_load(model):
    run(program(AT_ANY_MOMENT, model, 200), QUIET).succeeded()


@pytest.mark.slow
def test_a_fork_at_any_moment_of_a_load_over_https(model, nginx):
    trust = dict.fromkeys(["CURL_CA_BUNDLE", "SSL_CERT_FILE"], str(nginx.ca_file))
    run(program(AT_ANY_MOMENT, nginx.serve(model, https=True), 50), QUIET | trust).succeeded()
