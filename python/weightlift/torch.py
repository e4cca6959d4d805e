"""Fills, saves and updates torch modules and state dicts, sharded or not."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, overload

from weightlift import _imports

_imports.module("torch")  # Says what to install, if it is missing.

import torch

from weightlift import (
    _fill,
    _group,
    _interrupts,
    _pretrained,
    _save,
    _torch_contents,
    _torch_group,
    _torch_hooks,
    _torch_meta,
    _torch_own_load,
    _torch_save,
    _torch_state,
    _torch_targets,
    _torch_writes,
    _transformers,
)
from weightlift._arguments import Reading, dtype_text
from weightlift._lazy import load as _lazy_load
from weightlift._save import Saving
from weightlift._torch_meta import Init
from weightlift._torch_targets import Names
from weightlift._torch_writes import UNDEFINED, Pass, undefined_on_failure
from weightlift._update.publisher import Publisher
from weightlift._update.subscriber import Subscriber

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from weightlift import Attachment

__all__ = [
    "Loaded",
    "Publisher",
    "Saving",
    "Subscriber",
    "from_pretrained",
    "load_into",
    "load_with",
    "save",
    "to_dtensors",
]

T = TypeVar("T")


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Loaded(_Keys):
    """The pair that `load_state_dict` returns, with the load's report beside it."""

    # Usually one. Each kind of device takes a pass over its own tensors, GPUs first. Those that
    # read tied tensors to compare them are listed last.
    reports: list[dict[str, Any]]

    @property
    def report(self) -> dict[str, Any]:
        """The first of `reports`, as `weightlift load --json` prints it."""
        return self.reports[0]


def load_into(
    module_or_state_dict: torch.nn.Module | torch.optim.Optimizer | Mapping[str, Any],
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    strict: bool = True,
    names: Names | None = None,
    device: torch.device | str | int | None = None,
    init: Init | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    strategy: str = "auto",
    staging_bytes: int | str | None = None,
) -> Loaded:
    """Writes a checkpoint into the tensors' own storage, each DTensor getting its local shard.

    It casts to each tensor's dtype, among float32, float16 and bfloat16 on the way. The writes
    follow the work queued on the current CUDA stream. Keys, shapes, dtypes and placements are
    checked first, and a RuntimeError lists all that does not fit, with nothing changed. An error
    after that point says that the contents are undefined.

    Tied tensors that are stored under several names must have the same values there. A module's
    load hooks have the effect that they have in `load_state_dict`. A model of transformers gets
    what `from_pretrained` would give it, unless there are `names`. Nested state, with optimisers
    and plain values, is restored as `save` has written it.

    Args:
        group: All its ranks make this call and load as one job, which reads shared storage once.
            An error on one is raised on all. With None this process loads alone and waits for
            nobody, even if it has DTensors.
        strict: Whether missing and unexpected keys are errors. Tied tensors need one stored name.
        names: From a key of the state dict to its name in the checkpoint, or to None to leave it
            out. A key that a dict lacks is its own name.
        device: Where meta tensors are materialised. By default on the DTensors' kind of device if
            there are any, else on torch's default device.
        init: Called as `init(name, tensor)` for each meta tensor that the checkpoint does not
            fill. It writes into `tensor` or returns the values; doing neither is an error.
        variant, the three allow_ options, files, verify, cache, strategy, staging_bytes: As the
            flags of `weightlift load`.
    """
    ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    source = _fill.Source(path, reading, strategy, staging_bytes)
    writes = _torch_writes.Writes()
    session = _fill.Session(ranks)
    meta: _torch_meta.Materialiser | None  # None if the module must load by its own code.
    contents: _torch_contents.Contents
    nested: _torch_state.Restoration | None = None
    result = Loaded([], [])
    writing = False

    def prepare() -> tuple[str, list[Pass]]:
        """Changes nothing that the caller can see."""
        nonlocal meta, contents, nested, module_or_state_dict
        contents = _torch_contents.Contents(scan)
        if _torch_state.is_nested(module_or_state_dict, scan.tensors):
            nested = _torch_state.Restoration(module_or_state_dict, scan.tensors, names)
            module_or_state_dict = nested.flat
        try:
            match = _transformers.match(
                module_or_state_dict, contents, names, strict, init is not None
            )
        except _torch_hooks.HookError:
            _torch_own_load.check(module_or_state_dict, contents)
            meta = None
            return session.open(scan.networks), []
        scan.check_whole(match.unproven)
        result.missing_keys.extend(match.missing)
        result.unexpected_keys.extend(match.unexpected)
        meta = _torch_meta.Materialiser(match, device)
        meta.allocate()
        writes.add(match, meta.memory_of, contents)
        return session.open(scan.networks), writes.passes

    def run(ahead: bool) -> list[dict[str, Any]]:
        chosen = sorted((one for one in passes if one.ahead == ahead), reverse=True)  # GPUs first.
        return [session.fill(scan, *writes.of_pass(one)) for one in chosen]

    def load() -> None:
        """No job starts unless every rank comes to it, so a rank that fails holds all back."""
        nonlocal writing
        if meta is not None:
            meta.fill_the_rest(init, contents.defaults)
        session.check()
        writes.wait_for_streams()
        compared = run(ahead=True)
        if conflicts := writes.conflicts():
            raise _torch_targets.refusal(module_or_state_dict, conflicts)
        writing = True
        with undefined_on_failure(lambda error: True):
            result.reports = run(ahead=False) + compared
            if meta is None:
                return
            writes.mark_changed()
            writes.finish()
            meta.install()
            if nested is not None:
                nested.finish()
            if isinstance(module_or_state_dict, torch.nn.Module):
                _torch_hooks.run_post_hooks(module_or_state_dict, result, set())
                if strict and (problems := _torch_targets.key_problems(*result)):  # A hook's own.
                    raise _torch_targets.refusal(module_or_state_dict, problems)

    # These are the three collective steps.
    with torch.no_grad(), _interrupts.deferred(ranks.size), contextlib.closing(session):
        scan = _fill.scan(ranks, source)
        prepared = _group.share(ranks, prepare)
        passes = {Pass(*one) for _, own in prepared for one in own}
        if not passes or (ranks.size > 1 and all(one.ahead for one in passes)):
            passes.add(Pass(False, "cpu"))  # An empty job, which holds all back as any other does.
        session.connect([introduction for introduction, _ in prepared])
        try:
            # Another rank's error says by itself whether the writing had begun.
            with undefined_on_failure(lambda error: writing and not _group.is_reported(error)):
                _group.share(ranks, load, session.close)
        except BaseException as error:
            if UNDEFINED in str(error):
                writes.mark_changed()  # A failed load counts as a change too.
            raise
    own_reports = result.reports
    if not all(own for _, own in prepared):
        with undefined_on_failure(lambda error: True):
            module = module_or_state_dict if meta is None else None
            missing, unexpected, reports = _torch_own_load.load(ranks, scan, module, strict)
        result.missing_keys.extend(missing)
        result.unexpected_keys.extend(unexpected)
        result.reports = reports + result.reports if meta is None else result.reports + reports
    _fill.warn(ranks, own_reports)
    return result


@overload
def save(
    module_or_state_dict: torch.nn.Module | torch.optim.Optimizer | Mapping[str, Any],
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    max_shard_size: int | str = "5GB",
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
    wait: Literal[True] = True,
    *,
    allow_overflow: bool = False,
    staging_bytes: int | str | None = None,
) -> dict[str, Any]: ...


@overload
def save(
    module_or_state_dict: torch.nn.Module | torch.optim.Optimizer | Mapping[str, Any],
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    max_shard_size: int | str = "5GB",
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
    *,
    wait: Literal[False],
    allow_overflow: bool = False,
    staging_bytes: int | str | None = None,
) -> Saving: ...


def save(
    module_or_state_dict: torch.nn.Module | torch.optim.Optimizer | Mapping[str, Any],
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    max_shard_size: int | str = "5GB",
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
    wait: bool = True,
    *,
    allow_overflow: bool = False,
    staging_bytes: int | str | None = None,
) -> dict[str, Any] | Saving:
    """Writes whole tensors as safetensors files with an index, from the shards where they are.

    The checkpoint appears at once, after it is synced. After an error, which is raised on every
    rank, the folder holds what it held before. A model of transformers gets its config and the
    names that `save_pretrained` gives. A state dict may be nested, and hold modules, optimisers,
    schedulers and plain values, which `load_into` restores. Returns a report of the files.

    Args:
        path: A folder, or s3://BUCKET/PREFIX.
        group: All its ranks make this call, and between them hold all of each tensor.
        max_shard_size: The most bytes of tensors in one file, unless a tensor is larger.
        dtype: float32, float16 or bfloat16, to cast weights as a load would.
        overwrite: Replace a checkpoint that is there. Other files are never touched.
        wait: If False, returns a `Saving` once the shards are copied to host memory.
        allow_overflow: Accept a cast that makes finite values infinite.
        staging_bytes: The most host memory for bytes in flight on each rank, 256 MiB by default.
    """
    ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
    options = _save.Options(path, max_shard_size, dtype, allow_overflow, overwrite, staging_bytes)

    def collect() -> _save.Contents:
        with torch.no_grad():
            return _torch_save.contents_of(module_or_state_dict, dtype_text(dtype), ranks.rank == 0)

    return (_save.save if wait else _save.start)(ranks, collect, options)


def load_with(
    load_weights: Callable[[Iterator[tuple[str, torch.Tensor]]], T],
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    report: Callable[[dict[str, Any]], object] | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    strategy: str = "auto",
    staging_bytes: int | str | None = None,
) -> T:
    """Calls `load_weights` with the checkpoint's (name, tensor) pairs, and returns its result.

    The tensors are lazy. Their views, casts and copies are recorded, and just those slices are then
    read, straight into the copies' destinations. Any other use reads what it needs at once, so the
    outcome is what real tensors in host memory would give. After an error, the contents of the
    destinations are undefined.

    Args:
        report: A function that gets how many bytes went each way and why, and the jobs' reports.
        The others: As those of `load_into`.
    """
    ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )

    source = _fill.Source(path, reading, strategy, staging_bytes)
    result, summary = _lazy_load.load(ranks, [source], lambda one: load_weights(one.of(one.only())))
    if report is not None:
        report(summary)
    return result


def from_pretrained(
    cls: Any,
    path: str | os.PathLike[str],
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    report: Callable[[dict[str, Any]], object] | None = None,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    strategy: str = "auto",
    staging_bytes: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """What `cls.from_pretrained(path, **kwargs)` gives, with the weights read as in `load_with`.

    `cls` is a model class or an Auto class of transformers, or a model class of diffusers. `path`
    is a folder, a Hub id or an address. The named arguments are those of `load_with`.
    """
    ranks = _group.Alone() if group is None else _torch_group.OfProcesses(group)
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    place = _group.agree(ranks, lambda: _pretrained.locate(os.fspath(path), variant, kwargs))
    source = _fill.Source(place.weights, reading, strategy, staging_bytes)
    model, summary = _lazy_load.load(
        ranks, [source], lambda weights: _pretrained.build(cls, place, weights, kwargs), keeps=True
    )
    if report is not None:
        report(summary)
    return model


def to_dtensors(attachment: "Attachment", device_mesh: "DeviceMesh") -> "dict[str, DTensor]":
    """The attached shards as DTensors over the same memory. All ranks of the mesh make this call.

    The placements are worked out from the ranks' boxes. Every rank raises ValueError if the ranks
    hold different models or versions, or if no placements on this mesh give some tensor's shards.
    """
    from weightlift import _torch_attached  # DTensor is slow to import.

    return _torch_attached.to_dtensors(attachment, device_mesh)
