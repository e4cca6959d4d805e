"""`weightlift load ... -- COMMAND`, alone and under mpirun."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.attach import PROBE, assert_exact
from tests.support.checkpoints import SMALL_MODEL
from tests.support.command import BUILT, ROOT, mpirun, read_until, run, started, weightlift
from tests.support.namespaces import unshared
from tests.support.oracle import FSDP
from tests.support.waiting import PATIENCE

PRINT_SIGNALS = [sys.executable, "-IS", ROOT / "tests/support/print_signals.py"]
alone_and_under_mpirun = pytest.mark.parametrize("ranks", [None, 2])


def load_then(checkpoint, *command, flags=("--devices", "cpu")):
    return ["weightlift", "load", checkpoint, *flags, "--", *command]


def launch(command, ranks, env=None):
    return weightlift(*command[1:], ranks=ranks, env=env)


def outputs_of(program, checkpoint, devices, ranks, env=None):
    """What the program prints on each rank, by way of files, since mpirun would interleave it."""
    words = ["sh", "-c", 'exec "$0" > "$1/$$.out"', program, checkpoint.parent]
    command = load_then(checkpoint, *words, flags=["--devices", devices, "--layout", FSDP])
    assert launch(command, ranks, env).succeeded().stdout == ""
    outputs = [path.read_text() for path in checkpoint.parent.glob("*.out")]
    assert len(outputs) == (ranks or 1)
    return outputs


def expect(fd, line, count=1):
    """Reads that many more lines, which must all be this one."""
    text = read_until(fd, re.compile(rf"(.*\n){{{count}}}"))
    assert text.split() == [line] * count


@pytest.mark.parametrize(("ranks", "devices"), [(None, "cpu"), (3, "cpu"), (None, "cuda")])
def test_the_command_attaches_with_no_arguments(model, stand_in, ranks, devices):
    outputs = outputs_of(PROBE, model, devices, ranks, stand_in.env(devices=1))
    seen = [json.loads(output) for output in outputs]
    assert_exact(seen, model, FSDP, {"fsdp": ranks or 1})


@alone_and_under_mpirun
def test_its_environment_and_arguments(model, ranks):
    script = 'test -S "$WEIGHTLIFT_SOCKET" && echo "$WEIGHTLIFT_SOCKET|$WEIGHTLIFT_NAME|'
    script += '$WEIGHTLIFT_VERSION|$INHERITED|$1|$2"'
    words = ["sh", "-c", script, "sh", "--json", "two words"]
    command = load_then(model, *words, flags=["--devices", "cpu", "--name", "llama"])
    result = launch(command, ranks, {"INHERITED": "yes"}).succeeded()
    lines = [line.split("|") for line in result.stdout.splitlines()]
    assert [line[1:] for line in lines] == [["llama", "1", "yes", "--json", "two words"]] * (
        ranks or 1
    )
    sockets = {Path(line[0]) for line in lines}
    assert len(sockets) == len(lines)
    assert not any(path.exists() for path in sockets)


def test_it_inherits_no_descriptor_and_no_blocked_signal(model):
    # The last 7 digits of a mask cover the standard signals, and not the C library's own.
    masks = ["sed", "-nE", r"s/^(Sig(Blk|Ign):).*(.{7})$/\1 \3/p", "/proc/self/status"]
    for probe in ["ls", "/proc/self/fd"], masks:
        assert run(load_then(model, *probe)).succeeded().stdout == run(probe).stdout != ""


def test_it_may_attach_again_and_again(model):
    script = 'echo scribble | "$0" --mode own --hold >/dev/null && "$0"'
    assert_exact(run(load_then(model, "sh", "-c", script, PROBE)).report(), model)


@alone_and_under_mpirun
@pytest.mark.parametrize(("script", "status"), [("exit 37", 37), ("kill -KILL $$", 137)])
def test_its_exit_status_is_returned(model, ranks, script, status):
    assert launch(load_then(model, "sh", "-c", script), ranks).status == status


def test_its_exit_status_is_returned_under_a_parent_that_ignores_children(model):
    command = ["env", "--ignore-signal=CHLD", *load_then(model, "sh", "-c", "exit 37")]
    assert run(command).status == 37


def test_its_orphans_are_reaped_in_a_container(model):
    """A zombie keeps its entry in /proc."""
    script = """
        orphan=$(sh -c 'sleep 1000 >/dev/null & echo $!')
        kill $orphan
        timeout 30 sh -c "while [ -e /proc/$orphan ]; do sleep 0.01; done" && exit 37
    """
    container = unshared("--pid", "--fork", "--kill-child", "--mount-proc")
    assert run([*container, *load_then(model, "sh", "-c", script)]).status == 37


def test_one_failing_rank_fails_the_job(model):
    script = "exit $((OMPI_COMM_WORLD_RANK == 1 ? 37 : 0))"
    assert launch(load_then(model, "sh", "-c", script), ranks=3).status == 37


@alone_and_under_mpirun
def test_a_missing_command_is_named(model, ranks):
    result = launch(load_then(model, "no-such-program"), ranks)
    assert result.status in (2, 127)
    assert "no-such-program" in result.messages("error")[0]


@alone_and_under_mpirun
def test_it_does_not_run_after_a_failed_load(tmp_path, ranks):
    launch(load_then(tmp_path / "absent", "echo", "ran"), ranks).refused("absent")


def test_each_signal_is_forwarded_once(model):
    with started(load_then(model, *PRINT_SIGNALS)) as job:
        expect(job.popen.stdout.fileno(), "ready")
        for name in "SIGHUP", "SIGINT", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2":
            job.popen.send_signal(signal.Signals[name])
            expect(job.popen.stdout.fileno(), name)
        job.popen.terminate()
        result = job.finish()
    assert (result.status, result.stdout) == (42, "")


def test_each_rank_gets_a_signal_to_mpirun_once(model):
    with started(mpirun(*[load_then(model, *PRINT_SIGNALS)] * 2)) as job:
        expect(job.popen.stdout.fileno(), "ready", 2)
        for name in "SIGUSR1", "SIGUSR2", "SIGUSR1", "SIGUSR2":
            job.popen.send_signal(signal.Signals[name])
            expect(job.popen.stdout.fileno(), name, 2)


def test_ctrl_c_at_a_terminal_arrives_once(model):
    terminal, far_end = pty.openpty()
    command = ["setsid", "--ctty", *load_then(model, *PRINT_SIGNALS)]
    with subprocess.Popen(command, stdin=far_end, stdout=subprocess.PIPE) as job:
        try:
            expect(job.stdout.fileno(), "ready")
            for _ in range(3):
                os.write(terminal, b"\x03")
                expect(job.stdout.fileno(), "SIGINT")
                # A second copy would arrive before this does.
                job.send_signal(signal.SIGUSR2)
                expect(job.stdout.fileno(), "SIGUSR2")
            job.terminate()
            assert job.wait(PATIENCE) == 42
        finally:
            os.close(terminal)
            os.close(far_end)
            job.terminate()


def test_it_learns_that_the_terminal_has_hung_up(model):
    terminal, far_end = pty.openpty()
    command = ["setsid", "--ctty", *load_then(model, *PRINT_SIGNALS)]
    with subprocess.Popen(command, stdin=far_end, stdout=subprocess.PIPE) as job:
        try:
            with open(terminal, "rb"), open(far_end, "rb"):
                expect(job.stdout.fileno(), "ready")
            expect(job.stdout.fileno(), "SIGHUP")
        finally:
            job.terminate()


@alone_and_under_mpirun
def test_the_example(model, ranks):
    for output in outputs_of(BUILT / "examples/attach", model, "cpu", ranks):
        for tensor in SMALL_MODEL:
            assert f"\n{tensor.name} {tensor.dtype} " in output


def test_the_command_can_be_an_mpi_program_though_a_rank_leaves_mpi_late(model):
    late = ["env", f"LD_PRELOAD={BUILT / 'tests/liblate_departure.so'}"]
    inner = ["env", "-u", "LD_PRELOAD", "weightlift", "load", model, "--devices", "cpu", "--json"]
    result = run(["mpirun", "-np", 2, *late, *load_then(model, *inner)])
    assert len(result.report()["hosts"]) == 2
    assert "rank 0 is late" in result.stderr
