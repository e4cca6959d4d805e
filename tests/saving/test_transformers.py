"""A model of transformers is saved as save_pretrained saves it."""

import json
import re
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.command import ROOT, run
from tests.support.saved import assert_same, names_in, read
from tests.support.torch_net import mesh_of
from tests.support.torch_ranks import Ranks
from weightlift.torch import save

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory, [__name__, "tests.sweeps.tiny_models"]) as started:
        yield started


def tiny(model_type, folder, **fields):
    """Returns its class, and what save_pretrained has written."""
    from tests.sweeps import tiny_models

    kind = tiny_models.save(model_type, folder, **fields)
    return kind, {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def shard_and_save(kind, source, folder, layout):
    model = kind.from_pretrained(source)
    mesh = mesh_of(2, 2) if layout == "fsdp+tp" else mesh_of(4)
    if "tp" in layout:
        plan = dict.fromkeys(["*.self_attn.q_proj", "*.mlp.up_proj"], ColwiseParallel())
        plan |= dict.fromkeys(["*.self_attn.o_proj", "*.mlp.down_proj"], RowwiseParallel())
        parallelize_module(model.model.layers, mesh["inner"], plan, src_data_rank=None)
        for experts in (one for name, one in model.named_modules() if name.endswith("experts")):
            for name, dim in ("gate_up_proj", 1), ("down_proj", 2):
                split = distribute_tensor(
                    getattr(experts, name).detach(), mesh["inner"], [Shard(dim)]
                )
                setattr(experts, name, torch.nn.Parameter(split))
    if "fsdp" in layout:
        fully_shard(model, mesh=mesh["outer"] if "tp" in layout else mesh)
    assert any(isinstance(one, DTensor) for one in model.parameters())
    save(model, folder, dist.group.WORLD, max_shard_size="100KB")


@pytest.mark.parametrize("layout", ["fsdp", "tp", "fsdp+tp"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_from_pretrained_reads_what_four_ranks_have_saved(ranks, tmp_path, model_type, layout):
    source, folder = tmp_path / "source", tmp_path / "saved"
    kind, stored = tiny(model_type, source, tie_word_embeddings=model_type == "llama")
    ranks.run(shard_and_save, kind, source, folder, layout)
    assert_same(read(folder), stored)
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    assert_same(model.state_dict(), kind.from_pretrained(source).state_dict())
    kind.from_pretrained(source).save_pretrained(tmp_path / "theirs")
    for name in "config.json", "generation_config.json":
        assert (folder / name).read_text() == (tmp_path / "theirs" / name).read_text()


def test_a_cast_over_the_model_that_was_loaded(tmp_path):
    kind, stored = tiny("llama", tmp_path, dtype=torch.float32)
    (tmp_path / "tokenizer.json").write_text("mine")
    save(torch.compile(kind.from_pretrained(tmp_path)), tmp_path, dtype="f16", overwrite=True)
    assert_same(read(tmp_path), {name: one.half() for name, one in stored.items()})
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    assert kind.from_pretrained(tmp_path).dtype == torch.float16
    assert len(names_in(tmp_path)) == 5


def test_training_saves_on_four_ranks_and_resumes_on_two(tmp_path):
    def losses(ranks, folder, steps):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        words = [*torchrun, ROOT / "examples/resume_training.py", folder, f"--steps={steps}"]
        stdout = run(words, {"GLOO_SOCKET_IFNAME": "lo"}).succeeded().stdout
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", stdout)}

    whole = losses(4, tmp_path, 8)  # It saves after 5.
    assert whole[7] < 0.9 * whole[5]
    assert losses(2, tmp_path, 8) == pytest.approx({n: whole[n] for n in (5, 6, 7)}, rel=1e-4)
