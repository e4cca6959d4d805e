"""Loads on several hosts that mount one store, with the bytes counted at the store."""

import json
import re
from collections import Counter

import pytest

from bench import rig
from bench.cluster.contenders import start_service
from tests.support import checkpoints, oracle
from tests.support.command import total

pytestmark = pytest.mark.slow

HOSTS = 3
# 36 MiB, so that headers and the rounding of reads to pages weigh little.
TENSORS = [checkpoints.Tensor(f"layer{i}", "F16", (3072, 1536)) for i in range(4)]
SIZE = sum(tensor.size for tensor in TENSORS)


def rig_with_model(folder, hosts, **rates):
    if lacking := rig.missing():
        pytest.skip(f"this needs {lacking}")
    checkpoints.write_folder(folder / "model", TENSORS, files=2)
    return rig.started(folder, hosts, **rates)


@pytest.fixture
def hosts(tmp_path):
    with rig_with_model(tmp_path, HOSTS) as started:
        yield started


def load_command(*flags):
    return ["weightlift", "load", f"{rig.MOUNT}/model", "--digest", "--json", *flags]


def load_over_mpi(hosts, *flags):
    return json.loads(hosts.run(hosts.mpirun(HOSTS, load_command("--devices", "cpu", *flags))))


def served(hosts):
    return sum(read.size for read in hosts.store_reads())


def assert_read_once(hosts):
    assert SIZE <= served(hosts) <= 1.02 * SIZE


def test_local_reads_a_replicated_model_once_for_each_host(hosts, tmp_path):
    report = load_over_mpi(hosts, "--strategy", "local")
    oracle.assert_shards(report, tmp_path / "model", mesh={"dp": HOSTS})
    by_host = Counter()
    for read in hosts.store_reads():
        by_host[read.host] += read.size
    assert min(by_host[host] for host in hosts.hosts) >= SIZE


def test_auto_reads_a_replicated_model_once_from_a_slow_store(tmp_path):
    with rig_with_model(tmp_path, HOSTS, store_rate=20e6) as hosts:
        report = load_over_mpi(hosts)
        assert_read_once(hosts)
        assert min(hosts.received_bytes().values()) >= SIZE  # By the links, not by shared memory.
    oracle.assert_shards(report, tmp_path / "model", mesh={"dp": HOSTS})
    assert report["strategy"] == "exchange"


def test_auto_sends_no_weights_for_disjoint_shards(hosts, tmp_path):
    report = load_over_mpi(hosts, "--layout", "fsdp")
    oracle.assert_shards(report, tmp_path / "model", oracle.FSDP, {"fsdp": HOSTS})
    assert (report["strategy"], total(report, "sent_bytes")) == ("local", 0)
    assert_read_once(hosts)


def test_the_service_reads_once_for_a_model_and_its_replica(hosts, tmp_path):
    service = start_service(hosts)
    for name, workers in ("first", hosts.hosts[:-1]), ("second", hosts.hosts[-1:]):
        command = load_command(*service, "--name", name, "--workers", ",".join(workers))
        command += ["--strategy", "exchange"] if name == "first" else []
        report = json.loads(hosts.run(command))
        oracle.assert_shards(report, tmp_path / "model", mesh={"dp": len(workers)})
        assert report["strategy"] == "exchange"
        assert_read_once(hosts)


def test_auto_leaves_links_that_are_far_slower_than_the_store(tmp_path):
    with rig_with_model(tmp_path, 2, link_rate=1e6) as hosts:
        command = load_command(*start_service(hosts), "--hosts", "2")
        report = json.loads(hosts.run(command))
    oracle.assert_shards(report, tmp_path / "model", mesh={"dp": 2})
    assert report["strategy"] == "local"
    seen = r"Storage gave \S+ [MG]B/s and a host's links at most .* the hosts read for themselves"
    assert re.search(seen, report["strategy_reason"])
    assert total(report, "sent_bytes") < SIZE / 2


def test_the_strategy_exchange_spares_the_store_however_slow_the_links(tmp_path):
    with rig_with_model(tmp_path, 2, link_rate=10e6) as hosts:
        flags = [*start_service(hosts), "--hosts", "2", "--strategy", "exchange"]
        report = json.loads(hosts.run(load_command(*flags)))
        assert_read_once(hosts)
    oracle.assert_shards(report, tmp_path / "model", mesh={"dp": 2})


def test_one_holder_sends_one_copy_and_the_takers_relay_it(tmp_path):
    with rig_with_model(tmp_path, 5) as hosts:
        service = start_service(hosts)
        hosts.run(load_command(*service, "--name", "first", "--workers", hosts.hosts[0]))
        takers = ",".join(hosts.hosts[1:])
        report = json.loads(hosts.run(load_command(*service, "--name", "m", "--workers", takers)))
        assert_read_once(hosts)
        assert max(hosts.sent_bytes()[host] for host in hosts.hosts) <= 1.25 * SIZE
    oracle.assert_shards(report, tmp_path / "model", mesh={"dp": 4})
    assert all(int(host["sent_bytes"]) > 0 for host in report["hosts"])
