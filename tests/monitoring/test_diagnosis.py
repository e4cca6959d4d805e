"""The report names the stage that limited a load, and the host that held it up.

Each throttle makes a load of a few hundredths of a second take about a second.
"""

import json
import time

import pytest

from bench import rig
from bench.cluster.contenders import start_service
from tests.support import checkpoints
from tests.support.command import mpirun, plan, run, total, weightlift
from tests.support.faulty_proxy import FaultyProxy, for_data

STAGES = ("storage", "network", "cpu", "device_copy")
TENSORS = [checkpoints.Tensor(f"layer{i}", "F16", (1024, 2048)) for i in range(3)]  # 12 MiB.
# Small enough that senders run out of it.
STAGING = ["--staging-bytes", "8M"]
EXCHANGE = ["--strategy", "exchange", *STAGING]


@pytest.fixture
def cached(tmp_path):
    path = checkpoints.write_file(tmp_path / "model.safetensors", TENSORS)
    checkpoints.make_cached(path)
    return path


def load_command(checkpoint, *flags, devices="cpu"):
    return ["weightlift", "load", checkpoint, "--devices", devices, "--json", *flags]


def slow_gpu(stand_in, milliseconds):
    return stand_in.env(devices=3) | {"STAND_IN_CUDA_WAIT_MS": str(milliseconds)}


def slow_link(bytes_a_second):
    def tamper(offset, data):
        time.sleep(len(data) / bytes_a_second)
        return data

    return tamper


def assert_verdict(report, stage, host=None):
    """Unless each host was on its own, all share the limit."""
    senders = [*report["hosts"], *report["lenders"]]
    seconds = {sender["worker_id"]: sender["stage_seconds"] for sender in senders}
    print(json.dumps(seconds))
    assert report["limited_by"] == stage
    assert report["slowest_host"] in ([host] if host else seconds)
    assert max(max(own[name] for name in STAGES) for own in seconds.values()) > 0
    if report["strategy"] == "exchange" and stage != "cpu":
        assert {host["limited_by"] for host in report["hosts"]} == {stage}


@pytest.mark.parametrize("flags", [[], ["--dtype", "f32"]], ids=["plain", "cast"])
def test_the_page_cache_into_host_memory_is_cpu(large_file, flags):
    report = run(load_command(large_file, *flags)).report()
    assert total(report, "cached_bytes") == total(report, "storage_bytes")
    assert_verdict(report, "cpu", "0")
    (host,) = report["hosts"]
    assert sum(host["stage_seconds"].values()) <= host["seconds"] * 1.01


def test_an_exchange_of_casts_on_one_machine_is_cpu(cluster, large_file):
    cluster.add_workers(2)
    flags = ["--hosts", 2, "--strategy", "exchange", "--dtype", "f32", "--json"]
    assert_verdict(cluster.cli("load", large_file, *flags).report(), "cpu")


def test_the_text_has_one_line_for_it_and_a_plan_has_none(cached, gate):
    with gate.slowing(0.05):
        text = weightlift("load", cached, "--devices", "cpu", under=gate.everywhere()).succeeded()
    assert text.stdout.count("Limited by") == text.stdout.count("Limited by storage.\n") == 1
    assert "Limited by" not in weightlift("plan", cached, "--devices", "cpu").succeeded().stdout
    report = plan(cached).report()
    assert (report["limited_by"], report["slowest_host"]) == ("", "")


@pytest.mark.parametrize("strategy", ["local", "exchange"])
def test_one_rank_whose_reads_block(cached, gate, strategy):
    command = load_command(cached, "--strategy", strategy)
    with gate.slowing(0.1 if strategy == "local" else 0.3):
        report = run(mpirun(command, [*gate.everywhere(), *command], command)).report()
    assert_verdict(report, "storage", "1")
    if strategy == "local":
        assert [host["limited_by"] for host in report["hosts"]] == ["cpu", "storage", "cpu"]


def test_a_slow_object_store_is_storage(cached, nginx):
    def late(exchange):
        time.sleep(1)
        exchange.send(*exchange.fetch())

    with FaultyProxy(nginx.port, for_data(late)) as proxy:
        report = run(load_command(proxy.address(nginx.serve(cached)))).report()
    assert proxy.faults["late"] > 0
    assert_verdict(report, "storage")


def test_a_slow_gpu_is_device_copy(cached, stand_in):
    report = run(load_command(cached, devices="1xcuda"), slow_gpu(stand_in, 100)).report()
    assert_verdict(report, "device_copy")


@pytest.mark.parametrize("transport", ["mpi", "shared memory", "grpc"])
def test_senders_that_wait_for_one_slow_gpu(request, cached, stand_in, transport):
    envs = [slow_gpu(stand_in, wait) for wait in (0, 80, 0)]
    if transport == "mpi":
        commands = [
            [
                "env",
                *map("=".join, env.items()),
                *load_command(cached, *EXCHANGE, devices=f"cuda:{i}"),
            ]
            for i, env in enumerate(envs)
        ]
        report = run(mpirun(*commands)).report()
    else:
        cluster = request.getfixturevalue("cluster")
        add = cluster.add_relayed_worker if transport == "grpc" else cluster.add_worker
        for i, env in enumerate(envs):
            add(str(i), devices=f"cuda:{i}", env=env)
        report = cluster.cli("load", cached, "--hosts", 3, "--json", *EXCHANGE).report()
    assert_verdict(report, "device_copy", "1")


def test_a_slow_link_into_one_worker(cluster, cached):
    cluster.add_worker("a")
    cluster.add_relayed_worker("b", slow_link(5e6))
    cluster.add_worker("c")
    result = cluster.cli("load", cached, "--hosts", 3, *EXCHANGE).succeeded()
    assert "Limited by the network; the slowest host was b.\n" in result.stdout


def test_a_lender_with_slow_links_is_named(cluster, cached):
    cluster.add_worker("lender")
    for name in "ab":
        cluster.add_relayed_worker(name, slow_link(8e6))
    cluster.api.load("old", cached, workers=["lender"])
    report = cluster.cli("load", cached, "--name", "new", "--workers", "a,b", "--json").report()
    assert total(report, "storage_bytes") == 0
    assert_verdict(report, "network", "lender")


@pytest.fixture
def hosts(cached):
    """Three machines that mount the folder of `cached`."""
    if lacking := rig.missing():
        pytest.skip(f"this needs {lacking}")
    with rig.started(cached.parent, 3) as started:
        yield started


def cap(hosts, machine, megabytes_a_second, only_to=None):
    """Shapes what a machine sends. With `only_to`, what it sends to those machines."""
    bucket = f"rate {megabytes_a_second * 8}mbit"
    lines = [
        "qdisc add dev eth0 root handle 1: htb",
        f"class add dev eth0 parent 1: classid 1:1 htb {bucket}",
    ]
    for address in [hosts.addresses[name] for name in only_to] if only_to else ["0/0"]:
        lines += [
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {address} flowid 1:1"
        ]
    for line in lines:
        hosts.run(["tc", *line.split()], machine)


def load_on(hosts, launcher, *flags):
    """Hosts are named by their numbers either way."""
    command = ["weightlift", "load", f"{rig.MOUNT}/model.safetensors", "--json", *flags]
    if launcher == "mpirun":
        return json.loads(hosts.run(hosts.mpirun(3, [*command, "--devices", "cpu"])))
    text = hosts.run([*command, *start_service(hosts), "--hosts", "3"])
    for number, name in enumerate(hosts.hosts):
        text = text.replace(f'"{name}"', f'"{number}"')
    return json.loads(text)


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "strategy"), [("mpirun", "local"), ("service", "exchange")])
def test_a_throttled_store(hosts, launcher, strategy):
    cap(hosts, rig.STORE, 10 if strategy == "local" else 4)
    assert_verdict(load_on(hosts, launcher, "--strategy", strategy), "storage")


@pytest.mark.slow
def test_a_store_that_is_slow_for_one_host(hosts):
    cap(hosts, rig.STORE, 1, only_to=["host2"])
    assert_verdict(load_on(hosts, "mpirun", "--strategy", "exchange"), "storage", "2")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "service"])
@pytest.mark.parametrize("throttled", [[0, 1, 2], [1]], ids=["all", "one"])
def test_a_throttled_network(hosts, launcher, throttled):
    for number in throttled:
        cap(hosts, hosts.hosts[number], 3, only_to=hosts.hosts)
    report = load_on(hosts, launcher, "--strategy", "exchange")
    assert_verdict(report, "network", "1" if throttled == [1] else None)
