"""Tasks that a launcher starts side by side, with no job to tell each its shards."""

import re
import socket
import sys

import pytest

from tests.support.checkpoints import split, write_layout
from tests.support.command import load, load_command, mpirun, run
from tests.support.oracle import FSDP, assert_shards

SRUN = "SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2"
SERVER = "PMIX_SERVER_URI4=unused"


def under(variables):
    return ["env", *variables.split()]


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        (f"{SRUN} SLURM_PROCID=0", "task 0 of 2 under srun"),
        (f"{SRUN} SLURM_PROCID=1", "task 1 of 2 under srun"),
        (f"{SRUN} SLURM_PROCID=0 PMIX_RANK=0", "task 0 of 2 under srun"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "task 1 of 2 under srun"),
        ("RANK=0 WORLD_SIZE=8", "task 0 of 8 under torchrun"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK=0 WORLD_SIZE=8", "task 0 of 8"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 RANK=3 WORLD_SIZE=8", "task 3 of 8"),
        ("PMI_RANK=0 PMI_SIZE=2", "task 0 of 2 under a PMI launcher"),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4", "task 1 of 4 under Flux"),
        ("PMIX_RANK=0", "task 0 under a PMIx launcher"),
        ("PMIX_RANK=1", "task 1 under a PMIx launcher"),
        ("JOB_COMPLETION_INDEX=2", "--host-index $JOB_COMPLETION_INDEX"),
    ],
)
def test_a_task_among_others_takes_no_shards_alone(model, variables, task):
    result = load(model, "--layout", "fsdp", devices="2xcpu", under=under(variables))
    result.refused(task, "--coordinator", "mpirun", "--mesh fsdp=2")


@pytest.mark.parametrize(
    "rule",
    [split("up.weight", 0, "rows"), {"match": ".*", "place": [{"axis": "rows", "at": ["0"]}]}],
)
def test_rules_that_split_or_place_are_refused_too(model, tmp_path, rule):
    layout = write_layout(tmp_path, [rule])
    load(model, "--layout", layout, under=under("RANK=1 WORLD_SIZE=2")).refused("--mesh rows=1")


def test_the_family_layout_is_refused_too(model):
    load(model, "--layout", "tp", under=under("RANK=1 WORLD_SIZE=2")).refused("--mesh tp=1")


@pytest.mark.parametrize("variables", [f"{SRUN} SLURM_PROCID=1", "PMI_RANK=1 PMI_SIZE=2"])
def test_whole_tensors_load_and_so_does_a_mesh_that_is_spelled_out(model, tmp_path, variables):
    assert_shards(load(model, under=under(variables)).report(), model)
    rules = [{"match": "up.weight", "skip": True}]
    result = load(model, "--layout", write_layout(tmp_path, rules), under=under(variables))
    assert result.report()["skipped_tensors"] in (1, "1")
    result = load(model, "--layout=fsdp", "--mesh=fsdp=2", devices="2xcpu", under=under(variables))
    assert_shards(result.report(), model, FSDP, {"fsdp": 2})


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID=0 SLURM_NTASKS=4",  # A batch script.
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290",  # salloc's shell.
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
        f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0 {SERVER}",
        f"{SRUN} SLURM_PROCID=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 {SERVER}",
        "RANK=0 WORLD_SIZE=1",
        "PMI_RANK=0 PMI_SIZE=1",
        "RANK=16",
        "WORLD_SIZE=16",
    ],
)
def test_an_only_task_loads_and_needs_no_mpi(model, variables):
    traced = under(f"{variables} LD_DEBUG=files")
    result = load(model, "--layout", "fsdp", devices="2xcpu", under=traced)
    assert_shards(result.report(), model, FSDP, {"fsdp": 2})
    assert "libc.so" in result.stderr
    assert "libmpi" not in result.stderr


def test_mpirun_inside_another_launch_forms_its_job(model):
    report = load(
        model, "--layout", "fsdp", ranks=3, under=under(f"{SRUN} SLURM_PROCID=0")
    ).report()
    assert_shards(report, model, FSDP, {"fsdp": 3})


def test_a_rank_that_mpi_numbers_otherwise_ends_the_job(model):
    result = run(
        mpirun(load_command(model), [*under("OMPI_COMM_WORLD_RANK=0"), *load_command(model)])
    )
    assert result.status == 2
    assert "takes task 0 of 2 under mpirun (OMPI_COMM_WORLD_RANK=0) for rank 1" in result.stderr


def prterun(tasks, model, *before):
    """A PMIx launcher that does not say how many tasks there are."""
    launcher = ["prterun", "--allow-run-as-root", "-n", tasks]
    return run([*launcher, *before, *load_command(model, "--layout", "fsdp")])


@pytest.mark.slow
@pytest.mark.parametrize("tasks", [1, 2])
def test_a_pmix_server_forms_a_job_whatever_slurm_says_of_its_daemons(model, tasks):
    report = prterun(tasks, model, *under("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")).report()
    assert_shards(report, model, FSDP, {"fsdp": tasks})


@pytest.mark.slow
def test_a_pmix_server_that_is_gone_forms_none(model):
    listed = run(["prterun", "--allow-run-as-root", "-n", 1, "env"]).succeeded().stdout
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        listed = re.sub(r"tcp4://\S+", f"tcp4://127.0.0.1:{deaf.getsockname()[1]}", listed)
        stale = ["env", *re.findall(r"(?m)^PMIX_(?:RANK|NAMESPACE|SERVER_URI).*", listed)]
        load(model, "--layout", "fsdp", under=stale).refused("task 0 under a PMIx launcher")
        assert_shards(load(model, under=stale).report(), model)
        as_mpirun = [*stale, "OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2"]
        load(model, under=as_mpirun).refused("task 0 of 2 under mpirun", "rank 0 of 1")


@pytest.mark.slow
def test_a_size_that_mpi_does_not_see_is_refused(model):
    result = load(model, ranks=2, under=under("OMPI_COMM_WORLD_SIZE=3"))
    assert result.status == 2
    assert "of 3 under mpirun (OMPI_COMM_WORLD_RANK=0) for rank 0 of 2" in result.stderr


@pytest.mark.slow
def test_under_the_real_torchrun(model):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run([*torchrun, *local, *load_command(model, "--layout", "fsdp")])
    assert result.status != 0
    assert result.stdout == ""
    assert "of 2 under torchrun" in result.stderr
