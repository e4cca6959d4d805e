"""One-shot jobs on machines of namespaces, whose only source of names is their hosts file."""

import pytest

from bench.rig.network import SWITCH
from tests.support.certificates import Authority
from tests.support.one_shot import Job
from tests.support.oracle import FSDP, assert_shards
from tests.support.release import machines

pytestmark = pytest.mark.slow

MACHINES = ["one", "two", "spare"]
NAME = "job-0.job"
ADDRESS = f"{NAME}:7717"


@pytest.fixture
def network():
    with machines(MACHINES) as network:
        yield network


@pytest.fixture
def secured(tmp_path):
    """Flags with a certificate that is good only for a server of that name."""
    authority = Authority(tmp_path)
    authority.issue("job", f"subjectAltName=DNS:{NAME}", "extendedKeyUsage=serverAuth")
    (tmp_path / "token").write_text("secret")
    return [*authority.identity("job"), *authority.trust(), "--token-file", tmp_path / "token"]


def point_name_at(network, machine):
    network.path("/run/hosts").write_text(f"{network.addresses[machine]} {NAME}\n")


def test_the_name_resolves_only_later(tmp_path, model, network, secured):
    flags = [*secured, "--strategy", "exchange"]
    with Job(tmp_path, model, 2, *flags, network=network, address=ADDRESS) as job:
        hosts = [job.start(0, on="one"), job.start(1, on="two")]
        hosts[0].wait_for("waiting for worker host-1")
        hosts[1].wait_for("waiting for host 0")
        point_name_at(network, "one")
        job.assert_succeeds(hosts)


@pytest.mark.parametrize("vanishes", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("index", [0, 1])
def test_a_host_comes_back_on_another_machine(
    tmp_path, large_file, gate, network, secured, index, vanishes
):
    point_name_at(network, "one")
    flags = [*secured, "--strategy", "exchange"]
    with Job(tmp_path, large_file, 2, *flags, network=network, address=ADDRESS) as job:
        hosts = [job.start(i, on=MACHINES[i], under=gate.everywhere()) for i in range(2)]
        gate.wait()
        if vanishes:  # Its peers are never told that its connections have ended.
            network.run(["ip", "link", "set", "dev", MACHINES[index], "down"], SWITCH)
        hosts[index].kill()
        assert [host.output() for host in hosts] == ["", ""]
        gate.close()
        hosts[index] = job.start(index, on="spare")
        point_name_at(network, "spare" if index == 0 else "one")
        job.assert_succeeds(hosts)


def test_a_second_host_0_on_another_machine_is_refused(tmp_path, model, network):
    point_name_at(network, "one")
    with Job(tmp_path, model, 2, "--insecure", network=network, address=ADDRESS) as job:
        first = job.start(0, on="one").wait_for("listening")
        job.start(0, on="spare").finish().refused(
            "two processes have the index 0", "on one", "on spare"
        )
        job.assert_succeeds([first, job.start(1, on="two")])


def test_a_machine_that_maps_its_own_name_to_loopback(tmp_path, model, network):
    point_name_at(network, "one")
    (tmp_path / "hosts").write_text(f"127.0.1.1 {NAME}\n")
    network.run(["mount", "--bind", str(tmp_path / "hosts"), "/etc/hosts"], "one")
    flags = ["--insecure", "--strategy", "exchange", "--digest", "--json"]
    with Job(tmp_path, model, 2, *flags, network=network, address=ADDRESS) as job:
        hosts = [job.start(i, on=MACHINES[i], then=None) for i in range(2)]
        report = hosts[0].finish().report()
        hosts[1].finish().succeeded()
    assert_shards(report, model, FSDP, {FSDP: 2})
    assert all(int(host["received_bytes"]) > 0 for host in report["hosts"])
