"""load_with gives what the same function gives on real tensors, and reads only what it needs."""

import contextlib
import copy
import io
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import weightlift
from tests.support.random_loaders import random_loader, random_state
from tests.support.torch_ranks import Ranks
from weightlift.torch import load_with

ROWS, COLUMNS = 96, 256


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("lazy") / "model.safetensors"
    generator = torch.Generator().manual_seed(0)
    save_file({name: torch.randn(ROWS, COLUMNS, generator=generator) for name in "ab"}, path)
    return path


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("lazy") / "model.safetensors"
    save_file(random_state(), path)
    return path


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory) as started:
        yield started


def real_weights(path):
    with safe_open(path, "pt") as file:
        for name in weightlift.load(path):  # Only empty tensors leave the order open.
            yield name, file.get_tensor(name).clone()


def described(value):
    if isinstance(value, list | tuple):
        return [described(one) for one in value]
    if not torch.is_tensor(value):
        return value
    strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    data = bytes(
        value.detach()
        .resolve_conj()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .numpy()
    )
    return (
        type(value),
        value.dtype,
        value.shape,
        value.requires_grad,
        value.numel() and strides,
        data,
    )


def compare(loader, path, group=None, **options):
    """The report, once the loader's result has proved the same both ways."""
    reports = []
    result = load_with(loader, path, group, report=reports.append, **options)
    same = described(result) == described(loader(real_weights(path)))
    assert same  # Pytest would take long to show the difference.
    return reports[0]


def of_two(function):
    return lambda weights: function(*dict(weights).values())


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape or (ROWS, COLUMNS), dtype=dtype)


def side_by_side(a, b):
    into = zeros(2, ROWS // 2, 2 * COLUMNS)
    for index, weight in enumerate([a, b]):
        into[:, :, index * COLUMNS : (index + 1) * COLUMNS] = weight.view(2, -1, COLUMNS)
    return into


def padded(a, b):
    into = torch.ones(ROWS + 8, COLUMNS)
    into[:ROWS].data.copy_(a)
    into[ROWS:].data.fill_(0)
    return into


def assigned(a, b):
    parameter = nn.Parameter(zeros())
    parameter.data = a.t()
    return parameter


DIRECT = {
    "columns": (lambda a, b: zeros(ROWS, 64).copy_(a.narrow(1, 64, 64)), 0.25),
    "transposed": (lambda a, b: zeros(COLUMNS, 48).copy_(a[48:].t()), 0.5),
    "cast": (lambda a, b: zeros(dtype=torch.half).copy_(a), 0.5),
    "to and contiguous": (
        lambda a, b: zeros(128, ROWS, dtype=torch.bfloat16).copy_(
            a.to(torch.bfloat16).T.contiguous()[128:]
        ),
        0.25,
    ),
    "heads regrouped": (
        lambda a, b: zeros().copy_(a.view(4, 3, 8, -1).transpose(0, 1).reshape(ROWS, -1)),
        1,
    ),
    "ragged": (lambda a, b: zeros(3 * COLUMNS).copy_(a.view(-1)[7 : 7 + 3 * COLUMNS]), 3 / ROWS),
    "other bits": (lambda a, b: zeros(dtype=torch.int32).copy_(a.view(torch.int32)), 1),
    "stacked": (lambda a, b: zeros(2, 24, COLUMNS).copy_(torch.stack([a, b])[:, 24:48]), 0.5),
    "side by side": (side_by_side, 2),
    "padded": (padded, 1),
    "overwritten": (lambda a, b: zeros().copy_(a).copy_(b), 1),
    "dropped": (
        lambda a, b: (zeros().copy_(a).shape, torch.empty_like(b, device="meta").copy_(b).shape),
        0,
    ),
    "kept": (lambda a, b: [a, nn.Parameter(torch.cat([a, b], 1)[:48].clone())], 2),
    "assigned": (assigned, 1),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", DIRECT)
def test_views_casts_and_copies_go_the_direct_way(path, case, mode):
    function, tensors = DIRECT[case]
    with mode():
        report = compare(of_two(function), path)
    assert (report["direct_bytes"], report["reasons"]) == (tensors * ROWS * COLUMNS * 4, {})


def test_another_operation_reads_just_its_view(path):
    report = compare(of_two(lambda a, b: a[:8].exp()), path)
    assert (report["direct_bytes"], report["reasons"]) == (0, {"exp": 8 * COLUMNS * 4})


def through_numpy(a, b):
    into = zeros()
    seen = into.numpy()
    into.copy_(a)
    return seen.sum(), np.asarray(b).sum()


def on_a_new_thread(a, b):
    into = zeros().copy_(a)
    with ThreadPoolExecutor() as pool:
        return pool.submit(torch.sum, into).result(), pool.submit(zeros().copy_, b).result()


def changed_through_a_view(a, b):
    before, row = zeros().copy_(a), a[3]
    a.mul_(2)
    row += 1
    return before, zeros().copy_(a), row


def saved(a, b):
    torch.save([a, zeros().copy_(b)], file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def sized_by_a_loaded_number(a, b):
    def number():
        return zeros(1, dtype=torch.int32).copy_(a.view(torch.int32)[0, :1])

    def fill_value():
        return zeros(1).copy_(a[0, :1])[0]

    return b[number() :].shape, b[: number()].shape, torch.full_like(b, fill_value=fill_value())


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            return result.mul_(2) if func is torch.Tensor.copy_ else result


NEEDING_VALUES = {
    "padded in a circle": lambda a, b: nn.functional.pad(a[None], (2, 2), mode="circular"),
    "into a subclass": lambda a, b: zeros().as_subclass(Doubling).copy_(a).clone(),
    "sized by a loaded number": sized_by_a_loaded_number,
    "read back": lambda a, b: zeros().copy_(a).sum(),
    "as a list": lambda a, b: [zeros().copy_(a).tolist(), b[0].tolist(), repr(b), f"{b[0, 0]:.3f}"],
    "scaled afterwards": lambda a, b: zeros().copy_(a).mul_(2),
    "partly overwritten": lambda a, b: (into := zeros().copy_(a), into[8:16].copy_(b[:8])),
    "rounded twice": lambda a, b: zeros().copy_(a.half()),
    "broadcast": lambda a, b: zeros().copy_(a[0]),
    "every other column": lambda a, b: zeros(ROWS, COLUMNS // 2).copy_(a[:, ::2]),
    "to integers": lambda a, b: zeros(dtype=torch.int8).copy_(a),
    "as bytes": lambda a, b: (a.view(torch.uint8)[:, 1].zero_(), a),
    "as complex": lambda a, b: torch.view_as_complex(a.view(ROWS, -1, 2)).conj().clone(),
    "indexed": lambda a, b: a[torch.tensor([3, 1])],
    "scattered": lambda a, b: zeros().copy_(a).index_put_((torch.tensor([1]),), b[:1]),
    "as an offset": lambda a, b: b[zeros(dtype=torch.int32).copy_(a.view(torch.int32))[0, 0] % 7 :],
    "into a stored one": lambda a, b: a.copy_(b),
    "reshaped in place": lambda a, b: a.t_().unsqueeze_(0),
    "as out": lambda a, b: torch.add(b, 1, out=a),
    "deep copy": lambda a, b: copy.deepcopy([a, nn.Parameter(b)]),
    "through DLPack": lambda a, b: torch.from_dlpack(a) + torch.from_dlpack(zeros().copy_(b)),
    "resized": lambda a, b: zeros().copy_(a).resize_(2 * ROWS, COLUMNS)[:ROWS],
    "through NumPy": through_numpy,
    "on a new thread": on_a_new_thread,
    "changed through a view": changed_through_a_view,
    "saved": saved,
}


@pytest.mark.parametrize("case", NEEDING_VALUES)
def test_whatever_needs_the_values_gets_them(path, case):
    assert compare(of_two(NEEDING_VALUES[case]), path)["read_bytes"] > 0


def test_an_older_thread_gets_real_tensors(path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def loader(weights):
            return [pool.submit(lambda w=w: zeros().copy_(w).sum()).result() for _, w in weights]

        report = compare(loader, path)
    assert (report["read_bytes"], report["streamed_bytes"]) == (ROWS * COLUMNS * 4,) * 2
    assert threading.getprofile() is None


def test_an_extension_that_would_find_no_memory_gets_an_error(path):
    with pytest.raises(RuntimeError, match="has no memory yet"):
        load_with(of_two(lambda a, b: torch.utils.dlpack.to_dlpack(a)), path)


@pytest.fixture(params=["extension", "older thread"])
def unseen(request):
    """Reads a tensor where no guard sees it."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield {
            "extension": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).clone(),
            "older thread": lambda t: pool.submit(t.clone).result(),
        }[request.param]


def test_an_unseen_reader_gets_an_error_and_never_the_old_values(path, unseen):
    into = zeros(2, ROWS, COLUMNS)

    def loader(a, b):
        into[0].copy_(a)
        into[1].fill_(1)  # This has the storage unlocked for a moment.
        return unseen(into[0])

    with pytest.raises(RuntimeError, match="has not yet made the copies into this tensor"):
        load_with(of_two(loader), path)
    assert into[1].all()  # Unlocked again.


def test_an_unseen_reader_gets_the_values_after_data_ptr(path, unseen):
    def loader(a, b):
        into = zeros(ROWS, COLUMNS).copy_(a)
        into.data_ptr()
        return unseen(into), unseen(into.copy_(b))

    compare(of_two(loader), path)


def test_a_parameter_of_another_class_is_refused_unless_its_tensor_is_real(path):
    class Own(nn.Parameter):
        pass

    with pytest.raises(TypeError, match="a Own cannot be made of a lazy tensor"):
        load_with(of_two(lambda a, b: Own(a)), path)
    compare(of_two(lambda a, b: a.data_ptr() and Own(a)), path)


def test_a_loader_that_needs_every_value_is_streamed_to(tmp_path):
    save_file({f"w{i:02}": torch.randn(256, 256) for i in range(20)}, tmp_path / "f")
    report = compare(lambda weights: [w.abs().max() for _, w in weights], tmp_path / "f")
    assert report["reasons"] == {
        "abs": 8 << 18,
        "stream: most values were needed, for abs": 12 << 18,
    }


def test_transposes_take_as_many_jobs_as_their_temporaries_need(path):
    loader = of_two(lambda a, b: [zeros(COLUMNS, ROWS).copy_(w.t()) for w in (a, b)])
    assert [len(compare(loader, path, staging_bytes=size)["jobs"]) for size in ("1M", "128K")] == [
        1,
        2,
    ]


@pytest.mark.parametrize("seed", range(int(os.environ.get("WEIGHTLIFT_SEEDS", "60"))))
def test_random_loaders(mixed, seed):
    compare(random_loader(seed), mixed, allow_overflow=True)


def test_a_shape_that_does_not_fit_is_torchs_own_error(path):
    with pytest.raises(RuntimeError, match="must match the size of tensor"):
        load_with(of_two(lambda a, b: zeros(3, 3).copy_(a)), path)


def test_weights_cannot_be_taken_afterwards(path):
    with pytest.raises(RuntimeError, match="once load_weights has returned"):
        next(load_with(lambda weights: weights, path))


def test_a_file_that_is_replaced_between_a_read_and_the_job_is_an_error(path, tmp_path):
    def loader(a, b):
        a.sum()
        os.replace(shutil.copy(path, tmp_path / "new"), own)
        return zeros().copy_(b)

    own = shutil.copy(path, tmp_path / "own")
    with pytest.raises(OSError, match="changed"):
        load_with(of_two(loader), own)


def load_halves(paths):
    rank = dist.get_rank()

    def loader(a, b):
        half = zeros(ROWS, COLUMNS // 2).copy_(a.chunk(2, 1)[rank])
        return half, zeros(COLUMNS, ROWS).copy_(b.t()), b[0].sum() if rank else 0

    report = compare(of_two(loader), paths[rank], dist.group.WORLD, strategy="exchange")
    return sum(int(host["storage_bytes"]) for job in report["jobs"] for host in job["hosts"])


def test_a_group_reads_once(ranks, path):
    assert ranks.run(load_halves, [path] * 2) == [2 * ROWS * COLUMNS * 4] * 2


def test_each_rank_may_have_a_copy_of_its_own(ranks, path, tmp_path):
    assert all(ranks.run(load_halves, [path, shutil.copy(path, tmp_path)]))


def refused(paths, loader=None):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        load_with(loader or of_two(lambda a, b: a.sum()), paths[dist.get_rank()], dist.group.WORLD)
    return raised.type, str(raised.value)


def test_copies_that_differ_are_refused_though_each_rank_read_alone(ranks, path, tmp_path):
    (tmp_path / path.name).write_bytes(path.read_bytes()[:-1] + b"?")
    assert all("differ" in text for _, text in ranks.run(refused, [path, tmp_path / path.name]))


def fail_on_rank_one(weights):
    return 1 / (1 - dist.get_rank())


def test_a_loaders_error_is_raised_on_all_ranks(ranks, path):
    errors = ranks.run(refused, [path] * 2, fail_on_rank_one)
    assert [kind for kind, _ in errors] == [ZeroDivisionError] * 2


def load_randomly(path, seed):
    own = random.Random(seed).randrange(10**6) + dist.get_rank()
    compare(random_loader(own), path, dist.group.WORLD, allow_overflow=True, staging_bytes="64K")


@pytest.mark.parametrize("seed", range(5))
def test_random_loaders_that_differ_by_rank(ranks, mixed, seed):
    ranks.run(load_randomly, mixed, seed)
