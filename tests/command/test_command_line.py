"""What a person at a terminal, or reading a log, sees."""

import os
import pty
import re
import signal
import sys
import termios

import pytest

from tests.support.checkpoints import MIB
from tests.support.command import ROOT, load, load_command, read_until, run, started, weightlift
from tests.support.namespaces import unshared

RATE = re.compile(r"[1-9][\d.]* [kKMGT]i?B/s")


@pytest.mark.parametrize(
    ("command", "mentions"),
    [
        ([], ["load", "plan", "inspect"]),
        (["load"], ["--devices", "--mesh", "--layout", "--digest", "--staging-bytes", "fsdp"]),
        (["load"], ["--host-index", "--listen", "--peer-listen", "--metrics", "srun"]),
        (["plan"], ["--hosts", "--devices", "--layout", "--max-buffer-bytes"]),
        (["inspect"], ["--json", "--variant"]),
    ],
)
def test_help(command, mentions):
    result = weightlift(*command, "--help").succeeded()
    assert [word for word in mentions if word not in result.stdout] == []
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ("--frobnicate", "--frobnicate"),
        ("--devices tpu", "tpu"),
        ("--devices 0xcpu", "0xcpu"),
        ("--devices cpu --staging-bytes 1K", "staging"),
        ("--devices cpu --staging-bytes 12Q", "12Q"),
        ("--devices cpu --max-buffer-bytes 1", "buffer"),
        ("--devices cpu --alignment 48", "power of two"),
        ("--devices cpu --strategy fastest", "fastest"),
        ("--devices cpu --strategy swap", "swap"),
        ("--devices cpu --layout tp", "tp"),
    ],
)
def test_a_bad_flag_is_refused_by_name(model, flags, mention):
    weightlift("load", model, *flags.split()).refused(mention)


def test_missing_arguments_are_refused(model, tmp_path):
    assert weightlift().status == 2
    weightlift("load").refused("checkpoint")
    weightlift("plan", model, "--hosts", "0").refused("hosts")
    load(tmp_path / "nowhere").refused(tmp_path / "nowhere", "does not exist")


def test_the_summary_is_printed_once_and_lists_each_host(large_file):
    flags = ["--devices", "2xcpu", "--layout", "fsdp"]
    summary = weightlift("load", large_file, *flags, ranks=2).succeeded().stdout
    assert summary.count("fsdp=4") == 1
    assert re.search(r"48(\.0+)? MiB", summary)
    # Hosts that look alike share a row.
    hosts = re.findall(r"^(\S+) +2 x cpu .*\b24(?:\.0+)? MiB", summary, re.MULTILINE)
    assert hosts in (["0", "1"], ["0-1"])
    assert RATE.search(summary)


def test_a_result_that_cannot_be_written_is_a_failure(model):
    to_a_full_disk = ["bash", "-c", 'exec "$@" >/dev/full', "bash"]
    load(model, under=to_a_full_disk).failed("write")


def test_progress_on_a_terminal_is_a_bar_with_rate_and_time_left(large_file, gate):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*gate.at(29 * MIB), *load_command(large_file)]
    try:
        with started(command, {"TERM": "xterm"}, stderr=terminal) as process:
            read = gate.wait()
            drawn = read_until(screen, re.compile(r"[1-9]\d*%.*B/s.*left"))
            read.release()
            assert len(process.finish().report()["shards"]) == 3
    finally:
        os.close(screen)
        os.close(terminal)
    assert "\r" in drawn
    assert re.search(r"\[#+\.+\]", drawn)


@pytest.mark.slow
def test_progress_in_a_log_is_plain_lines(large_file, gate):
    with started([*gate.at(29 * MIB), *load_command(large_file)]) as process:
        read = gate.wait()
        log = read_until(process.popen.stderr.fileno(), re.compile(r"[1-9]\d*%.*B/s.*\n"))
        read.release()
        log += process.finish().succeeded().stderr
    assert all(line.isprintable() for line in log.split("\n"))


@pytest.mark.slow
def test_ctrl_c_ends_a_load_whose_storage_hangs(large_file, gate):
    with started([*gate.at(29 * MIB), *load_command(large_file)]) as process:
        gate.wait()
        process.popen.send_signal(signal.SIGINT)
        result = process.finish()
    assert result.status == 130
    assert result.stdout == ""
    assert "interrupted" in result.stderr.lower()


def test_sigterm_ends_the_first_process_of_a_container(model, gate):
    container = unshared("--pid", "--fork", "--kill-child")
    with started([*container, *gate.everywhere(0), "weightlift", "inspect", model]) as process:
        os.kill(gate.wait().pid, signal.SIGTERM)
        assert process.finish().status == 143


def test_the_demo_ends_with_a_load_on_eight_devices():
    output = run([sys.executable, ROOT / "tools/demo.py"]).succeeded().stdout
    assert "fsdp=8" in output.partition("mpirun")[2]
