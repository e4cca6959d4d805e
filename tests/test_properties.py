"""Random checkpoints, meshes, layouts and options. A test's seed replays it."""

import math
import random

import pytest

from tests.support import checkpoints, oracle
from tests.support.checkpoints import BITS, MIB, Tensor
from tests.support.command import devices_of, load, plan

DTYPES = list(BITS)


def random_mesh(rng, devices, names):
    mesh = {}
    for name in names[:-1]:
        mesh[name] = rng.choice([n for n in range(1, devices + 1) if devices % n == 0])
        devices //= mesh[name]
    return mesh | {names[-1]: devices}


def random_tensor(rng, name, dtype, mesh):
    """A tensor, and splits that are valid for it."""
    rank = rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])
    # Four elements of any type are whole bytes.
    packed = BITS[dtype] % 8 != 0
    rank = max(rank, 2) if packed else rank
    elements = rng.choice([30, 30, 2000, 2000, 50_000, 600_000])
    axes_by_dim = [[] for _ in range(rank)]
    for axis in rng.sample(list(mesh), len(mesh)):
        if rank and rng.random() < 0.8:
            rng.choice(axes_by_dim).append(axis)

    shape, splits = [], []
    for dim, axes in enumerate(axes_by_dim):
        granule = rng.choice([1, 1, 1, 2, 3, 8]) * (4 if packed and dim == rank - 1 else 1)
        parts = rng.choice([1, 1, 1, 2, 3])
        most = max(1, round(1.5 * elements ** (1 / rank) / granule / parts))
        segments = [granule * rng.randint(1, most) for _ in range(parts)]
        if parts == 1 and rng.random() < 0.03:
            segments = [0]
        shape.append(sum(segments))
        if axes:
            splits.append({"dim": rng.choice([dim, dim - rank]), "axes": axes, "granule": granule})
            if parts > 1:
                splits[-1]["segments"] = segments
    rng.shuffle(splits)
    return Tensor(name, dtype, tuple(shape)), splits


def random_model(rng, seed, devices):
    """Tensors, a layout and a mesh. Any 22 seeds in a row cover all dtypes."""
    layout = rng.choice([oracle.REPLICATE, oracle.FSDP, *["rules"] * 6])
    names = ["fsdp", *rng.sample(["dp", "tp"], rng.randint(0, 2))]
    mesh = random_mesh(rng, devices, rng.sample(names, len(names)))
    dtypes = [DTYPES[seed % len(DTYPES)], *rng.choices(DTYPES, k=rng.randint(0, 14))]
    tensors, rules = [], []
    for i, dtype in enumerate(dtypes):
        tensor, splits = random_tensor(rng, f"t{i}", dtype, mesh)
        tensors.append(tensor)
        if i > 0 and rng.random() < 0.1:
            rules.append({"match": tensor.name, "skip": True})
        elif i == 0 or rng.random() < 0.9:
            rules.append({"match": tensor.name, "split": splits})
    return tensors, rules if layout == "rules" else layout, mesh


def check_random_load(seed, ranks, folder, stand_in, strategy="auto"):
    rng = random.Random(seed)
    kind, per_host = rng.choice(["cpu", "cuda"]), rng.choice([1, 2, 4] if ranks else [1, 4, 6, 8])
    hosts = ranks or 1
    tensors, layout, mesh = random_model(rng, seed, hosts * per_host)
    files, misalignment = rng.randint(1, min(3, len(tensors))), rng.choice([0, 0, 0, 1, 4, 7])
    model = checkpoints.write_folder(folder / "model", tensors, files, seed, misalignment)
    staging = rng.choice([4096, 20_000, 65536, MIB, 512 * MIB])
    largest_buffer = rng.choice([2, 4, 1024]) * MIB
    named = layout if isinstance(layout, str) else checkpoints.write_layout(folder, layout)
    flags = [
        oracle.mesh_flag(mesh),
        f"--layout={named}",
        f"--strategy={strategy}",
        f"--staging-bytes={staging}",
        f"--max-buffer-bytes={largest_buffer}",
    ]
    cold = [path for path in checkpoints.files_of(model) if rng.random() < 0.5]
    checkpoints.make_cached(model)
    for path in cold:
        checkpoints.make_cold(path)

    devices, env = f"{per_host}x{kind}", stand_in.env(devices=hosts * per_host)
    report = load(model, *flags, devices=devices, ranks=ranks, env=env).report()

    expected = oracle.expected_shards(model, layout, mesh)
    assert oracle.reported_shards(report) == expected
    if kind == "cuda":
        stand_in.assert_used_correctly()
        assert stand_in.calls("cuMemCreate") == sum(len(d["buffers"]) for d in devices_of(report))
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
def test_exchanged_under_mpirun(seed, tmp_path, stand_in):
    check_random_load(seed, [2, 3, 4][seed % 3], tmp_path, stand_in, "exchange")
