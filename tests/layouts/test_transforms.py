"""Rules that rename, concatenate, stack and place, against torch's own cat, stack and chunk."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.casts import TORCH, bits_of
from tests.support.checkpoints import write_layout
from tests.support.command import load, plan, total
from tests.support.oracle import expected_shards, mesh_flag, reported_shards

HEAD = 8
QKV = {
    "match": r"(.*)\.(q|k|v)",
    "rename": r"\1.qkv",
    "concat": {"part": r"\2", "order": ["q", "k", "v"]},
}
EXPERTS = {"match": r"experts\.(\d+)\.w", "rename": "experts.w", "stack": {"index": r"\1"}}
GATE_UP = {
    "match": r"experts\.(\d+)\.(gate|up)",
    "rename": "experts.gate_up",
    "stack": {"index": r"\1"},
    "concat": {"dim": 1, "part": r"\2", "order": ["gate", "up"]},
}


def tensors_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def cut(dim, *axes, **options):
    return {"split": [{"dim": dim, "axes": list(axes), **options}]}


def described(shards):
    """{(name, device): tensor} in the form of `reported_shards`."""
    names = {value: key for key, value in TORCH.items()}
    return {
        key: (
            names[t.dtype],
            list(t.shape),
            hashlib.sha256(bits_of(t.contiguous()).numpy()).hexdigest(),
        )
        for key, t in shards.items()
    }


@pytest.fixture
def save(tmp_path):
    def write(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return write


@pytest.fixture
def check(save, tmp_path):
    """Both weightlift and the oracle, which the property tests rely on, must give `expected`."""

    def run(tensors, rules, mesh, expected, dtype=None):
        path, devices = save(tensors), 1 + max(device for _, device in expected)
        flags = ["--layout", write_layout(tmp_path, rules), mesh_flag(mesh)]
        flags += ["--dtype", dtype] if dtype else []
        report = load(path, *flags, devices=f"{devices}xcpu").report()
        assert reported_shards(report) == described(expected)
        assert expected_shards(path, rules, mesh, dtype) == described(expected)
        return report

    return run


def test_rename(check):
    t = tensors_of({"h.0.w": (4, 3), "h.1.w": (4, 3), "left": (2,), "right": (3,)})
    rules = [
        {"match": r"h\.(\d)\.(w)", "rename": r"\2.layer\1"},
        {"match": "left", "rename": "right"},
        {"match": "right", "rename": "left"},
    ]
    renamed = {"w.layer0": "h.0.w", "w.layer1": "h.1.w", "right": "left", "left": "right"}
    check(t, rules, {"x": 1}, {(new, 0): t[old] for new, old in renamed.items()})


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_concat_gives_each_shard_its_own_heads(check, dim, dtype):
    rows = tensors_of({"a.q": (8 * HEAD, 5, 3), "a.k": (2 * HEAD, 5, 3), "a.v": (2 * HEAD, 5, 3)})
    t = {name: tensor.movedim(0, dim).contiguous() for name, tensor in rows.items()}
    rule = (
        QKV | {"concat": QKV["concat"] | {"dim": dim}} | cut(dim, "tp", granule=HEAD, repeat=True)
    )
    q, k, v = t["a.q"].chunk(4, dim), t["a.k"].chunk(2, dim), t["a.v"].chunk(2, dim)
    result = torch.bfloat16 if dtype else torch.float32
    expected = {
        ("a.qkv", i): torch.cat([q[i], k[i // 2], v[i // 2]], dim).to(result) for i in range(4)
    }
    assert check(t, [rule], {"tp": 4}, expected, dtype)["tensors"] == "1"


def test_concat_along_one_dimension_and_split_along_another(check):
    t = tensors_of({"a.v": (1, 6), "a.q": (5, 6), "a.k": (2, 6)})
    shards = torch.cat([t["a.q"], t["a.k"], t["a.v"]]).chunk(2, 1)
    check(t, [QKV | cut(1, "tp")], {"tp": 2}, {("a.qkv", i): shards[i] for i in range(2)})


def test_stack_orders_by_number_and_not_by_name(check):
    t = tensors_of({f"experts.{i}.w": (3, 4) for i in range(12)})
    shards = torch.stack(list(t.values())).chunk(3)
    check(t, [EXPERTS | cut(0, "ep")], {"ep": 3}, {("experts.w", i): shards[i] for i in range(3)})


def test_stack_and_concat_at_once(check):
    t = tensors_of({f"experts.{i}.{part}": (6, 5) for i in range(4) for part in ("gate", "up")})
    gate, up = (torch.stack([t[f"experts.{i}.{p}"] for i in range(4)]) for p in ("gate", "up"))
    rule = GATE_UP | {"split": [{"dim": 0, "axes": ["ep"]}, {"dim": 1, "axes": ["tp"]}]}
    expected = {
        ("experts.gate_up", 2 * ep + tp): torch.cat(
            [part.chunk(2)[ep].chunk(2, 1)[tp] for part in (gate, up)], 1
        ).half()
        for ep in range(2)
        for tp in range(2)
    }
    check(t, [rule], {"ep": 2, "tp": 2}, expected, "f16")


def test_place_deals_layers_in_runs(check):
    t = tensors_of(dict.fromkeys(["embed", "head", *(f"h.{i}" for i in range(5))], (4, 2)))
    rules = [
        {"match": r"h\.(\d)", "place": [{"axis": "pp", "at": [r"\1"], "of": 5}], **cut(0, "tp")},
        {"match": "embed", "place": [{"axis": "pp", "at": ["0", "-1"]}]},
        {"match": "head", "place": [{"axis": "pp", "at": ["-1"]}, {"axis": "tp", "at": ["1"]}]},
    ]
    expected = {
        (f"h.{i}", i // 2 * 2 + tp): t[f"h.{i}"].chunk(2)[tp] for i in range(5) for tp in (0, 1)
    }
    expected |= {("embed", device): t["embed"] for device in (0, 1, 4, 5)}
    check(t, rules, {"pp": 3, "tp": 2}, expected | {("head", 5): t["head"]})


@pytest.mark.parametrize("strategy", ["local", "exchange"])
@pytest.mark.parametrize(
    "rule",
    [
        EXPERTS | cut(0, "ep"),
        {"match": EXPERTS["match"], "place": [{"axis": "ep", "at": [r"\1"], "of": 4}]},
    ],
)
def test_a_host_reads_only_its_own_experts(save, tmp_path, rule, strategy):
    path = save(tensors_of({f"experts.{i}.w": (256, 256) for i in range(4)}))
    flags = ["--layout", write_layout(tmp_path, [rule]), "--mesh=ep=2", "--strategy", strategy]
    report = load(path, *flags, ranks=2).report()
    assert reported_shards(report) == expected_shards(path, [rule], {"ep": 2})
    planned = plan(path, *flags, hosts=2).report()
    assert total(planned, "storage_bytes") == int(planned["checkpoint_bytes"])
    if strategy == "local":
        assert [host["storage_bytes"] for host in report["hosts"]] == [str(512 << 10)] * 2


@pytest.mark.parametrize(("ranks", "strategy"), [(None, "local"), (2, "exchange")])
def test_tensors_that_torch_saved_in_pieces(tmp_path, ranks, strategy):
    t = tensors_of({f"experts.{i}.{part}": (10, 7) for i in range(3) for part in ("gate", "up")})
    (tmp_path / "save").mkdir()
    for rank in range(2):
        # The gates are saved by rows and the ups by columns.
        dims = {name: int(name.endswith("up")) for name in t}
        pieces = {
            name: t[name].tensor_split([3], dim)[rank].contiguous() for name, dim in dims.items()
        }
        info = {
            name: {"saved_offsets": [3 * rank * (dim == d) for d in (0, 1)]}
            for name, dim in dims.items()
        }
        path = tmp_path / f"save/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(pieces, path, {"DCP_SHARDING_INFO": json.dumps(info)})
    layout = write_layout(tmp_path, [GATE_UP | cut(1, "tp")])
    flags = ["--layout", layout, "--dtype=bf16", "--strategy", strategy, "--files=2"]
    report = load(
        tmp_path / "save", *flags, devices="cpu" if ranks else "2xcpu", ranks=ranks
    ).report()
    parts = [torch.stack([t[f"experts.{i}.{p}"] for i in range(3)]) for p in ("gate", "up")]
    expected = {
        ("experts.gate_up", tp): torch.cat([part.chunk(2, 1)[tp] for part in parts], 1).bfloat16()
        for tp in range(2)
    }
    assert reported_shards(report) == described(expected)


def ones(*names, shape=(4, 2), dtype=torch.float32):
    return {name: torch.ones(shape, dtype=dtype) for name in names}


TWO_EXPERTS = ones("experts.0.w", "experts.1.w")
REFUSALS = {
    "missing_part": (ones("a.q", "a.v"), [QKV], ["a.qkv", "'k'"]),
    "unlisted_part": (
        ones("a.q", "a.k", "a.v"),
        [QKV | {"concat": {"part": r"\2", "order": ["q", "k"]}}],
        ["a.v"],
    ),
    "parts_of_other_shapes": (ones("a.q", "a.k") | ones("a.v", shape=(4, 3)), [QKV], ["a.v"]),
    "parts_of_other_ranks": (ones("a.q", "a.k") | ones("a.v", shape=(4,)), [QKV], ["a.v"]),
    "parts_of_other_types": (
        ones("a.q", "a.k") | ones("a.v", dtype=torch.int32),
        [QKV],
        ["a.v", "I32"],
    ),
    "no_such_dimension": (
        ones("a.q", "a.k", "a.v"),
        [QKV | {"concat": QKV["concat"] | {"dim": 2}}],
        ["dim"],
    ),
    "missing_index": (ones("experts.0.w", "experts.2.w"), [EXPERTS], ["experts.w", "1"]),
    "missing_last_index": (
        TWO_EXPERTS,
        [EXPERTS | {"stack": {"index": r"\1", "count": 3}}],
        ["experts.w"],
    ),
    "index_past_the_count": (
        TWO_EXPERTS,
        [EXPERTS | {"stack": {"index": r"\1", "count": 1}}],
        ["experts."],
    ),
    "index_twice": (ones("experts.0.w", "experts.00.w"), [EXPERTS], ["experts.00.w"]),
    "index_is_no_number": (
        ones("a.q"),
        [{"match": r"a\.(q)", "rename": "b", "stack": {"index": r"\1"}}],
        ["a.q"],
    ),
    "huge_index": (ones("experts.0.w", f"experts.{10**15}.w"), [EXPERTS], ["experts."]),
    "layers_of_other_shapes": (
        ones("experts.0.w") | ones("experts.1.w", shape=(2, 4)),
        [EXPERTS],
        ["experts.1.w"],
    ),
    "one_expert_lacks_a_part": (
        ones("experts.0.gate", "experts.0.up", "experts.1.gate"),
        [GATE_UP],
        ["experts.gate_up"],
    ),
    "renamed_alike": (ones("a", "b"), [{"match": "a|b", "rename": "same"}], ["same"]),
    "renamed_like_a_stored_one": (ones("a", "same"), [{"match": "a", "rename": "same"}], ["same"]),
    "joined_like_a_stored_one": (TWO_EXPERTS | ones("experts.w"), [EXPERTS], ["experts.w"]),
    "joined_by_two_rules": (
        ones("experts.0.w", "b.1"),
        [EXPERTS, EXPERTS | {"match": r"b\.(1)"}],
        ["experts.w"],
    ),
    "no_such_group": (ones("a"), [{"match": "(a)", "rename": r"\2"}], ["2"]),
    "placed_past_the_end": (
        TWO_EXPERTS,
        [{"match": EXPERTS["match"], "place": [{"axis": "x", "at": [r"\1"], "of": 1}]}],
        ["experts.1.w"],
    ),
    "placed_on_no_such_axis": (
        ones("a"),
        [{"match": "a", "place": [{"axis": "pp", "at": ["0"]}]}],
        ["pp"],
    ),
    "parts_placed_apart": (
        TWO_EXPERTS,
        [EXPERTS | {"place": [{"axis": "x", "at": [r"\1"]}]}],
        ["experts."],
    ),
    "heads_that_cannot_be_repeated": (
        ones("a", shape=(3,)),
        [{"match": "a", **cut(0, "x", repeat=True)}],
        ["'a'"],
    ),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_refused_by_plan_and_load_alike(save, tmp_path, kind):
    tensors, rules, mentions = REFUSALS[kind]
    path, flags = save(tensors), ["--layout", write_layout(tmp_path, rules), "--mesh=x=4"]
    error = load(path, *flags, devices="4xcpu").refused(*mentions)
    assert plan(path, *flags, devices="4xcpu").refused() == error
