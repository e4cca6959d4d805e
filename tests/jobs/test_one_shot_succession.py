"""One-shot jobs whose checkpoint changes around a restart, or that follow another job."""

import pytest

from tests.support import checkpoints
from tests.support.hub import Hub
from tests.support.one_shot import Job

pytestmark = pytest.mark.slow

TENSORS = [checkpoints.Tensor(f"layer{i}", "F16", (2048, 2048)) for i in range(3)]


@pytest.fixture
def versions(tmp_path):
    """Two files with the same header, and a link to the first."""
    old, new = (
        checkpoints.write_file(tmp_path / f"{seed}.safetensors", TENSORS, seed=seed)
        for seed in range(2)
    )
    for file in old, new:
        checkpoints.make_cached(file)
    link = tmp_path / "latest.safetensors"
    link.symlink_to(old)
    return old, new, link


def replace_in_mid_load(job, gate, index, link, new):
    """Returns all hosts. The link has moved on by the time that the one with this index is back."""
    hosts = [job.start(i, under=gate.everywhere() if i == index else ()) for i in range(job.size)]
    gate.wait()
    hosts[index].kill()
    link.unlink()
    link.symlink_to(new)
    hosts[index] = job.start(index)
    return hosts


def test_a_replaced_host_does_not_read_another_version(tmp_path, versions, gate):
    _, new, link = versions
    with Job(tmp_path, link, 2, "--strategy", "local") as job:
        for host in replace_in_mid_load(job, gate, 1, link, new):
            host.finish().refused("host 1", "the file that the load was planned for")


def test_in_an_exchange_it_gets_the_version_of_the_others(tmp_path, versions, gate):
    old, new, link = versions
    with Job(tmp_path, link, 2, "--strategy", "exchange") as job:
        hosts = replace_in_mid_load(job, gate, 1, link, new)
        job.checkpoint = old
        job.assert_succeeds(hosts)


def test_a_replaced_host_0_takes_all_to_the_new_version(tmp_path, versions, gate):
    _, new, link = versions
    with Job(tmp_path, link, 2, "--strategy", "local") as job:
        hosts = replace_in_mid_load(job, gate, 0, link, new)
        job.checkpoint = new
        job.assert_succeeds(hosts)


def test_a_host_of_an_earlier_job_does_not_hand_down_its_weights(tmp_path, model, tuned):
    with Hub(tmp_path / "home") as hub, Job(tmp_path, model, 2) as job:
        env = ["env", *map("=".join, hub.env.items())]

        def start(index, job_id):
            return job.start(index, "--job-id", job_id, checkpoint="hf://org/model", under=env)

        hub.push("org/model", model)
        ended, leftover = start(0, "old"), start(1, "old")
        job.assert_running([ended, leftover])
        ended.finish().succeeded()

        hub.push("org/model", tuned)
        first = start(0, "new").wait_for("--job-id is 'old', but on host 0 'new'")
        hosts = [first, start(1, "new")]
        job.assert_running({1: leftover})
        job.checkpoint = tuned
        job.assert_succeeds(hosts)


def test_a_host_waits_until_the_earlier_host_0_has_made_way(tmp_path, model):
    with Job(tmp_path, model, 2) as job:
        leftover = job.start(0, "--job-id", "old").wait_for("listening")
        job.start(1, "--wait", 1).finish().failed("cannot reach host 0", "--job-id is not given")
        other = job.start(1, "--job-id", "new").wait_for("does not belong")
        leftover.kill()
        job.assert_succeeds([job.start(0, "--job-id", "new"), other])


def test_a_leftover_is_not_blamed_once_its_index_has_a_host(tmp_path, model):
    with Job(tmp_path, model, 3) as job:
        job.start(1, "--job-id", "old").wait_for("waiting for host 0")
        job.start(1).wait_for("waiting for host 0")
        job.start(2, "--dtype", "f16").wait_for("waiting for host 0")
        error = job.start(0, "--wait", 5).finish().failed("host-2", "--dtype")
        assert "--job-id" not in error
