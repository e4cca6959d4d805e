"""Loading again under a name."""

import errno

import pytest

from tests.support.api import fails, ready
from tests.support.attach import Client, assert_exact, attach, refused
from tests.support.checkpoints import MIB, SMALL_MODEL, Tensor, write_file
from tests.support.cluster import IN_LARGE_FILE
from tests.support.waiting import eventually


@pytest.fixture
def workers(cluster, model, gate):
    """Two with `model` as version 1 of "m". The second is held part way through `large_file`."""
    both = [*cluster.add_workers(1), cluster.add_worker("node1", under=gate.at(IN_LARGE_FILE))]
    cluster.api.load("m", model, hosts=2)
    return both


def assert_serving(workers, version, checkpoint):
    seen = [attach(worker, "m", "--version", 0) for worker in workers]
    assert [attachment["version"] for attachment in seen] == [version] * len(workers)
    assert_exact(seen, checkpoint)


def test_a_version_is_visible_nowhere_until_it_is_everywhere(
    cluster, workers, model, large_file, gate
):
    stream = cluster.api.start("m", large_file, hosts=2)
    read = gate.wait()
    next(event for event in stream if event.model.done_bytes >= 48 * MIB)
    assert_serving(workers, 1, model)
    assert cluster.api.get("m").version == 1
    assert cluster.api.states() == {("m", 1): "READY", ("m", 2): "LOADING"}

    read.release()
    size = sum(host.bytes for host in ready(stream).hosts)
    assert_serving(workers, 2, large_file)
    cluster.api.wait_for_held_bytes(size)


def test_a_failed_load_leaves_the_old_version(cluster, workers, model, large_file, gate):
    held = cluster.api.held_bytes()
    stream = cluster.api.start("m", large_file, hosts=2)
    gate.wait().fail(errno.EIO)
    with fails("DATA_LOSS"):
        list(stream)
    assert_serving(workers, 1, model)
    assert cluster.api.get("m").version == 1
    assert cluster.api.states() == {("m", 1): "READY"}
    assert cluster.api.held_bytes() == held


def test_attached_clients_keep_what_they_have(cluster, workers, model, tuned):
    held = cluster.api.held_bytes()
    with Client(workers[0], "m") as client:
        assert cluster.api.load("m", tuned, hosts=2).version == 2
        assert_serving(workers, 2, tuned)
        assert_exact(client.look(), model)
        assert cluster.api.held_bytes() > held
    cluster.api.wait_for_held_bytes(held)
    eventually(cluster.api.states, lambda states: states == {("m", 2): "READY"})


def test_a_pinned_version_is_never_answered_with_another(cluster, workers, model, tuned):
    assert_exact(attach(workers[0], "m", "--version", 1), model)
    cluster.api.load("m", tuned, hosts=2)
    eventually(cluster.api.states, lambda states: ("m", 1) not in states)
    refused("NOT_FOUND", workers[1], "m", "--version", 1)
    assert_exact(attach(workers[1], "m", "--version", 2), tuned)


def test_a_number_is_not_used_again_after_an_unload(cluster, workers, tuned):
    cluster.api.unload("m")
    assert cluster.api.load("m", tuned, hosts=2).version == 2
    refused("NOT_FOUND", workers[0], "m", "--version", 1)


def test_a_version_on_other_hosts_frees_those_of_the_old(cluster, workers, tuned):
    cluster.api.load("m", tuned, workers=["node1"])
    eventually(workers[0].shared_memory, lambda entries: not entries)
    refused("NOT_FOUND", workers[0], "m")
    assert_serving(workers[1:], 2, tuned)


class TestReplace:
    @pytest.fixture
    def workers(self, cluster, model):
        """Two that have room for `model` only once."""
        both = cluster.add_workers(2, "--memory-limit", sum(t.size for t in SMALL_MODEL) * 3 // 2)
        cluster.api.load("m", model, hosts=2)
        return both

    def load(self, cluster, checkpoint, *flags):
        return cluster.cli("load", checkpoint, "--hosts", 2, "--name", "m", "--json", *flags)

    def test_makes_room_for_a_model_that_does_not_fit_twice(self, cluster, workers, model, tuned):
        self.load(cluster, tuned).refused("shortfall")
        assert_serving(workers, 1, model)
        cluster.api.wait_for_clients("m", 0)
        version = int(self.load(cluster, tuned, "--replace").report()["version"])
        assert_serving(workers, version, tuned)
        assert cluster.api.states() == {("m", version): "READY"}

    def test_is_refused_while_the_old_is_attached(self, cluster, workers, model, tuned):
        with Client(workers[1], "m"):
            with fails("FAILED_PRECONDITION", "attached"):
                cluster.api.load("m", tuned, hosts=2, replace=True)
            assert_serving(workers, 1, model)
        cluster.api.wait_for_clients("m", 0)
        cluster.api.load("m", tuned, hosts=2, replace=True)

    @pytest.mark.parametrize("fault", ["missing", "truncated", "too large"])
    def test_keeps_the_old_if_the_new_cannot_load(self, cluster, workers, model, tmp_path, fault):
        path = tmp_path / "new.safetensors"
        if fault == "truncated":
            path.write_bytes(write_file(path, SMALL_MODEL).read_bytes()[:-1])
        elif fault == "too large":
            write_file(path, [Tensor("large", "U8", (8 * MIB,))])
        self.load(cluster, path, "--replace").refused()
        assert_serving(workers, 1, model)
        assert cluster.api.states() == {("m", 1): "READY"}
