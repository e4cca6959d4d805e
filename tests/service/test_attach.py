"""Programs that take resident weights, as readers and as owners."""

import mmap
import os
import shutil
import signal

import pytest

from tests.support.attach import PROBE, Client, Wire, assert_exact, attach, refused
from tests.support.checkpoints import MIB, Tensor, files_of, write_file
from tests.support.command import run
from tests.support.namespaces import unshared
from tests.support.oracle import FSDP, reported_shards
from tests.support.waiting import PATIENCE

OWN = ["--mode", "own"]


@pytest.fixture(params=["cpu", "cuda"])
def kind(request):
    return request.param


@pytest.fixture
def env(kind, stand_in):
    yield stand_in.env(devices=2) if kind == "cuda" else {}
    assert stand_in.entries("violation") == []


@pytest.fixture
def worker(cluster, model, kind, env):
    """Has two devices, each with all of `model` under the name "m"."""
    [worker] = cluster.add_workers(1, devices=f"2x{kind}", env=env)
    cluster.api.load("m", model, hosts=1)
    return worker


on_host_memory = pytest.mark.parametrize("kind", ["cpu"])


@on_host_memory
def test_a_reader_cannot_write(worker, model):
    with Client(worker, "m") as vandal, Client(worker, "m") as bystander:
        assert vandal.ask("unprotect") == "refused"
        vandal.tell("scribble")
        assert vandal.popen.wait(PATIENCE) in (1, -signal.SIGSEGV)
        assert_exact(bystander.look(), model)


@on_host_memory
def test_a_readers_descriptor_is_sealed(v1, worker, model):
    with Wire(v1, worker) as wire:
        response, [fd] = wire.attach(name="m")
        [size] = response.buffers
        # Opening it afresh would get round a descriptor that was merely read-only.
        with open(f"/proc/self/fd/{fd}", "r+b") as file:
            for change in (
                lambda: os.pwrite(file.fileno(), b"x", 0),
                lambda: file.truncate(0),
                lambda: mmap.mmap(file.fileno(), size),
            ):
                with pytest.raises(PermissionError):
                    change()
    assert_exact(attach(worker, "m"), model)


def test_an_owner_is_alone_on_its_device(cluster, worker, model, env, kind):
    other = ["--device", f"{kind}:1"]
    with Client(worker, "m", *OWN, env=env) as owner:
        refused("FAILED_PRECONDITION", worker, "m", env=env)
        refused("FAILED_PRECONDITION", worker, "m", *OWN, env=env)
        assert owner.ask("scribble") == "ok"
        with Client(worker, "m", *other, env=env) as reader:
            refused("FAILED_PRECONDITION", worker, "m", *other, *OWN, env=env)
            assert_exact(reader.first, model)
            cluster.api.wait_for_clients("m", 2)
        assert cluster.api.get("m").hosts[0].dirty


def test_whoever_follows_an_owner_gets_fresh_bytes(cluster, worker, model, env):
    held = cluster.api.held_bytes()
    for _ in range(2):
        with Client(worker, "m", *OWN, env=env) as owner:
            assert_exact(owner.first, model)
            assert owner.ask("scribble") == "ok"
            assert reported_shards(owner.look()) != reported_shards(owner.first)
    assert_exact(attach(worker, "m", env=env), model)
    # And an owner may follow a reader, whose memory was sealed.
    with Client(worker, "m", *OWN, env=env) as owner:
        assert_exact(owner.first, model)
        assert owner.ask("scribble") == "ok"
    cluster.api.wait_for_held_bytes(held)
    assert cluster.api.states() == {("m", 1): "READY"}


@on_host_memory
def test_an_owner_that_gave_up_its_lease_cannot_reach_the_next(v1, worker, model):
    with Wire(v1, worker) as wire:
        response, [fd] = wire.attach(name="m", mode="OWN")
        wire.socket.close()
        with Client(worker, "m", *OWN) as successor, mmap.mmap(fd, response.buffers[0]) as memory:
            memory[:] = bytes(len(memory))
            assert_exact(successor.look(), model)


@on_host_memory
@pytest.mark.parametrize("change", ["rewritten", "swapped", "removed"])
def test_dirty_weights_are_not_reloaded_from_changed_files(worker, model, tuned, change):
    with Client(worker, "m", *OWN) as owner:
        assert owner.ask("scribble") == "ok"
    file = files_of(model)[1]
    if change == "rewritten":
        file.write_bytes((tuned / file.name).read_bytes())
    elif change == "swapped":
        shutil.copystat(file, tuned / file.name)
        (tuned / file.name).replace(file)
    else:
        file.unlink()
    assert file.name in refused("FAILED_PRECONDITION", worker, "m", *OWN)
    refused("FAILED_PRECONDITION", worker, "m")


@on_host_memory
def test_readers_need_no_files(worker, model, tmp_path):
    moved = model.rename(tmp_path / "moved")
    assert_exact(attach(worker, "m"), moved)


def test_mappings_outlive_an_unload_and_the_worker(cluster, worker, model, env, kind):
    with (
        Client(worker, "m", env=env) as reader,
        Client(worker, "m", "--device", f"{kind}:1", *OWN, env=env) as owner,
    ):
        cluster.api.unload("m")
        refused("NOT_FOUND", worker, "m", env=env)
        assert_exact([reader.look(), owner.look()], model)
        worker.kill()
        assert_exact([reader.look(), owner.look()], model)
        assert owner.ask("scribble") == "ok"
        assert (reader.end(), owner.end()) == (0, 0)
    assert str(worker.socket) in refused("UNAVAILABLE", worker, "m", env=env)


def test_shards_that_span_buffers(cluster, worker, large_file, env):
    report = cluster.api.load("large", large_file, {"max_buffer_bytes": 6 * MIB}, hosts=1).report
    assert len(report.hosts[0].devices[0].buffers) >= 8
    assert_exact(attach(worker, "large", env=env), large_file)


def test_a_device_that_holds_nothing(cluster, worker, env, kind, tmp_path):
    path = write_file(tmp_path / "row.safetensors", [Tensor("row", "F32", (1, 3))])
    cluster.api.load("row", path, {"preset": FSDP}, hosts=1)
    seen = [attach(worker, "row", "--device", f"{kind}:{i}", env=env) for i in range(2)]
    assert_exact(seen, path, FSDP, {"fsdp": 2})


@on_host_memory
def test_what_is_not_there(worker):
    assert "other" in refused("NOT_FOUND", worker, "other")
    assert "7" in refused("NOT_FOUND", worker, "m", "--version", 7)
    refused("NOT_FOUND", worker, "m", "--device", "cpu:2")


@on_host_memory
def test_the_environment_stands_in_for_arguments(worker, model):
    env = {"WEIGHTLIFT_SOCKET": str(worker.socket), "WEIGHTLIFT_NAME": "m"}
    assert_exact(run([PROBE], env).report(), model)
    assert run([PROBE], env | {"WEIGHTLIFT_VERSION": "2"}).stderr.startswith("NOT_FOUND")


def test_a_gpu_is_found_whatever_the_client_calls_it(cluster, model, stand_in):
    def seeing(gpus):
        return stand_in.env() | {"CUDA_VISIBLE_DEVICES": gpus}

    [worker] = cluster.add_workers(1, devices="cuda", env=seeing("3,1,2"))
    devices = cluster.api.load("m", model, {"preset": FSDP}, hosts=1).report.hosts[0].devices
    seen = [
        attach(worker, "m", "--device", devices[0].uuid, env=seeing("0,1,2,3")),
        attach(worker, "m", env=seeing("1")),
        attach(worker, "m", "--device", "cuda:1", env=seeing("0,2")),
    ]
    assert [(s["global_device"], s["uuid"]) for s in seen] == list(
        enumerate(d.uuid for d in devices)
    )
    assert_exact(seen, model, FSDP, {"fsdp": 3})
    assert "GPU-" in refused("NOT_FOUND", worker, "m", env=seeing("0"))

    worker.terminate()
    assert worker.exit_status() == 0
    stand_in.assert_used_correctly()


def test_a_client_in_another_container(cluster, worker, model, env):
    container = unshared("--pid", "--kill-child", "--mount-proc", "--ipc", "--mount", "--net")
    # It sees neither the checkpoint, nor the worker's process, nor its shared memory.
    hide = 'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && exec "$@"'
    with Client(worker, "m", *OWN, env=env, under=[*container, "sh", "-c", hide, model]) as client:
        assert_exact(client.first, model)
        assert client.ask("scribble") == "ok"
        cluster.api.wait_for_clients("m", 1)
    cluster.api.wait_for_clients("m", 0)
