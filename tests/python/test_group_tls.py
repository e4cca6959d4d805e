"""Python groups encrypt what passes between machines, and admit only their own ranks."""

import json
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from tests.support import watched_ranks
from tests.support.release import machines
from tests.support.torch_ranks import Ranks
from weightlift import _engine, _network
from weightlift.torch import load_into

WEIGHTS = watched_ranks.PATTERN * watched_ranks.COPIES


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"w": torch.tensor([*WEIGHTS], dtype=torch.uint8)}, path)
    return path


def test_one_machine_needs_no_tls_whatever_the_ranks_say(monkeypatch):
    plain = _network.survey()
    monkeypatch.setenv("WEIGHTLIFT_INSECURE", "1")
    assert not _network.needs_tls([plain, plain])
    assert not _network.needs_tls([plain, _network.survey()])
    assert _network.needs_tls([plain, plain | {"stack": "another"}])


@pytest.mark.slow
def test_nothing_shows_between_machines_unless_all_ranks_opt_out(path):
    settings = [",", "1,1", "0,1", ",please"]
    with machines(["host0", "host1"]) as network:
        program = [sys.executable, "-m", watched_ranks.__name__, str(path)]
        ranks = [network.start([*program, str(i), *settings], f"host{i}") for i in range(2)]
        for rank in ranks:
            default, opted_out, mixed, garbled = json.loads(rank.wait_for(r"seen: (.*)\n")[1])
            assert default == []
            assert opted_out == ["weights", "control", "token"]
            assert "WEIGHTLIFT_INSECURE=1 is set on rank 1 but not on rank 0" in mixed
            assert "'please'" in garbled


def load_after_impostors(path):
    real, errors = _engine.FillJob, []

    def attempt(job, introductions):
        with pytest.raises(ConnectionError) as raised:
            job.connect(introductions)
        job.close()
        errors.append(str(raised.value))

    def open_job(*arguments):
        job = real(*arguments)

        def connect(introductions):
            # One has heard all that the group carries. The other expects another rank 0.
            attempt(real(*arguments), introductions)
            address, *pins = introductions.split()
            attempt(real(*arguments), " ".join([address, *reversed(pins)]))
            job.connect(introductions)

        return mock.Mock(wraps=job, connect=connect) if dist.get_rank() == 1 else job

    state = {"w": torch.zeros(len(WEIGHTS), dtype=torch.uint8)}
    with (
        mock.patch.object(_network, "needs_tls", return_value=True),
        mock.patch.object(_engine, "FillJob", open_job),
    ):
        load_into(state, path, dist.group.WORLD)
    assert state["w"].numpy().tobytes() == WEIGHTS
    return errors


@pytest.mark.slow
def test_both_ends_accept_only_the_certificates_that_the_ranks_published(path, tmp_path_factory):
    with Ranks(2, tmp_path_factory) as ranks:
        stranger, misled = ranks.run(load_after_impostors, path)[1]
    assert "not one that this job's ranks published" in stranger
    assert "not the one that the peer published" in misled
