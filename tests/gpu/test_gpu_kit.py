"""Rehearses the GPU kit, so that it works on the day that it meets a GPU."""

import json
import math
import os
import subprocess
import time

import pytest

from bench.race.field import COMMAND, COPIES, Entry
from bench.race.timed import TimedRace
from tests.support import command
from tools import bundle, gpu_kit
from tools.gpu_kit_files import context, digests, models, python_package, steps, watchdog

pytestmark = pytest.mark.slow

# No test should depend on the speed of this machine.
UNHURRIED = ["--seconds", "3000", "--patience", "300"]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    gpu_kit.assemble(folder / "packed")
    return (folder / "packed").rename(folder / "moved elsewhere")


def run(kit, folder, *flags, **env):
    return subprocess.run(
        [kit / "run", *UNHURRIED, *flags],
        cwd=folder,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def saved(folder):
    return context.read_results(folder / "gpu-kit-results")


def outcomes(folder):
    return {entry["step"]: entry["outcome"] for entry in saved(folder) if "outcome" in entry}


def test_programs_take_their_libraries_from_the_kit(kit):
    for program in gpu_kit.PROGRAMS.values():
        folders = {path.resolve().parent for path in bundle.libraries_of(kit / program).values()}
        assert folders == {(kit / "lib").resolve()}
    assert not list(kit.glob("lib/libcuda*"))
    for program in gpu_kit.MPI:
        libraries = bundle.libraries_of(kit / "mpi" / program).values()
        assert {path.parent for path in libraries} == {(kit / "mpi/lib").resolve()}


def test_rehearsal_passes_and_says_what_it_is(kit, tmp_path):
    result = run(kit, tmp_path, "--rehearse", "--no-peers", "--layers", "1")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert lines[0].startswith("REHEARSAL")
    assert outcomes(tmp_path) == dict.fromkeys([*steps.STEPS, "stand-in log"], "passed")
    assert f"weightlift from {kit}/python" in result.stdout
    for call in ("load", "stream", "load_into", "attach", "save", "save without waiting", "update"):
        assert f"{call} on cpu: all 8 tensors are right" in lines

    entries = saved(tmp_path)
    assert all(entry["rehearsal"] for entry in entries)
    assert [entry["ranks"] for entry in entries if "ranks" in entry] == [4]
    timed = dict.fromkeys(entry["step"] for entry in entries if "rate" in entry)
    assert list(timed) == ["cached", "tp", "cast", "stream", "cold"]
    assert (tmp_path / "gpu-kit-results/log.txt").read_text() == result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-kit-results"]


def test_the_main_job_has_as_many_bytes_as_gpt2():
    assert 4 * sum(map(math.prod, models.gpt2_shapes().values())) == 548_090_880


def test_checks_catch_copies_that_never_arrive(kit, tmp_path):
    names = ["digests", "casts", "attach", "job", "tp", "cast"]
    flags = ["--rehearse", "--layers", "1", "--only", *names]
    # Result 0 makes the call report success and do nothing.
    result = run(kit, tmp_path, *flags, STAND_IN_CUDA_FAIL="cuMemcpyHtoDAsync:2:0")
    assert result.returncode == 1
    assert [e["step"] for e in saved(tmp_path) if "are wrong" in e.get("error", "")] == names
    assert [step for step, outcome in outcomes(tmp_path).items() if outcome == "FAILED"] == names


def test_one_gpu_skips_the_steps_for_two_but_still_gets_a_split(kit, tmp_path):
    flags = ["--rehearse", "--layers", "1", "--only", "cross-gpu", "nccl", "tp"]
    result = run(kit, tmp_path, *flags, STAND_IN_CUDA_DEVICES="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [outcomes(tmp_path)[step] for step in flags[-3:]] == ["skipped", "skipped", "passed"]
    assert "All 22 shards equal the CPU's." in result.stdout  # 11 tensors, split in two.


@pytest.mark.parametrize(
    ("limit", "status", "line"),
    [
        ("--patience", 1, "gpus: FAILED (killed after it printed nothing for 1"),
        ("--seconds", 3, "cold: NOT RUN (out of time)"),
    ],
)
def test_a_gpu_that_hangs_ends_in_a_summary(kit, tmp_path, limit, status, line):
    flags = ["--rehearse", limit, "1"]
    result = run(kit, tmp_path, *flags, STAND_IN_CUDA_WAIT_MS="3600000")
    assert result.returncode == status, result.stdout + result.stderr
    assert line in result.stdout.partition("## summary")[2]


def test_the_watchdog_ends_processes_in_other_groups():
    # With job control, the shell gives its child a process group of its own, as mpirun does.
    script, sessions = "set -m; sleep 3600 & echo $$; wait", []

    def interrupt(text):
        sessions.append(int(text))
        assert len(watchdog.members(sessions[0])) == 2
        raise InterruptedError

    with pytest.raises(InterruptedError):
        watchdog.watch(["bash", "-c", script], interrupt, 300, time.monotonic() + 300)
    assert watchdog.members(sessions[0]) == []


def test_a_checkpoint_cut_short_by_a_slow_disk_is_whole(tmp_path):
    groups = [{"a": [3, 5], "b": [7]}, {"late": [11]}]
    checkpoint = models.write(tmp_path / "model", groups, seconds=0, to_disk=True)
    assert list(checkpoint.tensor_digests()) == ["a", "b"]
    result = command.run(["weightlift", "load", checkpoint.path, "--digest", "--json"])
    checkpoint.check(json.loads(result.stdout)["shards"])


def test_a_race_outlasts_a_peer_that_hangs_and_one_that_is_wrong(tmp_path):
    checkpoint = models.write(tmp_path / "model", [{"a": [1024]}])

    def peer(name, script):
        return Entry(name, "defaults", ["sh", "-c", f"echo ready; cat; exec {script}", "--wait"])

    def answer(digest):
        return json.dumps({"seconds": 1, "bytes": 1, "shards": [{"name": "a", "sha256": digest}]})

    entries = [
        peer("InstantTensor", "sleep 3600"),
        peer("safetensors", f"echo '{answer('wrong')}'"),
        Entry("fastsafetensors", "defaults", ["sleep", "3600"]),
        Entry(COMMAND, "", ["echo", answer(checkpoint.tensor_digests()["a"])]),
        Entry(COPIES, "", ["echo", answer("")]),
    ]
    race = TimedRace(checkpoint, "cuda:0", "cached", entries)
    ran = [entry.contender for entry in race.run_until(time.monotonic() + 300, 2, patience=2)]
    # Twice in the first round, and once in the second.
    assert (sorted(ran), race.failures) == (sorted([COMMAND, COPIES] * 3), ())
    notes = {note.partition(" ")[0]: note for note in race.notes}
    assert "not ended" in notes["InstantTensor"]
    assert "not ended" in notes["fastsafetensors"]
    assert "wrong bytes" in notes["safetensors"]


def test_a_race_out_of_time_names_who_had_no_turn(tmp_path):
    checkpoint = models.write(tmp_path / "model", [{"a": [1]}])
    race = TimedRace(checkpoint, "cuda:0", "cached", [Entry(COMMAND, "defaults", ["false"])])
    assert list(race.run_until(time.monotonic(), 5, patience=300)) == []
    assert race.notes == {"had no turn, or no time to finish it: weightlift (defaults)"}
    assert not race.has_ratios()


def test_the_python_checks_catch_a_wrong_byte(tmp_path):
    digests.write_checkpoint(tmp_path / "model")
    file = next(tmp_path.glob("model/*.safetensors"))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    result = command.run(
        [*python_package.PROGRAM, "torch", "check_calls", "cpu", tmp_path / "model"]
    )
    assert result.status == 1
    assert "are wrong" in result.stderr


def test_a_machine_without_torch_is_told_what_did_not_run(kit, tmp_path):
    path = f"{os.environ['WEIGHTLIFT_TOOLCHAIN']}/bin:{os.environ['PATH']}"
    result = run(kit, tmp_path, "--rehearse", "--only", "torch", PATH=path)
    assert result.returncode == 3, result.stdout + result.stderr
    assert "has no torch" in result.stdout
    assert "torch: NOT RUN" in result.stdout


def test_the_stand_in_cannot_pass_for_a_gpu(kit, tmp_path):
    result = run(kit, tmp_path, LD_LIBRARY_PATH=str(kit / "stand_in"))
    assert result.returncode == 1
    assert "the driver is the stand-in" in result.stdout
