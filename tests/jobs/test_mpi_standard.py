"""Ranks keep to the MPI standard, also where Open MPI would let them off."""

import pytest

from tests.support.command import BUILT, load, run
from tests.support.oracle import assert_shards
from tests.support.transports import OVER_TCP, SUITE

pytestmark = pytest.mark.slow
PASSED = "MPI checker: passed"


@pytest.fixture
def checked(tmp_path):
    """The words that put transport/mpi/checker.cc in the place of a rank's library."""
    (tmp_path / "libmpi.so.40").symlink_to(BUILT / "transport/mpi/libchecker.so")
    return ["env", f"OMPI_LIBDIR_LOC={tmp_path}"]


def test_the_transport_breaks_no_rule(checked):
    result = run(["mpirun", "-np", 3, *checked, SUITE, "--gtest_filter=*/mpi"]).succeeded()
    assert result.stderr.count(PASSED) == 3


def test_an_exchange_breaks_no_rule(checked, large_file):
    result = load(large_file, "--strategy", "exchange", ranks=2, under=checked)
    assert_shards(result.report(), large_file, mesh={"replicate": 2})
    assert result.stderr.count(PASSED) == 2


def test_a_library_without_threads_is_refused(checked, model):
    result = load(model, ranks=2, under=[*checked, "MPI_CHECKER_NO_THREADS=1"])
    assert result.status == 2
    assert "MPI_THREAD_FUNNELED" in result.stderr


def test_polling_does_not_wait_for_a_stalled_sender():
    run(["mpirun", "-np", 2, *OVER_TCP, BUILT / "transport/mpi/group_suite"]).succeeded()
