"""`weightlift load --coordinator` as the hosts of a job, when none is lost."""

import json
import signal
import sys

import pytest

from tests.support.attach import PROBE, assert_exact
from tests.support.certificates import Authority
from tests.support.checkpoints import split, write_layout
from tests.support.command import ROOT, total, weightlift
from tests.support.one_shot import Job
from tests.support.oracle import FSDP, assert_shards
from tests.support.waiting import eventually

PRINT_SIGNALS = [sys.executable, "-IS", ROOT / "tests/support/print_signals.py"]
# With any of these, a load without --coordinator would turn to MPI or be refused.
LAUNCHER_VARIABLES = ["PMI_RANK=0", "PMI_SIZE=2", "PMIX_RANK=0", "OMPI_COMM_WORLD_SIZE=2"]


@pytest.fixture
def job(tmp_path, model):
    with Job(tmp_path, model, 2) as job:
        yield job


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_hosts_start_in_any_order_and_their_commands_attach(tmp_path, model, order):
    with Job(tmp_path, model, 3) as job:
        waits = "has joined" if order[0] == 0 else "waiting for host 0"
        hosts = {i: job.start(i).wait_for(waits if i else "listening") for i in order[:-1]}
        assert [host.output() for host in hosts.values()] == ["", ""]
        hosts[order[-1]] = job.start(order[-1])
        job.assert_succeeds([hosts[index] for index in range(3)])


@pytest.mark.parametrize("variable", ["JOB_COMPLETION_INDEX", "SLURM_PROCID"])
def test_without_a_command_host_0_reports_and_mpi_is_left_alone(job, tmp_path, variable):
    flags = ["--devices", "2xcpu", "--digest", "--json", "--strategy", "exchange"]
    hosts = [
        job.start(
            None,
            *flags,
            "--trace",
            tmp_path / f"trace{index}",
            then=None,
            under=["env", f"{variable}={index}", *LAUNCHER_VARIABLES],
        )
        for index in range(2)
    ]
    report = hosts[0].finish().report()
    assert_shards(report, job.checkpoint, FSDP, {FSDP: 4})
    assert [host["worker_id"] for host in report["hosts"]] == ["host-0", "host-1"]
    assert total(report, "received_bytes") > 0
    assert hosts[1].finish().succeeded().stdout == ""
    events = json.loads((tmp_path / "trace0").read_text())["traceEvents"]
    assert sum(event["name"] == "process_name" for event in events) == 3
    assert not (tmp_path / "trace1").exists()


def test_each_host_has_its_commands_environment_and_status(job):
    script = 'test -S "$WEIGHTLIFT_SOCKET" && echo "$WEIGHTLIFT_NAME $WEIGHTLIFT_VERSION"; exit $0'
    hosts = [job.start(i, "--name", "llama", then=["sh", "-c", script, 7 + i]) for i in range(2)]
    results = [host.finish() for host in hosts]
    assert [(r.status, r.stdout) for r in results] == [(7, "llama 1\n"), (8, "llama 1\n")]


def test_the_command_inherits_no_descriptor(job, tmp_path):
    """A port that it held could keep a restarted host from listening."""
    flags = ["--metrics", "0", "--log-format", "json", "--trace", tmp_path / "trace"]
    listing = ["ls", "/proc/self/fd"]
    for host in job.start_all(*flags, "--strategy", "exchange", then=listing):
        assert host.finish().succeeded().stdout == "0\n1\n2\n3\n"  # The last is the listing's own.


@pytest.mark.slow
def test_no_secret_is_in_a_log_a_metric_a_report_or_a_trace(job, tmp_path, nginx):
    authority = Authority(tmp_path)
    (tmp_path / "token").write_text("hunter1")
    flags = [*authority.identity("server"), *authority.trust(), "--token-file", tmp_path / "token"]
    flags += ["--metrics", "0", "--log-format", "json", "--json", "--trace", tmp_path / "trace"]
    plain = nginx.serve(job.checkpoint)
    address = plain.replace("//", "//me:hunter2@") + "/model.safetensors.index.json?sig=hunter3"
    then = ["sh", "-c", "echo started >&2; cat"]
    first = job.start(0, *flags, checkpoint=address, then=then)
    stray = job.start(1, *flags, checkpoint=address.replace("index", "other")).finish()
    assert stray.status == 2
    seen = [stray.stderr]
    for host in first, job.start(1, *flags, checkpoint=address, then=then):
        seen.append(host.wait_for("started\n").get("/metrics")[1])
        result = host.finish().succeeded()
        seen += [result.stdout, result.stderr]
    assert all(entry["uri"].endswith("hunter3") for entry in nginx.requests(plain))
    assert "hunter" not in "".join(seen) + (tmp_path / "trace").read_text()


def test_signals_reach_the_command(job):
    hosts = job.start_all(then=PRINT_SIGNALS)
    for host in hosts:
        assert host.lines(1) == ["ready"]
        host.signal(signal.SIGUSR1)
        assert host.lines(2)[1] == "SIGUSR1"
        host.signal(signal.SIGTERM)
        assert host.finish().status == 42


@pytest.mark.parametrize("index", [0, 1])
def test_sigterm_ends_a_host_that_waits(job, index):
    host = job.start(index).wait_for("waiting for")
    host.signal(signal.SIGTERM)
    host.finish().error(128 + signal.SIGTERM, "signal")


@pytest.mark.parametrize("command", [["true"], None])
def test_the_others_go_on_when_host_0_has_ended(job, command):
    other = job.start(1)
    job.start(0, then=command).finish().succeeded()
    job.assert_running({1: other})
    other.finish().succeeded()


def test_probes_and_metrics(job):
    hosts = [job.start(0, "--metrics", "0").wait_for("waiting for")]
    assert (hosts[0].get("/healthz")[0], hosts[0].get("/readyz")[0]) == (200, 503)
    hosts.append(job.start(1, "--metrics", "0"))
    job.assert_running(hosts)
    assert hosts[0].metric("coordinator_loads_total") == 1
    for host in hosts:
        assert (host.get("/healthz")[0], host.get("/readyz")[0]) == (200, 200)
        assert host.metric("worker_resident_bytes") > 0
        assert host.metric("worker_load_duration_seconds_count") == 1
        eventually(lambda host=host: host.metric("worker_attached_programs") == 1)
        host.finish().succeeded()


def test_a_host_whose_dirty_model_has_lost_its_files_is_not_ready(tmp_path, model):
    script = '"$0" --mode own </dev/null; rm -r "$1"; "$0" </dev/null; exec cat'
    with Job(tmp_path, model, 1) as job:
        host = job.start(0, "--metrics", "0", then=["sh", "-c", script, PROBE, model])
        host.wait_for("the model is incomplete")
        eventually(lambda: host.get("/readyz")[0] == 503)


@pytest.mark.parametrize("with_token", [True, False])
def test_one_set_of_security_flags_serves_all_hosts(job, tmp_path, with_token):
    authority = Authority(tmp_path)
    flags = [*authority.identity("server"), *authority.trust(), "--strategy", "exchange"]
    if with_token:
        (tmp_path / "token").write_text("right")
        flags += ["--token-file", tmp_path / "token"]
    first = job.start(0, *flags)
    if with_token:
        (tmp_path / "wrong").write_text("wrong")
        job.start(1, *flags[:-1], tmp_path / "wrong").finish().refused("token is wrong")
    else:
        job.start(1, *authority.trust(), "--wait", 1).finish().failed("cannot reach host 0", "TLS")
    job.assert_succeeds([first, job.start(1, *flags)])


def test_a_client_can_neither_load_nor_unload(job, tuned):
    hosts = job.start_all()
    job.assert_running(hosts)
    for words in ["load", tuned, "--hosts", 2, "--name", "model"], ["unload", "model"]:
        weightlift(*words, "--coordinator", job.address).refused("takes no requests")
    job.assert_succeeds(hosts)


def test_a_host_is_refused_by_the_service_and_a_client_ignores_the_index(cluster, model):
    words = ["load", model, "--coordinator", cluster.address, "--hosts"]
    weightlift(*words, 2, "--host-index", 1, "--devices", "cpu").refused("not host 0 of a job")
    cluster.add_worker("node0")
    report = weightlift(*words, 1, "--json", env={"SLURM_PROCID": "0"}).report()
    assert [host["worker_id"] for host in report["hosts"]] == ["node0"]


def test_a_host_with_other_options_is_refused_and_does_no_harm(job, tmp_path, tuned):
    rules = write_layout(tmp_path, [split(".*", 0, FSDP)])
    first = job.start(0)
    for flags, other, mentions in [
        (["--name", "model"], {"checkpoint": tuned}, ["the checkpoint", tuned, job.checkpoint]),
        ([], {"layout": "replicate"}, ["--layout", "replicate", "fsdp"]),
        ([], {"layout": rules}, ["--layout", "rules"]),
        ([], {"hosts": 3}, ["--hosts is 3", "on host 0 2"]),
        (["--dtype", "bf16"], {}, ["--dtype", "bf16", "not given"]),
        (["--name", "other"], {}, ["--name", "other"]),
    ]:
        first.wait_for(job.start(1, *flags, **other).finish().refused("host 1", *mentions))
    job.assert_succeeds([first, job.start(1)])


@pytest.mark.slow
def test_a_second_process_with_an_index_is_refused(tmp_path, model):
    with Job(tmp_path, model, 3) as job:
        hosts = [job.start(0), job.start(1).wait_for("has joined")]
        job.start(0).finish().refused("cannot listen", "index 0")
        job.start(1).finish().refused("two processes have the index 1")
        hosts.append(job.start(2))
        job.assert_running(hosts)
        job.start(2).finish().refused("two processes have the index 2")
        job.assert_succeeds(hosts)


def test_a_host_that_never_comes_is_named_on_all_the_others(tmp_path, model):
    with Job(tmp_path, model, 3) as job:
        other = job.start(1).wait_for("waiting for host 0")
        stray = job.start(2, "--dtype", "f16").wait_for("waiting for host 0")
        for host in job.start(0, "--wait", 3), other:
            host.finish().failed("still missing after 3s", "host-2", "--dtype")
        stray.finish().refused("--dtype")


def test_host_0_never_comes(job):
    job.start(1, "--wait", 1).finish().failed("cannot reach host 0", job.address, "after 1s")


def test_a_bad_checkpoint_fails_every_host_with_the_cause(job):
    broken = max(job.checkpoint.glob("*.safetensors"))
    broken.write_bytes(broken.read_bytes()[:-1])
    errors = {host.finish().refused(broken.name) for host in job.start_all()}
    assert len(errors) == 1


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ("--hosts 2 --host-index 2", "only 0 to 1"),
        ("--hosts 2 --devices cpu", "--host-index"),
        ("--host-index 0", "--hosts"),
        ("--hosts 2 --host-index 1 -- no-such-trainer", "no-such-trainer"),
        ("--hosts 2 --host-index 1 --", "no command"),
        ("--hosts 2 --host-index 1 --replace", "--replace"),
        ("--hosts 2 --host-index 1 --frobnicate", "--frobnicate"),
        ("--hosts 2 --host-index 0 --listen 0.0.0.0:7", "--insecure"),
        ("--hosts 2 --host-index 1 --listen 0.0.0.0:7", "--insecure"),
        ("--hosts 2 --host-index 1 --peer-listen 0.0.0.0:0 --devices cpu", "--insecure"),
        ("--hosts 2 --stall-timeout 5", "host of a job"),
        ("--hosts 2 --metrics 0", "host of a job"),
        ("--hosts 2 --job-id a", "host of a job"),
        ("--hosts 2 --host-index 1 --job-id $(JOB_UID)", "job id"),
    ],
)
def test_a_bad_command_line_is_refused_at_once(job, flags, mention):
    words = ["load", job.checkpoint, "--coordinator", job.address, *flags.split()]
    weightlift(*words, under=["env", *LAUNCHER_VARIABLES]).refused(mention)


def slurm_task(stand_in, index, *more):
    variables = stand_in.env(devices=4) | {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    variables |= {"SLURM_PROCID": index, "SLURM_LOCALID": index}
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *more]


def test_the_tasks_of_one_machine_divide_its_gpus(job, stand_in):
    flags = ["--devices", "cuda", "--digest", "--json"]
    hosts = [job.start(None, *flags, then=None, under=slurm_task(stand_in, i)) for i in range(2)]
    report = hosts[0].finish().report()
    hosts[1].finish().succeeded()
    names = [[device["name"] for device in host["devices"]] for host in report["hosts"]]
    assert names == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert_shards(report, job.checkpoint, FSDP, {FSDP: 4})


def test_hosts_with_the_same_gpu_are_refused(job, stand_in):
    tasks = [slurm_task(stand_in, i, "SLURM_GPUS_PER_TASK=4") for i in range(2)]
    for host in [job.start(None, "--devices", "cuda", under=task) for task in tasks]:
        host.finish().refused("host-0 and host-1 both have")


def test_a_job_of_one_host_needs_no_index(tmp_path, model):
    with Job(tmp_path, model, 1) as job:
        host = job.start(None)
        assert_exact(host.attached(), model, FSDP, {FSDP: 1})
        host.finish().succeeded()
