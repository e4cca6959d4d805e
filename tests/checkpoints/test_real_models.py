"""Published models, loaded from the Hugging Face cache's own snapshot folders."""

import shutil

import pytest

from tests.support.checkpoints import make_cold, split, write_layout
from tests.support.command import devices_of, load, total, weightlift
from tests.support.oracle import FSDP, assert_shards, expected_shards, mesh_flag, reported_shards
from tests.support.published import GPT2, MINILM, download

pytestmark = pytest.mark.slow

# GPT-2 stores its matrices as [in, out], with query, key and value fused.
GPT2_RULES = [
    {"match": r"h\.\d+\.attn\.bias", "skip": True},
    split(r".*\.c_attn\.(weight|bias)", -1, "tp", segments=[768, 768, 768], granule=64),
    split(r".*\.attn\.c_proj\.weight", 0, "tp", granule=64),
    split(r".*\.c_fc\.(weight|bias)", -1, "tp"),
    split(r".*\.mlp\.c_proj\.weight", 0, "tp"),
    split(r"wte\.weight", 0, "tp"),
]


@pytest.fixture(scope="module")
def gpt2():
    return download(GPT2)


@pytest.fixture(scope="module")
def minilm():
    return download(MINILM)


def test_gpt2_fsdp_on_four_ranks_from_a_cold_disk(gpt2, tmp_path):
    gpt2 = shutil.copytree(gpt2, tmp_path / "model")  # Other tests keep the original mapped.
    command = ["load", gpt2, "--devices", "2xcpu", "--layout", "fsdp", "--digest"]
    make_cold(gpt2)
    report = weightlift(*command, "--json", ranks=4).report()
    expected = expected_shards(gpt2, FSDP, {"fsdp": 8})
    assert reported_shards(report) == expected
    assert 1 <= total(report, "storage_bytes") / int(report["checkpoint_bytes"]) < 1.1

    readable = weightlift(*command, ranks=4).succeeded().stdout
    assert all(digest in readable for _, _, digest in expected.values())


def test_gpt2_tensor_parallel_with_uneven_heads(gpt2, tmp_path):
    layout = write_layout(tmp_path, GPT2_RULES)
    result = load(gpt2, "--layout", layout, devices="4xcpu", ranks=2)
    report = result.report()
    assert_shards(report, gpt2, GPT2_RULES, {"tp": 8})
    shards = reported_shards(report)
    widths = [shards["h.0.attn.c_attn.weight", device][1][1] for device in range(8)]
    assert widths == [3 * 64 * heads for heads in (2, 2, 2, 2, 2, 2, 0, 0)]
    assert int(report["skipped_tensors"]) == 12
    assert result.messages("warning") == []


def test_gpt2_from_the_hub_onto_gpus_has_the_digests_of_the_cpu(gpt2, stand_in):
    address, flags = f"hf://{GPT2}", ["--layout", "tp", "--dtype", "bf16"]
    on_gpus = load(address, *flags, devices="cuda", ranks=2, env=stand_in.env()).report()
    assert [device["name"] for device in devices_of(on_gpus)] == [f"cuda:{i}" for i in range(4)]
    on_cpus = load(gpt2, *flags, devices="2xcpu", ranks=2).report()
    assert reported_shards(on_gpus) == reported_shards(on_cpus)
    assert reported_shards(on_gpus)["h.0.mlp.c_fc.weight", 3][:2] == ("BF16", [768, 768])
    assert stand_in.total("pageable") == 0
    stand_in.assert_used_correctly()


def test_minilm_whole(minilm):
    assert_shards(load(minilm).report(), minilm)


def test_minilm_on_a_mesh_of_gpus(minilm, stand_in, tmp_path):
    both = [{"dim": 0, "axes": ["fsdp"]}, {"dim": 1, "axes": ["tp"]}]
    rules = [
        split(r".*\.(query|key|value)\.(weight|bias)", 0, "tp", "fsdp", granule=32),
        {"match": r".*(dense|_embeddings)\.weight", "split": both},
    ]
    mesh = {"fsdp": 2, "tp": 2}
    flags = [mesh_flag(mesh), "--layout", write_layout(tmp_path, rules)]
    report = load(minilm, *flags, devices="cuda", ranks=2, env=stand_in.env()).report()
    assert_shards(report, minilm, rules, mesh)
    stand_in.assert_used_correctly()
