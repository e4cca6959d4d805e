"""A published language model filled by load_into, against transformers' from_pretrained."""

import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from bench import rig
from tests.support.command import ROOT, run
from tests.support.published import FLAN_T5, GPT2, download
from tests.support.torch_ranks import Ranks
from weightlift.torch import load_into

pytestmark = pytest.mark.slow

MODELLING = "transformers.models.gpt2.modeling_gpt2"


@pytest.fixture(scope="module")
def gpt2():
    """Imported late, since transformers would slow down every collection of tests."""
    from tests.support import language_model

    return language_model


@pytest.fixture(scope="module")
def folder():
    return download(GPT2)


@pytest.fixture(scope="module")
def reference(gpt2, folder):
    return gpt2.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def expected(gpt2, reference):
    logits = gpt2.logits_around_a_step(reference)
    assert (logits[1] - logits[0]).abs().max() > 0.1  # So the step cannot hide in the tolerance.
    return logits


def assert_close(logits, expected):
    torch.testing.assert_close(torch.as_tensor(logits), expected, rtol=0, atol=2e-3)


def test_one_process_gives_the_same_logits(gpt2, folder, expected):
    assert torch.equal(gpt2.logits_around_a_step(gpt2.loaded(folder)), expected)


@pytest.mark.parametrize(("fsdp", "tp"), [(2, 1), (4, 1), (1, 2), (1, 4), (2, 2)])
def test_ranks_give_the_same_logits(gpt2, folder, expected, tmp_path_factory, fsdp, tp):
    with Ranks(fsdp * tp, tmp_path_factory, [gpt2.__name__, MODELLING]) as ranks:
        for logits in ranks.run(gpt2.sharded_logits, folder, fsdp, tp):
            assert_close(logits, expected)


def test_ranks_in_separate_network_namespaces_read_the_checkpoint_once(
    gpt2, folder, reference, expected, tmp_path
):
    if lacking := rig.missing():
        pytest.skip(f"this needs {lacking}")
    shutil.copytree(folder, tmp_path / "model")
    program = [sys.executable, "-m", gpt2.__name__, f"{rig.MOUNT}/model"]
    with rig.started(tmp_path, 2, store_rate=100e6) as hosts:
        ranks = [
            hosts.start([*program, str(rank), "2", str(tmp_path / host)], host)
            for rank, host in enumerate(hosts.hosts)
        ]
        for rank, host in zip(ranks, hosts.hosts, strict=True):
            rank.wait_for("(?m)^saved$")
            assert_close(torch.load(tmp_path / host), expected)
        served = sum(read.size for read in hosts.store_reads())
    wanted = sum(parameter.nbytes for parameter in reference.parameters())
    assert 1 <= served / wanted < 1.05


def test_flan_t5_is_refused_while_its_head_is_tied():
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    folder = download(FLAN_T5)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(folder))
    model.lm_head.weight = model.shared.weight
    with pytest.raises(RuntimeError, match=r'"shared.weight" and "lm_head.weight": they are tied'):
        load_into(model, folder)
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    load_into(model, folder)
    expected = AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mamba", "esm", "wav2vec2"])
def test_families_with_load_hooks(tmp_path, family):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 40}
    config = AutoConfig.for_model(family, pad_token_id=1, **sizes)
    saved, model = AutoModel.from_config(config), AutoModel.from_config(config)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    assert load_into(model, tmp_path) == ([], [])
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_training_example(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=67, num_hidden_layers=2, initializer_range=0.5, **sizes)
    )
    model.save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *local, ROOT / "examples/train_fsdp2.py", tmp_path]
    said = run(command, {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}).succeeded().stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", said))
    tokens = torch.arange(32)[None]
    assert first == pytest.approx(model(tokens, labels=tokens).loss.item(), abs=1e-3)
    assert last < first
