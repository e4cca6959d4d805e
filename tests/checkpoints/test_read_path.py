"""The tuned read path, each of its fallbacks, and files that change under a load."""

import ctypes
import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from bench import page_cache
from tests.support.checkpoints import MIB, Tensor, make_cold, write_file
from tests.support.command import BUILT, load, load_command, started, total
from tests.support.oracle import FSDP, assert_shards, expected_shards, reported_shards

IO_URING_SETUP = 425
NOTES = {"io_uring": "io_uring", "direct": "direct I/O", "huge_pages": "huge pages"}


def refused_here(path):
    """The features that this machine refuses of its own accord, found without weightlift."""
    refused = set()
    parameters = ctypes.create_string_buffer(120)
    if (ring := ctypes.CDLL(None).syscall(IO_URING_SETUP, 1, parameters)) >= 0:
        os.close(ring)
    else:
        refused.add("io_uring")
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        refused.add("direct")
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        refused.add("huge_pages")
    return refused


def noted(report):
    notes = [note for host in report["hosts"] for note in host["fallbacks"]]
    return {feature for feature, words in NOTES.items() if any(words in note for note in notes)}


def test_shareable_memory_asks_for_huge_pages_as_it_is_filled(large_file):
    under = [BUILT / "tests/restrict", "huge_pages", "--"]
    report = load(large_file, "--", "true", under=under).report()
    assert any("sharing 4 KiB pages" in note for note in report["hosts"][0]["fallbacks"])
    assert_shards(report, large_file)


def test_cold_data_is_read_directly_and_in_place(large_file):
    if refused := refused_here(large_file):
        pytest.skip(f"this machine refuses {refused}")
    make_cold(large_file)
    report = load(large_file).report()
    assert report["hosts"][0]["fallbacks"] == []
    size = int(report["checkpoint_bytes"])
    assert total(report, "direct_bytes") > 0.95 * size
    assert total(report, "in_place_bytes") > 0.95 * size
    assert page_cache.cached_fraction(large_file) < 0.05
    assert_shards(report, large_file)


@pytest.mark.parametrize("cold", [False, True])
def test_the_cache_is_seen_in_a_file_of_another_user(large_file, cold):
    """For such a file, mincore calls every page cached."""
    if os.geteuid() != 0 or not shutil.which("setpriv") or "direct" in refused_here(large_file):
        pytest.skip("needs root, setpriv and direct I/O")
    os.chown(large_file, 65534, 65534)
    large_file.chmod(0o644)
    if cold:
        make_cold(large_file)
    report = load(large_file, under=["setpriv", "--bounding-set=-all", "--inh-caps=-all"]).report()
    route = "direct_bytes" if cold else "cached_bytes"
    assert total(report, route) > 0.6 * int(report["checkpoint_bytes"])
    assert_shards(report, large_file)


def test_cached_data_is_copied_from_the_cache(large_file):
    report = load(large_file).report()
    assert total(report, "cached_bytes") == total(report, "storage_bytes")
    assert total(report, "storage_bytes") == int(report["checkpoint_bytes"])
    assert_shards(report, large_file)


def test_a_half_cached_file_takes_both_routes(large_file):
    make_cold(large_file)
    with large_file.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(24 * MIB)
    report = load(large_file).report()
    assert total(report, "cached_bytes") >= 8 * MIB
    assert total(report, "direct_bytes") + total(report, "buffered_bytes") >= 16 * MIB
    assert_shards(report, large_file)


@pytest.mark.parametrize("devices", ["3xcpu", "3xcuda"])
@pytest.mark.parametrize("denied", [*NOTES, " ".join(NOTES)])
def test_a_denied_feature_is_noted_and_done_without(large_file, stand_in, denied, devices):
    denied = set(denied.split())
    make_cold(large_file)
    under = [BUILT / "tests/restrict", *denied, "--"]
    result = load(large_file, "--layout", "fsdp", devices=devices, under=under, env=stand_in.env())
    report = result.report()
    assert noted(report) == denied | refused_here(large_file)
    assert (total(report, "direct_bytes") == 0) == ("direct" in noted(report))
    assert_shards(report, large_file, FSDP, {"fsdp": 3})


def test_tmpfs(large_file):
    if not os.access("/dev/shm", os.W_OK) or shutil.disk_usage("/dev/shm").free < 56 * MIB:
        pytest.skip("no room in /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        report = load(shutil.copy(large_file, folder)).report()
    assert "direct" in noted(report)
    assert total(report, "direct_bytes") == 0
    assert_shards(report, large_file)


def overwrite_start(path):
    with path.open("r+b") as file:
        file.seek(MIB)
        file.write(b"newer weights")


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        (lambda path: os.truncate(path, 20 * MIB), "was truncated"),
        (overwrite_start, "changed"),
    ],
    ids=["truncated", "overwritten"],
)
def test_a_file_written_to_during_a_load_fails_it(large_file, gate, change, mention):
    with started([*gate.at(29 * MIB), *load_command(large_file)]) as process:
        read = gate.wait()
        change(large_file)
        gate.open()
        read.release()
        process.finish().failed(large_file, mention)


def test_a_file_replaced_during_a_load_gives_the_old_weights_whole(large_file, gate, tmp_path):
    expected = expected_shards(large_file)
    newer = write_file(tmp_path / "newer", [Tensor("layer0", "U8", (5,))])
    with started([*gate.at(29 * MIB), *load_command(large_file)]) as process:
        read = gate.wait()
        newer.rename(large_file)
        read.release()
        assert reported_shards(process.finish().report()) == expected


def test_a_read_error_names_the_file_and_the_cause(large_file, gate):
    with started([*gate.at(29 * MIB), *load_command(large_file)]) as process:
        gate.wait().fail(errno.EIO)
        process.finish().failed(large_file, os.strerror(errno.EIO))
