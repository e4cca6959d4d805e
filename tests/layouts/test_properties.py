"""Random checkpoints, meshes, layouts, transforms, casts and options. A test's seed replays it."""

import itertools
import math
import random

import pytest

from tests.support import checkpoints, oracle
from tests.support.casts import CASTS, LEAST_UNALIGNED_STAGING, overflow_warnings, remove_nans
from tests.support.checkpoints import BITS, MIB, Tensor
from tests.support.command import devices_of, load, plan
from tests.support.oracle import CASTABLE

DTYPES = list(BITS)


def random_mesh(rng, devices, names):
    mesh = {}
    for name in names[:-1]:
        mesh[name] = rng.choice([n for n in range(1, devices + 1) if devices % n == 0])
        devices //= mesh[name]
    return mesh | {names[-1]: devices}


def random_split(rng, axes, devices, unit, size):
    """A split that deals about `size` elements in multiples of `unit`, and its stored segments."""
    granule, parts = unit * rng.choice([1, 1, 1, 2, 3, 8]), rng.choice([1, 1, 1, 2, 3])
    most = max(1, round(1.5 * size / granule / parts))
    counts = [rng.randint(1, most) for _ in range(parts)]
    manner = rng.choice([None, None, None, "even", "repeat"]) if axes else None
    if manner:
        counts = [-(-count // devices) * devices for count in counts]
    elif parts == 1 and rng.random() < 0.03:
        counts = [0]
    if manner == "repeat":
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        counts = [rng.choice([count, *divisors]) for count in counts]
    block = rng.choice([1, 1, 1, 1, 8, 128])
    split = {"axes": axes, "granule": granule * block}
    split |= ({manner: True} if manner else {}) | ({"block": block} if block > 1 else {})
    if parts > 1:
        split["segments"] = [count * granule * block for count in counts]
    return split, [count * granule for count in counts]


def random_parts(rng, split, segments, unit):
    """The sizes of the parts to concatenate: the split's segments, or others that cross them."""
    if len(segments) > 1 and rng.random() < 0.7:
        split.pop("segments", None)
        return segments
    total = sum(segments)
    split.setdefault("segments", [total * split.get("block", 1)])
    inside = range(unit, total, unit)
    cuts = sorted(rng.sample(inside, min(len(inside), rng.randint(1, 3))))
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def random_places(rng, axes, layers):
    """They take their axes out of `axes`."""
    places = []
    while axes and rng.random() < 0.2:
        at = rng.choice([[r"\1"], [r"\1"], ["-1"], ["0", "-1"]])
        count = {"of": layers + rng.randint(0, 4)} if r"\1" in at or rng.random() < 0.5 else {}
        places.append({"axis": axes.pop(), "at": at, **count})
    return places


def random_tensors(rng, name, dtype, mesh):
    """Tensors named NAME.LAYER.INDEX.PART, and a rule that is valid for them."""
    rank = rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])
    # Four elements of any type are whole bytes.
    packed = BITS[dtype] % 8 != 0
    rank = max(rank, 2) if packed else rank
    units = [4 if packed and dim == rank - 1 else 1 for dim in range(rank)]
    elements, layers = rng.choice([30, 30, 2000, 2000, 50_000, 600_000]), rng.choice([1, 1, 1, 3])
    free_axes = rng.sample(list(mesh), len(mesh))
    rule = {"match": rf"{name}\.(\d+)\.(\d+)\.(.)", "place": random_places(rng, free_axes, layers)}
    axes_by_dim = [[] for _ in range(rank)]
    for axis in free_axes:
        if rank and rng.random() < 0.8:
            rng.choice(axes_by_dim).append(axis)

    stacked = rank > (2 if packed else 0) and rng.random() < 0.2
    splits, segments = [], []
    for dim, axes in enumerate(axes_by_dim):
        size = 3 if stacked and dim == 0 else (elements / layers) ** (1 / rank)
        split, own = random_split(rng, axes, math.prod(map(mesh.get, axes)), units[dim], size)
        splits.append({"dim": rng.choice([dim, dim - rank]), **split})
        segments.append(own)
    shape = [sum(own) for own in segments]
    stacked = stacked and 0 < shape[0] <= 50
    if stacked:
        rule["stack"] = {"index": r"\2"} | rng.choice([{}, {"count": shape[0]}])
    parts, wide = {"a": shape}, [dim for dim in range(stacked, rank) if shape[dim] > units[dim]]
    if wide and rng.random() < 0.35:
        dim = rng.choice(wide)
        sizes = random_parts(rng, splits[dim], segments[dim], units[dim])
        order = rng.sample("abcd", len(sizes))
        parts = {p: [*shape[:dim], n, *shape[dim + 1 :]] for p, n in zip(order, sizes, strict=True)}
        rule["concat"] = {"dim": rng.choice([dim, dim - rank]), "part": r"\3", "order": order}
    if stacked or "concat" in rule or rng.random() < 0.2:
        rule["rename"] = rf"layer\1.{name}"
    if dtype in CASTABLE and rng.random() < 0.3:
        rule["dtype"] = rng.choice([*CASTS, "keep"])
    rule["split"] = [split for split in rng.sample(splits, rank) if split["axes"]]
    tensors = [
        Tensor(f"{name}.{layer}.{index}.{part}", dtype, tuple(own[stacked:]))
        for layer, index in itertools.product(range(layers), range(shape[0] if stacked else 1))
        for part, own in parts.items()
    ]
    return tensors, rule


def random_model(rng, seed, devices):
    """Tensors, a layout and a mesh. Any 22 seeds in a row cover all dtypes."""
    layout = rng.choice([oracle.REPLICATE, oracle.FSDP, *["rules"] * 6])
    names = ["fsdp", *rng.sample(["dp", "tp"], rng.randint(0, 2))]
    mesh = random_mesh(rng, devices, rng.sample(names, len(names)))
    others = rng.choices([*DTYPES, *[*CASTABLE] * 4], k=rng.randint(0, 12))
    tensors, rules = [], []
    for i, dtype in enumerate([DTYPES[seed % len(DTYPES)], *others]):
        own, rule = random_tensors(rng, f"t{i}", dtype, mesh)
        tensors += own
        if i > 0 and rng.random() < 0.1:
            rules.append({"match": rule["match"], "skip": True})
        elif i == 0 or rng.random() < 0.9:
            rules.append(rule)
    rng.shuffle(tensors)
    return tensors, rules if layout == "rules" else layout, mesh


def check_random_load(seed, ranks, folder, stand_in, strategy="auto"):
    rng = random.Random(seed)
    kind, per_host = rng.choice(["cpu", "cuda"]), rng.choice([1, 2, 4] if ranks else [1, 4, 6, 8])
    hosts = ranks or 1
    tensors, layout, mesh = random_model(rng, seed, hosts * per_host)
    files, misalignment = rng.randint(1, min(3, len(tensors))), rng.choice([0, 0, 0, 1, 4, 7])
    cast = rng.choice([None, None, *CASTS])
    aligned = misalignment % 4 == 0 and rng.random() < 0.5
    if aligned:
        tensors.sort(key=lambda tensor: -BITS[tensor.dtype])
    model = checkpoints.write_folder(folder / "model", tensors, files, seed, misalignment)
    remove_nans(model)
    staging = rng.choice([4096, 20_000, 65536, MIB, 512 * MIB])
    casts = cast or (isinstance(layout, list) and any("dtype" in rule for rule in layout))
    if casts and not aligned:
        staging = max(staging, LEAST_UNALIGNED_STAGING)
    largest_buffer = rng.choice([2, 4, 1024]) * MIB
    named = layout if isinstance(layout, str) else checkpoints.write_layout(folder, layout)
    flags = [
        oracle.mesh_flag(mesh),
        f"--layout={named}",
        f"--strategy={strategy}",
        f"--staging-bytes={staging}",
        f"--max-buffer-bytes={largest_buffer}",
        *([f"--dtype={cast}"] if cast else []),
    ]
    cold = [path for path in checkpoints.files_of(model) if rng.random() < 0.5]
    checkpoints.make_cached(model)
    for path in cold:
        checkpoints.make_cold(path)

    devices, env = f"{per_host}x{kind}", stand_in.env(devices=hosts * per_host)
    whole = oracle.whole_tensors(model, layout, cast)
    if any(tensor.overflowed for tensor in whole.values()):
        load(model, *flags, devices=devices, ranks=ranks, env=env).refused("--allow-overflow")
        if kind == "cuda":
            stand_in.assert_used_correctly()
            stand_in.clear_log()
        flags.append("--allow-overflow")
    report = load(model, *flags, devices=devices, ranks=ranks, env=env).report()

    expected = oracle.shards_of(whole, mesh)
    assert oracle.reported_shards(report) == expected
    assert len(overflow_warnings(report)) == any(tensor.overflowed for tensor in whole.values())
    if kind == "cuda":
        stand_in.assert_used_correctly()
        others = stand_in.calls("cuMemCreate") - sum(len(d["buffers"]) for d in devices_of(report))
        assert others >= 0 if casts else others == 0  # A kernel casts from scratch memory.
    for number, device in enumerate(devices_of(report)):
        held = [shard for (_, owner), shard in expected.items() if owner == number]
        weights = sum(math.prod(shape) * BITS[dtype] // 8 for dtype, shape, _ in held)
        buffers = [int(size) for size in device["buffers"]]
        assert device["global_device"] == number
        assert weights == int(device["weight_bytes"]) <= int(device["bytes"]) == sum(buffers)
        assert max(buffers, default=0) <= largest_buffer

    planned = plan(model, *flags, hosts=hosts, devices=devices).report()
    sizes = [
        [(device["bytes"], device["buffers"], device["weight_bytes"]) for device in devices_of(r)]
        for r in (planned, report)
    ]
    assert sizes[0] == sizes[1]
    assert planned["strategy"] == report["strategy"] == strategy.replace("auto", "local")
    for promised, host in zip(planned["hosts"], report["hosts"], strict=True):
        assert int(promised["staging_bytes"]) == int(host["staging_bytes"]) <= staging
        if not cold and report["reassigned_blocks"] == "0":
            for field in "storage_bytes", "sent_bytes", "received_bytes":
                assert promised[field] == host[field]


@pytest.mark.parametrize("seed", range(132))
def test_one_worker(seed, tmp_path, stand_in):
    check_random_load(seed, None, tmp_path, stand_in)


@pytest.mark.parametrize("seed", range(1000, 1022))
def test_under_mpirun(seed, tmp_path, stand_in):
    check_random_load(seed, [2, 3, 4, 2, 3, 1][seed % 6], tmp_path, stand_in)


@pytest.mark.parametrize("seed", range(2000, 2022))
@pytest.mark.slow
def test_exchanged_under_mpirun(seed, tmp_path, stand_in):
    check_random_load(seed, [2, 3, 4][seed % 3], tmp_path, stand_in, "exchange")


def random_reloads(seed, cluster, folder):
    """Loads a model onto two workers, and then in another way onto two more. Returns the report."""
    rng = random.Random(seed)
    tensors, layout, mesh = random_model(rng, seed, 4)
    model = checkpoints.write_folder(folder / f"{seed}", tensors, 1, seed, rng.choice([0, 1, 2]))
    remove_nans(model)
    layouts = [layout, layout, oracle.FSDP]
    if isinstance(layout, list):
        layouts += [
            [{k: v for k, v in rule.items() if k not in dropped} for rule in layout]
            for dropped in [("split", "place"), ("dtype",)]
        ]
    cast = rng.choice([None, *CASTS])
    for name, workers in ("old", "node0,node1"), ("new", "node2,node3"):
        own, dtype = rng.choice(layouts), rng.choice([cast, cast, cast, None, *CASTS])
        named = own if isinstance(own, str) else checkpoints.write_layout(folder, own)
        flags = [f"--name={name}", f"--workers={workers}", oracle.mesh_flag(mesh)]
        flags += [f"--layout={named}", f"--staging-bytes={rng.choice(['32K', '1M', '256M'])}"]
        flags += [f"--dtype={dtype}"] if dtype else []
        flags.append("--allow-overflow")
        report = cluster.cli("load", model, "--digest", "--json", *flags).report()
        assert oracle.reported_shards(report) == oracle.expected_shards(model, own, mesh, dtype), (
            seed
        )
    for name in "old", "new":
        cluster.api.unload(name)
    cluster.assert_all_freed()
    return report


@pytest.mark.slow
def test_lent_by_resident_weights(cluster, tmp_path):
    cluster.add_workers(4, devices="2xcpu")
    reports = [random_reloads(seed, cluster, tmp_path) for seed in range(3000, 3012)]
    assert sum(bool(report["lenders"]) for report in reports) >= 6
