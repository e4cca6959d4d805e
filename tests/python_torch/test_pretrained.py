"""from_pretrained, and load_into on models of transformers, against the libraries' own loads."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.published import MINILM, download
from tests.support.torch_ranks import Ranks
from weightlift.torch import from_pretrained, load_into

pytestmark = pytest.mark.slow

TOKENS = torch.arange(3, 19)[None]


@pytest.fixture(scope="module")
def library():
    """Imported late, since it would slow down every collection of tests."""
    import transformers

    return transformers


def saved(model_type, folder, **fields):
    from tests.sweeps import tiny_models

    return tiny_models.save(model_type, folder, torch.float32, **fields)


def assert_same(ours, theirs):
    from tests.sweeps.tiny_models import differing, tensors_of

    assert type(ours) is type(theirs)
    assert differing(tensors_of(ours), tensors_of(theirs)) == []


def empty(kind, folder):
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder))


@pytest.mark.parametrize("where", ["folder", "subfolder", "s3"])
def test_an_auto_class_with_options(library, tmp_path, request, where):
    folder = tmp_path / "inner"
    saved("qwen3_moe", folder)
    library.GenerationConfig(do_sample=True, top_k=7).save_pretrained(folder)
    path, options = (tmp_path, {"subfolder": "inner"}) if where == "subfolder" else (folder, {})
    if where == "s3":
        path = request.getfixturevalue("own_s3").upload(folder)
    auto, reports = library.AutoModelForCausalLM, []
    given = {"dtype": torch.bfloat16, "rms_norm_eps": 0.5, "attn_implementation": "eager"}
    ours = from_pretrained(auto, path, report=reports.append, **given, **options)
    theirs = auto.from_pretrained(folder, **given)
    assert_same(ours, theirs)
    assert (ours.training, ours.generation_config.top_k, ours.config.rms_norm_eps) == (
        False,
        7,
        0.5,
    )
    assert ours.config._attn_implementation == "eager"
    assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert reports[0]["reasons"] == {}


@pytest.mark.parametrize("path", [MINILM, f"hf://{MINILM}"])
def test_a_hub_id_or_address_with_a_new_head(library, path):
    auto, folder = library.AutoModelForSequenceClassification, download(MINILM)
    torch.manual_seed(0)
    ours = from_pretrained(auto, path, num_labels=5)
    torch.manual_seed(0)
    assert_same(ours, auto.from_pretrained(folder, num_labels=5))
    ours(TOKENS, labels=torch.tensor([1])).loss.backward()
    assert all(one.grad is not None for one in ours.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_of_diffusers(tmp_path, dtype):
    import diffusers

    kind = diffusers.UNet2DModel
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    kind(block_out_channels=[32], **blocks).save_pretrained(tmp_path / "unet")
    theirs = kind.from_pretrained(tmp_path, subfolder="unet", torch_dtype=dtype)
    for cls in kind, diffusers.AutoModel:
        assert_same(from_pretrained(cls, tmp_path, subfolder="unet", torch_dtype=dtype), theirs)
    with pytest.raises(TypeError, match="each part of a pipeline"):
        from_pretrained(diffusers.DDPMPipeline, tmp_path / "unet")


def test_a_quantised_checkpoint_is_read_as_real_tensors(tmp_path):
    from tests.sweeps.quantised import quantise

    kind, reports = saved("llama", tmp_path), []
    quantise(tmp_path, "fp8-blocks")
    assert_same(
        from_pretrained(kind, tmp_path, report=reports.append), kind.from_pretrained(tmp_path)
    )
    assert reports[0]["direct_bytes"] == 0


def test_a_hook_that_needs_values_is_refused_on_such_a_model(tmp_path):
    model = saved("llama", tmp_path).from_pretrained(tmp_path)
    model.model.norm.register_load_state_dict_pre_hook(
        lambda _, state, at, *__: state[f"{at}weight"].mul_(2)
    )
    with pytest.raises(RuntimeError, match=r'"model.norm".*a model of transformers'):
        load_into(model, tmp_path)


def test_computed_buffers_are_filled_after_to_empty(tmp_path):
    kind = saved("llama", tmp_path)
    model = empty(kind, tmp_path).to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(-1)
    assert load_into(model, tmp_path) == ([], [])
    assert_same(model, kind.from_pretrained(tmp_path))


def test_what_transformers_would_report_fails_a_strict_load(tmp_path):
    kind = saved("llama", tmp_path / "whole")
    state = kind.from_pretrained(tmp_path / "whole").state_dict()
    del state["model.norm.weight"]
    save_file(state | {"surplus": torch.ones(1)}, tmp_path / "model.safetensors")
    model = empty(kind, tmp_path / "whole")
    with pytest.raises(
        RuntimeError, match=r'(?s)Missing.*"model.norm.weight".*Unexpected.*"surplus"'
    ):
        load_into(model, tmp_path)
    assert all(one.is_meta for one in model.parameters())
    assert load_into(model, tmp_path, strict=False) == (["model.norm.weight"], ["surplus"])
    assert model.model.norm.weight.eq(1).all()


def test_a_config_of_other_sizes_is_refused_by_key(tmp_path):
    kind = saved("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 400}))
    with pytest.raises(
        RuntimeError, match=r"embed_tokens.weight.*it is \[400, 256\], but stored as"
    ):
        load_into(empty(kind, tmp_path), tmp_path)


def test_a_model_with_modules_of_the_callers_own(library, tmp_path):
    class WithValueHead(library.LlamaModel):
        def __init__(self, config, values):
            super().__init__(config)
            self.value = torch.nn.Linear(config.hidden_size, values)

    config = saved("llama", tmp_path / "base").config_class.from_pretrained(tmp_path / "base")

    def patched():
        model = library.LlamaModel(config)
        model.norm = torch.nn.Linear(3, 3)
        model.value = torch.nn.Linear(3, 1)
        return model

    for make in patched, lambda: WithValueHead(config, 2):
        save_file(make().state_dict(), tmp_path / "f")
        model = make()
        assert load_into(model, tmp_path / "f") == ([], [])
        torch.testing.assert_close(model.state_dict(), load_file(tmp_path / "f"), rtol=0, atol=0)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def start_and_step(folder, parallelism):
    from transformers import Qwen3MoeForCausalLM

    model, reference = (
        empty(Qwen3MoeForCausalLM, folder),
        Qwen3MoeForCausalLM.from_pretrained(folder),
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if parallelism == "fsdp":
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    else:
        plan = {f"model.layers.*.self_attn.{part}_proj": ColwiseParallel() for part in "qkv"}
        parallelize_module(
            model, mesh, plan | {"model.layers.*.self_attn.o_proj": RowwiseParallel()}
        )
    report = load_into(model, folder, dist.group.WORLD, strategy="exchange").report
    state = {key: whole(value) for key, value in model.state_dict().items()}
    torch.testing.assert_close(state, reference.state_dict(), rtol=0, atol=0)
    losses = []
    for one in (model, reference) if parallelism == "fsdp" else ():
        one(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(one.parameters(), lr=1e-3).step()
        losses.append(one(TOKENS, labels=TOKENS).loss.item())
    assert losses[:1] == pytest.approx(losses[1:], rel=1e-3)
    read = sum(int(host["storage_bytes"]) for host in report["hosts"])
    return read / sum(one.nbytes for one in reference.parameters())


def load_by_the_librarys_own_plan(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    def options():
        return {"distributed_config": DistributedConfig(tp_size=dist.get_world_size())}

    reports = []
    ours = from_pretrained(
        AutoModelForCausalLM, folder, dist.group.WORLD, report=reports.append, **options()
    )
    theirs = AutoModelForCausalLM.from_pretrained(folder, **options())
    assert torch.equal(whole(ours(TOKENS).logits), whole(theirs(TOKENS).logits))
    own = [one.to_local() if isinstance(one, DTensor) else one for one in ours.parameters()]
    assert (reports[0]["direct_bytes"], reports[0]["reasons"]) == (sum(t.nbytes for t in own), {})
    assert reports[0]["direct_bytes"] < sum(one.nbytes for one in ours.parameters())


def test_a_mixture_of_experts_on_two_ranks(tmp_path, tmp_path_factory):
    saved("qwen3_moe", tmp_path)
    with Ranks(2, tmp_path_factory, ["transformers.models.qwen3_moe.modeling_qwen3_moe"]) as ranks:
        for parallelism in "fsdp", "tp":
            assert all(
                1 <= times < 1.02 for times in ranks.run(start_and_step, tmp_path, parallelism)
            )
        ranks.run(load_by_the_librarys_own_plan, tmp_path)
