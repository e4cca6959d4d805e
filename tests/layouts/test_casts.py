"""--dtype and a rule's dtype, against torch, by every way that bytes take to a device."""

import hashlib

import pytest
import torch

import weightlift
from tests.support import checkpoints, command
from tests.support.casts import (
    CASTS,
    TORCH,
    assert_cast,
    bits_of,
    hard_values,
    overflow_warnings,
    remove_nans,
    write_values,
)
from tests.support.checkpoints import Tensor, split, write_file, write_folder, write_layout
from tests.support.command import devices_of, plan, total
from tests.support.oracle import FSDP, REPLICATE, assert_shards, mesh_flag, reported_shards
from tests.support.python_package import bytes_of

EXCHANGE = ["--strategy", "exchange"]
# Odd sizes, so that every type starts at odd offsets and its elements lie across blocks.
MIXED = [
    Tensor("flag", "U8", (3,)),
    Tensor("wide", "F32", (301, 259)),
    Tensor("half", "F16", (130, 515)),
    Tensor("mask", "BOOL", (2,)),
    Tensor("brain", "BF16", (7, 33, 301)),
    Tensor("scalar", "F32", ()),
    Tensor("empty", "F32", (0, 4)),
]
STRIDED = [
    split("wide", 1, "tp", segments=[3, 256]),
    split("half", 0, "tp"),
    split("brain", -1, "tp"),
]


@pytest.fixture(scope="module")
def values():
    return hard_values()


@pytest.fixture
def mixed(tmp_path):
    return remove_nans(write_file(tmp_path / "mixed.safetensors", MIXED))


@pytest.fixture
def wide(tmp_path):
    """8 MiB of F32."""
    tensors = [Tensor(name, "F32", (1024, 1024)) for name in ("q", "k")]
    return remove_nans(write_folder(tmp_path / "wide", tensors, files=2))


def load(*args, **how):
    """Random bits overflow."""
    return command.load(*args, "--allow-overflow", **how)


def types_of(report):
    return {shard["name"]: shard["dtype"] for shard in report["shards"]}


def assert_as_planned(report, planned):
    for field in "bytes", "weight_bytes":
        assert [d[field] for d in devices_of(report)] == [d[field] for d in devices_of(planned)]
    if report["reassigned_blocks"] == "0":
        for field in "storage_bytes", "sent_bytes", "received_bytes":
            assert [h[field] for h in report["hosts"]] == [h[field] for h in planned["hosts"]]


@pytest.mark.parametrize("devices", ["cpu", "1xcuda"])
@pytest.mark.parametrize("dtype", CASTS)
def test_every_number_is_cast_as_torch_does(values, tmp_path, stand_in, dtype, devices):
    numbers = {name: tensor[~tensor.isnan()] for name, tensor in values.items()}
    path = write_values(tmp_path / "f", numbers)
    report = load(path, "--dtype", dtype, devices=devices, env=stand_in.env()).report()
    for name, tensor in numbers.items():
        digest = hashlib.sha256(bits_of(tensor.to(TORCH[dtype.upper()])).numpy()).hexdigest()
        assert reported_shards(report)[name, 0] == (dtype.upper(), [len(tensor)], digest), name


def test_nan_stays_nan_in_resident_weights(values, cluster, tmp_path):
    path = write_values(tmp_path / "f", values, misalignment=1)
    workers = cluster.add_workers(2)
    for dtype in CASTS:
        flags = ["--hosts=2", "--name", dtype, "--dtype", dtype, "--allow-overflow", *EXCHANGE]
        cluster.cli("load", path, *flags).succeeded()
        for worker in workers:
            with weightlift.attach(dtype, socket=worker.socket) as weights:
                for name, tensor in values.items():
                    assert weights[name].dtype == TORCH[dtype.upper()]
                    assert_cast(bytes_of(weights[name]), tensor, weights[name].dtype)


@pytest.mark.parametrize("prepare", [checkpoints.make_cached, checkpoints.make_cold])
@pytest.mark.parametrize("devices", ["3xcpu", "3xcuda"])
@pytest.mark.parametrize("dtype", CASTS)
def test_strided_elements_that_lie_across_blocks(
    mixed, tmp_path, stand_in, dtype, devices, prepare
):
    prepare(mixed)
    flags = ["--dtype", dtype, "--staging-bytes=32K", "--layout", write_layout(tmp_path, STRIDED)]
    report = load(mixed, *flags, devices=devices, env=stand_in.env()).report()
    assert_shards(report, mixed, STRIDED, {"tp": 3}, dtype)
    if "cuda" in devices:
        stand_in.assert_used_correctly()


def test_only_an_unaligned_cast_needs_more_than_the_least_staging(mixed, wide):
    flags = ["--dtype=bf16", "--staging-bytes=4K"]
    assert load(mixed, *flags).refused("staging") == plan(mixed, *flags).refused()
    assert_shards(load(wide, *flags).report(), wide, dtype="bf16")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["mpi", "grpc", "shared memory"])
@pytest.mark.parametrize("dtype", CASTS)
def test_exchanged(cluster, mixed, tmp_path, transport, dtype):
    flags = ["--dtype", dtype, "--staging-bytes=32K", "--layout", write_layout(tmp_path, STRIDED)]
    flags += [*EXCHANGE, "--mesh=tp=3,dp=2", "--allow-overflow"]
    if transport == "mpi":
        report = load(mixed, *flags, devices="2xcpu", ranks=3).report()
    else:
        add = cluster.add_relayed_worker if transport == "grpc" else cluster.add_worker
        for i in range(3):
            add(f"node{i}", devices="2xcpu")
        report = cluster.cli("load", mixed, "--hosts=3", "--digest", "--json", *flags).report()
    assert_shards(report, mixed, STRIDED, {"tp": 3, "dp": 2}, dtype)
    assert total(report, "sent_bytes") > 0
    assert_as_planned(report, plan(mixed, *flags, hosts=3, devices="2xcpu").report())


@pytest.mark.parametrize(("stored", "dtype"), [("F32", "bf16"), ("BF16", "f32"), ("F16", "bf16")])
def test_the_narrower_form_is_sent(tmp_path, stored, dtype):
    path = remove_nans(write_file(tmp_path / "f", [Tensor("w", stored, (1024, 1024))]))
    checkpoints.make_cached(path)
    report = load(path, "--dtype", dtype, *EXCHANGE, ranks=2).report()
    assert_shards(report, path, mesh={"replicate": 2}, dtype=dtype)
    planned = plan(path, "--dtype", dtype, *EXCHANGE, hosts=2).report()
    assert total(planned, "sent_bytes") == total(report, "received_bytes") == 2 << 20
    assert_as_planned(report, planned)


JOINED = [
    {
        "match": "(q|k)",
        "rename": "qk",
        "concat": {"part": r"\1", "order": ["q", "k"]},
        "split": [{"dim": 0, "axes": ["tp"]}],
    }
]
COLUMNS = [split(".*", 1, "tp")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "overflows", "lends"),
    [
        ((FSDP, None), (COLUMNS, "bf16"), True, True),
        ((COLUMNS, "bf16"), (FSDP, "bf16"), False, True),
        ((JOINED, "f16"), (JOINED, "f16"), False, True),
        ((JOINED, "f16"), (JOINED, "f16"), True, False),
        ((JOINED, None), (JOINED, "bf16"), True, True),
        ((FSDP, "bf16"), (FSDP, None), False, False),
        ((FSDP, "bf16"), (FSDP, "f16"), False, False),
        ((JOINED, "bf16"), (REPLICATE, "bf16"), False, None),
        ((FSDP, None), (JOINED, None), True, None),
    ],
)
def test_resident_weights_lend_what_gives_the_same_bits(
    cluster, wide, tmp_path, old, new, overflows, lends
):
    if not overflows:
        seeded = torch.Generator().manual_seed(0)
        tame = {name: torch.randn(1024, 1024, generator=seeded) for name in ("q", "k")}
        wide = write_values(tmp_path / "tame", tame)

    def resident(name, workers, layout, dtype):
        mesh = {layout if isinstance(layout, str) else "tp": 2 * len(workers)}
        named = layout if isinstance(layout, str) else write_layout(tmp_path, layout)
        flags = ["--name", name, "--workers", ",".join(workers), "--layout", named, mesh_flag(mesh)]
        flags += ["--dtype", dtype, "--allow-overflow"] if dtype else []
        report = cluster.cli("load", wide, "--json", "--digest", *flags).report()
        assert_shards(report, wide, layout, mesh, dtype)
        return report

    cluster.add_workers(3, devices="2xcpu")
    resident("old", ["node0"], *old)
    report = resident("new", ["node1", "node2"], *new)
    if lends is not None:
        assert (total(report, "storage_bytes") == 0) == lends
    assert len(overflow_warnings(report)) == (overflows and new[1] is not None)


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "old"), [("F16", "bf16"), ("BF16", "f16"), ("BF16", "f32")])
def test_weights_cast_from_16_bits_spoil_no_later_load(cluster, tmp_path, stored, old):
    path = remove_nans(write_file(tmp_path / "f", [Tensor("w", stored, (512, 1024))]))
    cluster.add_workers(2)
    cluster.api.load("old", path, {"dtype": old, "allow_overflow": True}, workers=["node0"])
    for dtype in CASTS:
        flags = ["--name=new", "--workers=node1", "--dtype", dtype, "--digest", "--json"]
        flags.append("--allow-overflow")
        assert_shards(cluster.cli("load", path, *flags).report(), path, dtype=dtype)
        cluster.api.unload("new")


@pytest.mark.parametrize(
    ("devices", "ranks", "flags"), [("cpu", None, []), ("1xcuda", None, []), ("cpu", 2, EXCHANGE)]
)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_overflow_is_refused_or_else_warned_of_once(
    tmp_path, stand_in, source, devices, ranks, flags
):
    # Neither what was infinite or NaN already counts, nor what rounds down to the largest F16.
    tame = torch.tensor(
        [float("inf"), float("-inf"), float("nan"), 65519.0 if source == torch.float32 else 65280.0]
    )
    wild = torch.zeros(300_001)
    wild[-1] = -65536.0
    for tensors in {"tame": tame}, {"tame": tame, "wild": wild}:
        path = write_values(tmp_path / "f", {k: v.to(source) for k, v in tensors.items()})
        how = {"devices": devices, "ranks": ranks, "env": stand_in.env()}
        result = command.load(path, "--dtype=f16", *flags, **how)
        if "wild" in tensors:
            result.refused("'wild'", "infinite", "--allow-overflow")
            result = load(path, "--dtype=f16", *flags, **how)
        warnings = result.messages("warning")
        assert overflow_warnings(result.report()) == warnings
        assert ["wild" in text and "tame" not in text for text in warnings] == [True] * (
            "wild" in tensors
        )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["local", "exchange", "lent"])
def test_an_overflow_leaves_the_resident_version(cluster, tmp_path, strategy):
    good, wild = torch.ones(1 << 20), torch.ones(1 << 20)
    wild[-1] = 1e6
    paths = [write_values(tmp_path / name, {"w": w}) for name, w in [("a", good), ("b", wild)]]
    workers = cluster.add_workers(3)
    if strategy == "lent":
        cluster.api.load("source", paths[1], workers=["node2"])
    flags = ["--name=m", "--hosts=2", "--dtype=f16", "--strategy", strategy.replace("lent", "auto")]
    cluster.cli("load", paths[0], *flags).succeeded()
    cluster.cli("load", paths[1], *flags).refused("'w'", "--allow-overflow")
    for worker in workers[:2]:
        with weightlift.attach("m", socket=worker.socket, version=0) as weights:
            assert torch.equal(weights["w"], good.half())


def test_what_the_overall_flag_leaves_alone(tmp_path):
    cast = {
        "norm.weight": "F32",
        "norm.scale": "F32",
        "block.layer_scale": "F16",
        "fp8.bias": "F32",
        "gptq.bias": "F16",
    }
    kept = {
        "fp8.weight": "F8_E4M3",
        "fp8.weight_scale_inv": "F32",
        "gptq.qweight": "I32",
        "gptq.qzeros": "I32",
        "gptq.scales": "F16",
        "int8.weight": "I8",
        "int8.zero_point": "F32",
        "nf4.weight": "U8",
        "nf4.absmax": "F32",
        "attention.k_scale": "F32",
        "other.input_scale": "F32",
        "double": "F64",
        "complex": "C64",
        "step": "I64",
    }
    tensors = [Tensor(name, dtype, (4, 6)) for name, dtype in (cast | kept).items()]
    path = remove_nans(write_file(tmp_path / "f", tensors))
    report = load(path, "--dtype=bf16").report()
    assert types_of(report) == dict.fromkeys(cast, "BF16") | kept
    assert_shards(report, path, [{"match": name, "dtype": "keep"} for name in kept], dtype="bf16")

    rules = [{"match": r"gptq\.scales", "dtype": "f32"}]
    report = load(path, "--layout", write_layout(tmp_path, rules)).report()
    assert types_of(report) == cast | kept | {"gptq.scales": "F32"}


def test_a_rule_goes_before_the_overall_flag(mixed, tmp_path):
    rules = [{"match": "wide|flag", "dtype": "keep"}, {"match": "half", "dtype": "f32"}]
    report = load(mixed, "--dtype=bf16", "--layout", write_layout(tmp_path, rules)).report()
    assert [types_of(report)[name] for name in ("wide", "half", "scalar")] == ["F32", "F32", "BF16"]
    assert_shards(report, mixed, rules, dtype="bf16")


@pytest.mark.parametrize(
    ("word", "dtype"), [("BF16", "BF16"), ("bfloat16", "BF16"), ("fp16", "F16"), ("Float32", "F32")]
)
def test_other_spellings(mixed, word, dtype):
    assert_shards(load(mixed, "--dtype", word).report(), mixed, dtype=dtype)


def test_types_that_cannot_be_cast_are_refused(mixed, tmp_path):
    for word in "f64", "int8":
        assert (
            load(mixed, "--dtype", word).refused(word, "bf16")
            == plan(mixed, "--dtype", word).refused()
        )
    for rule, mentions in [
        ({"match": "flag", "dtype": "f16"}, ["flag", "U8"]),
        ({"match": "wide", "dtype": "f8"}, ["f8", "bf16"]),
    ]:
        load(mixed, "--layout", write_layout(tmp_path, [rule])).refused(*mentions)
