"""attach, plan and Client against real service processes, and the examples that use them."""

import signal
import socket
import sys
import zlib

import numpy as np
import pytest

import weightlift
from tests.support import command
from tests.support.certificates import Authority
from tests.support.checkpoints import Tensor, split, write_file, write_layout
from tests.support.cluster import IN_LARGE_FILE
from tests.support.command import ROOT, run, started
from tests.support.oracle import FSDP, assert_shards
from tests.support.python_package import address_of, contents, program, stored_bytes

pytestmark = pytest.mark.slow


def test_plan_is_the_commands(model, tmp_path):
    rules = [split(r"(up|down)\.weight", 1, "tp")]
    path = write_layout(tmp_path, rules)
    flags = ["--layout", path, "--mesh", "dp=4,tp=8", "--staging-bytes", "1M"]
    expected = command.plan(model, *flags, hosts=4, devices="8xcuda").report()
    for layout, mesh in (path, "dp=4,tp=8"), ({"rules": rules}, {"dp": 4, "tp": 8}):
        assert (
            weightlift.plan(model, 4, "8xcuda", layout, mesh=mesh, staging_bytes="1M") == expected
        )
    for words, options in [
        ("at least one host", {"hosts": 0}),
        ("8xtpu", {"devices": "8xtpu"}),
        ("not replicate, fsdp", {"layout": "absent"}),
        ("splt", {"layout": {"rules": [{"match": ".*", "splt": []}]}}),
        ("strategy", {"strategy": "psychic"}),
    ]:
        with pytest.raises(ValueError, match=words):
            weightlift.plan(model, **{"devices": "cpu"} | options)


def test_a_client_plans_loads_lists_and_unloads(cluster, model, monkeypatch):
    cluster.add_workers(2, devices="2xcpu")
    client = weightlift.Client(cluster.address)
    planned = cluster.cli("plan", model, "--hosts", 2, "--layout", "fsdp", "--json").report()
    assert client.plan(model, 2, layout="fsdp") == planned
    assert len(command.devices_of(client.plan(model, 16, devices="8xcuda"))) == 128

    monkeypatch.chdir(model.parent)
    seen = []
    report = client.load("model", hosts=2, layout="fsdp", digest=True, progress=seen.append)
    assert_shards(report, model, FSDP, {"fsdp": 4})
    assert (report["name"], report["version"], seen[-1]["state"]) == ("model", "1", "READY")
    assert [(m["name"], m["state"]) for m in client.status()["models"]] == [("model", "READY")]

    for error, words, call in [
        (FileNotFoundError, "absent", lambda: client.load(model / "absent", "x", 1)),
        (PermissionError, "allow", lambda: client.load(ROOT, "x", 1)),
        (ValueError, "hosts", lambda: client.load(model)),
        (ValueError, "name", lambda: client.load(model, "a b", 1)),
        (TimeoutError, "node7", lambda: client.load(model, "x", workers=["node7"], wait=0)),
        (RuntimeError, "model", lambda: client.cancel("model")),
        (FileNotFoundError, "nothing", lambda: client.unload("nothing")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert client.unload("model")["state"] == "UNLOADED"
    cluster.assert_all_freed()


def test_a_load_outlasts_its_watcher_until_it_is_cancelled(cluster, large_file, model, gate):
    cluster.add_workers(1, under=gate.at(IN_LARGE_FILE))
    code = "weightlift.Client(sys.argv[1]).load(sys.argv[2], 'm', 1)"
    with started(program(code, cluster.address, large_file)) as process:
        held = gate.wait()
        process.popen.send_signal(signal.SIGINT)
        assert process.finish().stderr.splitlines()[-1] == "KeyboardInterrupt"

    client = weightlift.Client(cluster.address)
    with pytest.raises(ZeroDivisionError):
        client.load(large_file, "m", 1, progress=lambda _: 1 / 0)
    with pytest.raises(FileExistsError, match="'m'"):
        client.load(model, "m", 1)
    assert [m["state"] for m in client.status()["models"]] == ["LOADING"]
    held.release()

    def cancel(model):
        if model["state"] == "WAITING":
            assert client.cancel("never")["state"] == "CANCELLED"

    with pytest.raises(RuntimeError, match="cancel"):
        client.load(model, "never", 2, progress=cancel)


def test_a_client_has_the_commands_security_options(empty_cluster, tmp_path):
    authority = Authority(tmp_path)
    for name in "right", "wrong":
        (tmp_path / name).write_text(f"the-{name}-token-of-this-test")
    flags = [*authority.identity("server"), *authority.trust(), "--token-file", tmp_path / "right"]
    empty_cluster.start_coordinator(*flags)

    def status(**options):
        return weightlift.Client(empty_cluster.address, tls_ca=authority.ca, **options).status()

    nothing = {"models": [], "workers": []}
    assert status(token_file=tmp_path / "right") == nothing
    assert status(tls_cert=tmp_path / "client.pem", tls_key=tmp_path / "client.key") == nothing
    with pytest.raises(PermissionError, match="token is wrong"):
        status(token_file=tmp_path / "wrong")
    with pytest.raises(ValueError, match="absent"):
        status(token_file=tmp_path / "absent")
    with pytest.raises(ConnectionError, match="TLS settings differ"):
        weightlift.Client(empty_cluster.address).status()


def test_attached_shards_are_the_workers_memory(cluster, tmp_path, monkeypatch):
    path = write_file(tmp_path / "f", [Tensor("w", "BF16", (6, 10)), Tensor("b", "F32", (3,))])
    [worker] = cluster.add_workers(1, devices="4xcpu")
    layout = {"rules": [split("w", 1, "tp", segments=[4, 6])]}
    options = {"layout": layout, "mesh": "dp=2,tp=2", "alignment": 64}
    weightlift.Client(cluster.address).load(path, "m", 1, **options)
    stored = stored_bytes(path)
    columns = np.frombuffer(stored["w"], np.uint16).reshape(6, 10)[:, [2, 3, 7, 8, 9]]

    monkeypatch.setenv("WEIGHTLIFT_SOCKET", str(worker.socket))
    monkeypatch.setenv("WEIGHTLIFT_NAME", "m")
    for framework in "torch", "jax", "numpy":
        weights = weightlift.attach(device="cpu:3", framework=framework)
        assert contents(weights) == stored | {"w": columns.tobytes()}
        for name, shard in weights.shards.items():
            assert address_of(weights[name]) == shard.buffer.address
    facts = weights.name, weights.version, weights.device, weights.global_device, weights.mesh
    assert facts == ("m", 1, "cpu:3", 3, {"dp": 2, "tp": 2})
    boxes = ((0, 2), (0, 0), (6, 2)), ((0, 7), (0, 2), (6, 3))
    assert weights.shards["w"][:-1] == ("BF16", (6, 5), (6, 10), (0, 2), boxes)
    assert ("w" in weights, "x" in weights, len(weights)) == (True, False, 2)
    with pytest.raises(ValueError, match="read-only"):
        weights["b"][0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        weights["b"].flags.writeable = True


def test_the_lease_lasts_until_the_last_tensor_is_gone(cluster, model):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)

    def attach(name="m", **options):
        return weightlift.attach(name, socket=worker.socket, **options)

    with attach(mode="own") as weights:
        part = weights["norm.weight"][:4].fill_(2)
    assert len(weights) == 0
    with pytest.raises(RuntimeError, match="cannot attach"):
        attach()
    assert part.tolist() == [2] * 4
    del part
    cluster.api.wait_for_clients("m", 0)

    kept = attach(framework="numpy")["up.weight"]
    for options in {"name": "other"}, {"version": 9}, {"device": "cpu:5"}:
        with pytest.raises(FileNotFoundError, match="cannot attach"):
            attach(**options)
    with pytest.raises(ValueError, match="mode"):
        attach(mode="write")
    cluster.api.unload("m")
    assert kept.tobytes() == stored_bytes(model)["up.weight"]
    assert cluster.api.held_bytes() > 0
    del kept
    cluster.assert_all_freed()


def test_a_worker_that_is_silent_or_gone(empty_cluster):
    path = empty_cluster.folder / "silent"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        with started(program("weightlift.attach('m', socket=sys.argv[1])", path)) as process:
            listener.settimeout(command.TIMEOUT)
            with listener.accept()[0]:
                process.popen.send_signal(signal.SIGINT)
                assert process.finish().stderr.splitlines()[-1] == "KeyboardInterrupt"
        with pytest.raises(TimeoutError, match="time limit"):
            weightlift.attach("m", socket=path, timeout=0.01)
    with pytest.raises(ConnectionError, match="silent"):
        weightlift.attach("m", socket=path)


def test_a_write_under_torch_in_mode_read_kills_only_the_writer(cluster, model):
    [worker] = cluster.add_workers(1)
    cluster.api.load("m", model, hosts=1)
    code = "weightlift.attach('m', socket=sys.argv[1])['norm.weight'].zero_()"
    no_core = ["sh", "-c", 'ulimit -c 0 && exec "$@"', "sh"]
    assert run([*no_core, *program(code, worker.socket)]).status == -signal.SIGSEGV
    assert contents(weightlift.attach("m", socket=worker.socket)) == stored_bytes(model)


def test_the_orchestrator_example(cluster, model, tuned):
    cluster.add_workers(2)
    example = [sys.executable, ROOT / "examples/orchestrator.py", cluster.address, "m"]
    result = run([*example, model, tuned, model / "absent"])
    assert result.status == 1
    assert "absent was not rolled out" in result.stderr
    assert "version 2 of m is ready" in result.stdout
    assert cluster.api.get("m").checkpoint == str(tuned)
    run([*example, model, "--unload"]).succeeded()
    cluster.assert_all_freed()


def test_the_restart_example(cluster, model):
    [worker] = cluster.add_workers(1)
    expected = {f"{name} {zlib.crc32(data)}" for name, data in stored_bytes(model).items()}
    example = [ROOT / "examples/restart.py", cluster.address, worker.socket, worker.id, model]
    for source in "storage", "resident weights":
        first, *rest = run([sys.executable, *example]).succeeded().stdout.splitlines()
        assert first.startswith(f"started from {source}")
        assert set(rest) == expected
        for path in model.iterdir():
            path.unlink()
