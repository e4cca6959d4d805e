"""What a worker will read, and who may use its socket."""

import contextlib
import grp
import json
import os
import shutil
import socket
import stat
import struct

import grpc
import pytest

from tests.support.api import fails
from tests.support.attach import Wire, assert_exact, attach, framed
from tests.support.checkpoints import SMALL_MODEL, files_of, write_folder
from tests.support.command import run
from tests.support.waiting import eventually


@pytest.fixture
def allowed(tmp_path):
    return write_folder(tmp_path / "models/good", SMALL_MODEL).parent


@pytest.fixture
def secret(tmp_path):
    """Its path starts with that of `allowed`."""
    return write_folder(tmp_path / "models-private", SMALL_MODEL, seed=1)


def test_nothing_outside_the_prefixes_is_read(cluster, allowed, secret):
    cluster.add_workers(1, allow=[allowed])
    (allowed / "folder_link").symlink_to(secret)
    (allowed / "file_link").mkdir()
    (allowed / "file_link/model.safetensors").symlink_to(secret / "model.safetensors")
    for path in (
        secret,
        secret / "model.safetensors",
        secret / "absent",  # Or the error would tell what exists.
        allowed / ".." / secret.name,
        allowed / "folder_link",
        allowed / "folder_link/model.safetensors",
        allowed / "file_link",
        allowed / "file_link/model.safetensors",
    ):
        with fails("PERMISSION_DENIED", "--allow"):
            cluster.api.load("m", path, hosts=1)
        with fails("PERMISSION_DENIED", "--allow"):
            cluster.api.plan(path, hosts=1)
    cluster.api.load("m", allowed / "good/../good", hosts=1)


def test_an_index_cannot_lead_outside(cluster, allowed, secret):
    cluster.add_workers(1, allow=[allowed])
    for file in f"../{secret.name}/model.safetensors", str(secret / "model.safetensors"):
        index = allowed / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {t.name: file for t in SMALL_MODEL}}))
        cluster.cli("load", index, "--hosts", 1, "--name", "m").refused()
    cluster.assert_all_freed()


def test_every_worker_applies_its_own_prefixes(cluster, allowed, secret):
    cluster.add_workers(1, allow=[allowed, secret])
    cluster.add_worker("strict", allow=[allowed])
    with fails("PERMISSION_DENIED", "strict"):
        cluster.api.load("m", secret, hosts=2)
    cluster.assert_all_freed()
    cluster.api.load("m", secret, hosts=1)


def test_a_hugging_face_cache_under_a_prefix_that_is_a_link(cluster, model, tmp_path):
    repository = tmp_path / "hub/models--org--name"
    snapshot = repository / "snapshots/0123abcd"
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, file in enumerate(model.iterdir()):
        shutil.copy(file, repository / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    (tmp_path / "cache").symlink_to("hub")

    [worker] = cluster.add_workers(1, allow=[tmp_path / "cache"])
    cluster.api.load("m", snapshot, hosts=1)
    assert_exact(attach(worker, "m"), model)


def test_the_socket_is_private_unless_a_group_is_named(cluster):
    groups = [g for g in grp.getgrall() if os.getuid() == 0 or g.gr_gid in os.getgroups()]
    if not groups:
        pytest.skip("this user is in no named group")
    careless = ["sh", "-c", 'umask 0 && exec "$@"', "sh"]
    [private] = cluster.add_workers(1, under=careless)
    shared = cluster.add_worker("shared", "--socket-group", groups[-1].gr_name, under=careless)
    assert stat.S_IMODE(private.socket.stat().st_mode) == 0o600
    assert stat.S_IMODE(shared.socket.stat().st_mode) == 0o660
    assert shared.socket.stat().st_gid == groups[-1].gr_gid


def test_a_worker_refuses_a_bad_setting(cluster, model, tmp_path):
    [live] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    file = files_of(model)[0]
    command = cluster.command("worker", "--devices", "cpu", "--worker-id", "other")
    fresh, allow = ["--socket", cluster.folder / "other.sock"], ["--allow", tmp_path]
    for flags, mention in (
        (fresh, "--allow"),
        ([*fresh, "--allow", tmp_path / "absent"], "absent"),
        ([*fresh, *allow, "--socket-group", "no-such-group"], "no-such-group"),
        ([*allow, "--socket", live.socket], live.socket),
        ([*allow, "--socket", file], file.name),
    ):
        run([*command, *flags]).refused(mention)
    assert_exact(attach(live, "m"), model)


def test_malformed_and_oversized_attach_requests_harm_nothing(v1, cluster, model):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    before = len(worker.descriptors())
    for request in (
        framed(b"\xff" * 100),
        framed(b""),
        framed(v1.AttachRequest(name="m", mode=7).SerializeToString()),
        struct.pack("<I", (64 << 10) + 1),
        struct.pack("<I", 2**32 - 1),
    ):
        with Wire(v1, worker) as wire:
            wire.socket.sendall(request)
            response = wire.response()
        assert response.error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0], response
        assert not response.buffers

    good = framed(v1.AttachRequest(name="m").SerializeToString())
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(v1, worker)) for _ in range(2 * len(good) + 3)]
        # Of each length of request, one falls silent and one hangs up.
        for size, (silent, gone) in enumerate(zip(wires[::2], wires[1::2], strict=False)):
            silent.socket.sendall(good[:size])
            gone.socket.sendall(good[:size])
            gone.socket.close()
        socket.send_fds(wires[-1].socket, [good], [wires[-1].socket.fileno()])
        assert_exact(attach(worker, "m"), model)
    cluster.api.wait_for_clients("m", 0)
    eventually(worker.descriptors, lambda descriptors: len(descriptors) <= before)
