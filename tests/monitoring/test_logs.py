"""With --log-format json, each line on stderr is one JSON object."""

import datetime
import json
import os
import pty
import re
import signal

import pytest

from tests.support.command import load, load_command, read_until, run, started, weightlift

JSON = ("--log-format", "json")


def entries(text):
    parsed = [json.loads(line) for line in text.splitlines()]
    for entry in parsed:
        assert entry.keys() - {"name", "version", "worker"} == {"time", "level", "message"}
        assert datetime.datetime.fromisoformat(entry.pop("time")).tzinfo == datetime.UTC
        assert entry["level"] in ("info", "warning", "error")
    return parsed


def messages(text, level):
    return [entry["message"] for entry in entries(text) if entry["level"] == level]


@pytest.mark.parametrize("ranks", [None, 2])
def test_progress_is_logged_and_the_result_is_unchanged(model, ranks):
    result = load(model, *JSON, "--name", "m", ranks=ranks)
    assert result.report()["shards"] == load(model, ranks=ranks).report()["shards"]
    *_, last = entries(result.stderr)
    assert last.pop("message").startswith("loading: 100%")
    rank = {"worker": "0"} if ranks else {}
    assert last == {"level": "info", "name": "m", "version": 1} | rank


def test_a_terminal_gets_no_bar(model):
    ours, theirs = pty.openpty()
    with started(load_command(model, *JSON), {"TERM": "xterm"}, stderr=theirs) as process:
        text = read_until(ours, re.compile(r"100%.*\n"))
        process.finish().succeeded()
    os.close(ours)
    os.close(theirs)
    assert "100%" in messages(text, "info")[-1]


@pytest.mark.parametrize("command", [["inspect"], ["plan", "--hosts=1"], ["load"]])
def test_an_error_says_the_same_as_in_text_whatever_its_bytes(command, tmp_path):
    path = tmp_path / os.fsdecode(b'a"b\\c\nd\x1b\xff\xe2\x80\xa8\xc3\xa9')
    result = weightlift(*command, path, *JSON)
    assert (result.status, result.stdout) == (2, "")
    (error,) = messages(result.stderr, "error")
    assert 'a"b\\c\\x0ad\\x1b\\xff\\u2028é' in error
    assert weightlift(*command, path).stderr.endswith(f"weightlift: error: {error}\n")


@pytest.mark.parametrize(
    "words", [["status"], ["inspect", "a", "b"], ["load", "a", "--staging-bytes=x"], ["worker"]]
)
def test_a_wrong_command_line(words):
    result = weightlift(*words, *JSON)
    assert result.status == 2
    assert "--help" in messages(result.stderr, "error")[0]


def test_the_service_names_its_workers_and_loads(empty_cluster, model):
    cluster = empty_cluster
    coordinator = cluster.spawn(["weightlift", "coordinator", "--listen", cluster.address, *JSON])
    coordinator.wait_for("listening on")
    worker = cluster.spawn_worker("w", *JSON, env={"GRPC_VERBOSITY": "info", "GRPC_TRACE": "api"})
    result = cluster.cli("load", model, "--hosts=1", "--name=m", *JSON).succeeded()
    assert entries(result.stderr)[-1]["name"] == "m"
    for daemon in worker, coordinator:
        daemon.terminate()
        assert daemon.exit_status() == 0

    logged = entries(coordinator.log())
    assert {"level": "info", "message": "worker w connected with 1 device", "worker": "w"} in logged
    assert {"level": "info", "message": "m version 1: ready", "name": "m", "version": 1} in logged
    assert {entry["worker"] for entry in entries(worker.log())} == {"w"}
    assert any("grpc_channel_create" in message for message in messages(worker.log(), "info"))


def test_the_last_words_of_a_library(model, stand_in):
    without_core = ["prlimit", "--core=0"]
    result = load(model, *JSON, devices="cuda", env=stand_in.env(devices="x"), under=without_core)
    assert result.status == -signal.SIGABRT
    assert messages(result.stderr, "warning") == ["stand-in CUDA driver: 'x' is not a number"]


def test_a_command_keeps_its_own_stderr(model):
    command = ["sh", "-c", "echo its own >&2"]
    result = run(["weightlift", "load", model, "--devices=cpu", *JSON, "--", *command]).succeeded()
    ours, theirs = result.stderr.rstrip().rsplit("\n", 1)
    assert theirs == "its own"
    assert messages(ours, "info")[-1].startswith("loaded ")
