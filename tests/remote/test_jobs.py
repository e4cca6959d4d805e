"""Addresses in whole jobs: under mpirun, through the service and from Python."""

import json
import socket

import pytest

import weightlift
from tests.support.checkpoints import (
    KIB,
    MIB,
    Tensor,
    split,
    write_file,
    write_folder,
    write_layout,
)
from tests.support.command import load, plan, run, total
from tests.support.command import weightlift as command
from tests.support.families import write_model
from tests.support.oracle import FSDP, assert_shards
from tests.support.python_package import contents, program, stored_bytes
from tests.support.waiting import PATIENCE

SECRET = "s3cr3t-signature"


def served_bytes(nginx, address):
    return sum(entry["bytes"] for entry in nginx.requests(address))


@pytest.fixture
def wide_rows(tmp_path):
    """24 MiB in rows of 256 KiB: a column split leaves gaps that a disk would skip."""
    return write_file(tmp_path / "model.safetensors", [Tensor("w", "U8", (96, 256 * KIB))])


@pytest.mark.parametrize("strategy", ["auto", "local"])
def test_strided_shards_take_few_requests(nginx, wide_rows, tmp_path, strategy):
    rules, address = [split("w", 1, "tp")], nginx.serve(wide_rows)
    flags = ["--layout", write_layout(tmp_path, rules), "--strategy", strategy]
    report = load(address, *flags, ranks=4).report()
    assert_shards(report, wide_rows, rules, {"tp": 4})
    assert len(nginx.requests(address)) < 96 * 4 / 2
    if strategy == "auto":
        assert report["strategy"] == "exchange"
        assert served_bytes(nginx, address) <= 1.02 * wide_rows.stat().st_size


def test_plan_and_inspect_fetch_only_headers(nginx, wide_rows):
    address = nginx.serve(wide_rows)
    assert total(plan(address, hosts=8).report(), "storage_bytes") == 24 * MIB
    assert command("inspect", address, "--json").report()["tensors"][0]["name"] == "w"
    assert served_bytes(nginx, address) < MIB / 2


def test_the_layout_tp_reads_the_config_from_the_store(s3, tmp_path):
    folder = tmp_path / "llama"
    write_model(folder)
    remote = load(s3.upload(folder), "--layout=tp", ranks=2, env=s3.env).report()
    assert remote["shards"] == load(folder, "--layout=tp", devices="2xcpu").report()["shards"]


def test_a_signed_address_is_used_and_never_shown(nginx, wide_rows):
    address = nginx.serve(wide_rows)
    loaded = load(f"{address}?sig={SECRET}", ranks=2)
    assert_shards(loaded.report(), wide_rows, mesh={"replicate": 2})
    fetched = [entry["uri"] for entry in nginx.requests(address) if entry["status"] == 206]
    assert fetched
    assert all(uri.endswith(SECRET) for uri in fetched)
    missing = load(f"{address}.gone?sig={SECRET}", ranks=2)
    missing.refused(".gone")
    assert SECRET not in loaded.stdout + loaded.stderr + missing.stderr


@pytest.mark.parametrize("form", ["s3://k:{}@b/x", "gs://k:a/{}@b/x", "hf://u:{}@o/m@main"])
def test_a_password_where_none_belongs_is_refused_unseen(form):
    result = plan(form.format(SECRET))
    result.refused("takes no password")
    assert SECRET not in result.stderr


def test_an_unknown_scheme_is_refused():
    plan("ftp://127.0.0.1/model").refused("s3://")


def test_workers_read_only_the_addresses_that_they_allow(cluster, s3, model):
    allowed, other = s3.upload(model), s3.upload(model)
    cluster.add_workers(3, allow=[allowed], env=s3.env)

    def resident(address, name, workers):
        flags = ["--name", name, "--workers", workers, "--layout=fsdp", "--digest", "--json"]
        return cluster.cli("load", address, *flags)

    assert_shards(resident(allowed, "first", "node0,node1").report(), model, FSDP, {"fsdp": 2})
    replica = resident(allowed, "second", "node2").report()
    assert_shards(replica, model, FSDP, {"fsdp": 1})
    assert total(replica, "storage_bytes") == 0
    for address in other, f"{allowed}/../../{other.split('/', 3)[3]}", model:
        resident(address, "third", "node0").refused("--allow")
    assert s3.env["AWS_SECRET_ACCESS_KEY"] not in json.dumps(cluster.status())


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_keep_a_worker_alive(cluster):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        worker = cluster.add_worker("node0", allow=[address])
        stream = cluster.api.start("stuck", f"{address}/model.safetensors", hosts=1)
        next(stream)  # The coordinator has the load.
        silent.settimeout(PATIENCE)
        with silent.accept()[0]:
            cluster.start_cli("cancel", "stuck")
            worker.terminate()
            assert worker.exit_status() == 0


def test_no_client_sends_a_signed_address_to_the_coordinator(cluster, nginx, model):
    address = f"{nginx.serve(model)}?sig={SECRET}"
    cluster.coordinator.kill()  # So only a refusal on this side can name the cause.
    assert SECRET not in cluster.cli("load", address, "--hosts=1").refused("query")
    with pytest.raises(ValueError, match="query") as raised:
        weightlift.Client(cluster.address).load(address, hosts=1)
    assert SECRET not in str(raised.value)


def test_python_takes_addresses(nginx, tmp_path):
    import torch

    import weightlift.torch

    tensors = [Tensor("a", "I32", (700, 1000)), Tensor("b", "U8", (3,))]
    path = write_file(tmp_path / "model.safetensors", tensors)
    address, expected = f"{nginx.serve(path)}?sig={SECRET}", stored_bytes(path)
    assert contents(weightlift.load(address)) == expected
    assert contents(dict(weightlift.stream(address))) == expected
    state = {"a": torch.empty(700, 1000, dtype=torch.int32), "b": torch.empty(3, dtype=torch.uint8)}
    report = weightlift.torch.load_into(state, address).report
    assert contents(state) == expected
    assert SECRET not in json.dumps([report, weightlift.plan(address, hosts=2, devices="cpu")])
    with pytest.raises(FileNotFoundError):
        weightlift.load(address.replace("model.", "other."))


def test_load_into_asks_for_no_more_than_load(nginx, tmp_path):
    import weightlift.torch

    path = write_folder(tmp_path / "model", [Tensor(name, "U8", (MIB,)) for name in "ab"], files=2)
    whole, filled = nginx.serve(path), nginx.serve(path)
    weightlift.torch.load_into(weightlift.load(whole), filled)
    assert 0 < len(nginx.requests(filled)) <= len(nginx.requests(whole))


def test_a_forked_child_can_load_after_its_parent(s3, model):
    code = """
        import os
        first = weightlift.load(sys.argv[1], framework="numpy")
        if os.fork() == 0:
            again = weightlift.load(sys.argv[1], framework="numpy")
            os._exit(any(first[name].tobytes() != again[name].tobytes() for name in first))
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    run(program(code, s3.upload(model)), s3.env).succeeded()
