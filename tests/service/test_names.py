"""A name or a version number never comes to stand for another model by accident."""

import errno
import tempfile

import pytest

import weightlift
from tests.support.api import fails, ready
from tests.support.attach import assert_exact, attach, probe_command, refused
from tests.support.checkpoints import SMALL_MODEL, write_folder
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import run
from tests.support.waiting import eventually


def write_final(tmp_path, parent, seed):
    (tmp_path / parent).mkdir(exist_ok=True)
    return write_folder(tmp_path / parent / "final", SMALL_MODEL, files=2, seed=seed)


def test_a_default_name_is_refused_while_another_path_has_it(cluster, tmp_path):
    first, second = write_final(tmp_path, "a", 0), write_final(tmp_path, "b", 1)
    [worker] = cluster.add_workers(1)
    cluster.cli("load", first, "--hosts", 1).succeeded()
    for flags in [], ["--replace"]:
        cluster.cli("load", second, "--hosts", 1, *flags).refused(str(first), "--name final")
    client = weightlift.Client(cluster.address)
    with pytest.raises(FileExistsError, match="--name"):
        client.load(second, hosts=1)
    assert cluster.api.states() == {("final", 1): "READY"}
    assert_exact(attach(worker, "final"), first)

    client.load(second, "final", hosts=1)
    assert_exact(attach(worker, "final"), second)
    client.unload("final")
    client.load(first, hosts=1)
    assert_exact(attach(worker, "final"), first)


def test_a_default_name_follows_its_path_and_its_files(cluster, tmp_path):
    first = write_final(tmp_path, "a", 0)
    (tmp_path / "link").symlink_to("a")
    [worker] = cluster.add_workers(1)
    for spelling in first, tmp_path / "a/../a/final", tmp_path / "link/final":
        cluster.cli("load", spelling, "--hosts", 1).succeeded()
    second = write_final(tmp_path, "b", 1)
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to("b")
    cluster.cli("load", f"{tmp_path}/link/.//final/", "--hosts", 1).succeeded()
    assert_exact(attach(worker, "final"), second)


def test_a_default_name_is_refused_while_another_path_is_loading(
    cluster, large_file, tmp_path, gate
):
    cluster.add_worker("node0", under=gate.at(IN_LARGE_FILE))
    stream = cluster.api.start("final", large_file, hosts=1)
    read = gate.wait()
    cluster.cli("load", write_final(tmp_path, "b", 1), "--hosts", 1).refused(str(large_file))
    read.release()
    ready(stream)


def restart_all(cluster, worker, **how):
    worker.kill()
    cluster.coordinator.kill()
    cluster.start_coordinator()
    return cluster.add_worker(worker.id, **how)


def test_a_pin_is_refused_after_a_restart_of_all_processes(cluster, model, tuned):
    worker = cluster.add_worker("node0", devices="2xcpu")
    cluster.api.load("m", model, hosts=1)
    worker = restart_all(cluster, worker, devices="2xcpu")
    assert cluster.api.load("m", tuned, hosts=1).version == 2
    refused("NOT_FOUND", worker, "m", "--version", 1)
    # A rank from before the restart may still have the first weights mapped.
    assert "version 0" in refused("FAILED_PRECONDITION", worker, "m")
    assert_exact(attach(worker, "m", "--version", 2), tuned)
    assert cluster.api.load("new", tuned, hosts=1).version == 1


@pytest.mark.slow
@pytest.mark.parametrize("top", ["/dev/shm", "/tmp"])
def test_numbers_outlast_a_reboot_that_empties_the_sockets_folder(
    cluster, model, tuned, tmp_path, top
):
    memory = cluster.enter(tempfile.TemporaryDirectory(dir=top))
    how = {"path": f"{memory}/run/socket", "env": {"XDG_STATE_HOME": str(tmp_path / "state")}}
    worker = cluster.add_worker("node0", **how)
    assert list(tmp_path.glob("state/*/*")) == []
    cluster.api.load("m", model, hosts=1)
    run(["rm", "-r", f"{memory}/run"]).succeeded()
    worker = restart_all(cluster, worker, **how)
    assert cluster.api.load("m", tuned, hosts=1).version == 2
    refused("NOT_FOUND", worker, "m", "--version", 1)


def test_a_jobs_version_pins_nothing_on_another_socket(cluster, model, tuned):
    [worker] = cluster.add_workers(1)
    for _ in range(2):
        cluster.api.load("m", tuned, hosts=1)
    job = ["weightlift", "load", model, "--devices", "cpu", "--name", "m", "--"]
    assert run([*job, *probe_command(worker, "m")]).report()["version"] == 2


class TestWithNoVersion:
    def test_other_weights_on_several_devices_are_refused(self, cluster, model, tuned):
        workers = cluster.add_workers(2)
        cluster.api.load("m", model, {"preset": "fsdp"}, hosts=2)
        assert attach(workers[0], "m")["version"] == 1
        others = [(tuned, {}, 2), (model, {"dtype": "f32"}, 2), (tuned, {}, 1)]
        for checkpoint, spec, hosts in others:
            loaded = cluster.api.load("m", checkpoint, {"preset": "fsdp"} | spec, hosts=hosts)
            assert "group=" in refused("FAILED_PRECONDITION", workers[0], "m", "--mode", "own")
            assert not any(host.dirty for host in cluster.api.get("m").hosts)
            assert attach(workers[0], "m", "--version", 0)["version"] == loaded.version

    def test_a_worker_that_is_new_to_the_name_refuses_too(self, cluster, model, tuned):
        workers = cluster.add_workers(2, devices="2xcpu")
        cluster.api.load("m", model, workers=["node0"])
        cluster.api.unload("m")
        cluster.api.load("m", tuned, workers=["node1"])
        with pytest.raises(RuntimeError, match="group="):
            weightlift.attach("m", socket=workers[1].socket, framework="numpy")

    def test_the_same_weights_again_are_granted(self, cluster, model):
        workers = cluster.add_workers(2)
        for version, spec in enumerate([{}, {"preset": "replicate", "digest": True}], 1):
            cluster.api.load("m", model, spec, hosts=2)
            eventually(cluster.api.states, lambda states: len(states) == 1)
            assert attach(workers[1], "m")["version"] == version

    def test_a_load_that_failed_does_not_count(self, cluster, model, large_file, gate):
        worker = cluster.add_worker("node0", devices="2xcpu", under=gate.at(IN_LARGE_FILE))
        stream = cluster.api.start("m", large_file, hosts=1)
        gate.wait().fail(errno.EIO)
        with fails("DATA_LOSS"):
            list(stream)
        assert cluster.api.load("m", model, hosts=1).version == 2
        assert_exact(attach(worker, "m"), model)
