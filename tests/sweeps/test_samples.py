"""A sample of each sweep."""

import subprocess

import pytest

from tests.support.command import ROOT
from tests.support.published import FLAN_T5, GPT2, MINILM

pytestmark = pytest.mark.slow


def assert_all_equal(sweep, *cases):
    """With no time limit, since the first run installs vLLM."""
    done = subprocess.run(
        [ROOT / "run", "sweep", sweep, *cases], capture_output=True, text=True, check=False
    )
    assert f"{len(cases)} equal, 0 differ, 0 not built" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0


def test_transformers():
    assert_all_equal(
        "transformers", "llama", "qwen3_moe", "gpt_oss", "bert", "t5", "vit", "whisper"
    )


def test_published_models():
    from tests.sweeps import published_models, transformers_models

    for name in GPT2, FLAN_T5, MINILM:
        kind, folder = published_models.published(name, None)
        assert transformers_models.compare(kind, folder, kind.from_pretrained(folder), []) == []


def test_vllm():
    varied = ["qwen3_moe:ep", "llama:pp", "llama:reload", "llama:path", "llama:draft", "llama:fp8"]
    varied += ["llama:update", "qwen3_moe:update", "llama:pieces"]
    assert_all_equal("vllm", "llama", "gpt2", *varied, "llama:secondary", "llama:incomplete")
