"""Fills memory that a framework owns, on one process or on all of a group as one job."""

import builtins
import contextlib
import json
import os
import socket
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from weightlift import _arguments, _engine, _fill_kinds, _interrupts, _network

T = TypeVar("T")


class Group(Protocol):
    """The processes that load together. They make the same calls here, in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def landmark(self) -> str | None:
        """A host that all of them reach, if one is known."""

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, by rank."""


class Alone:
    """The group of just this process."""

    rank, size, landmark = 0, 1, None

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint."""

    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """A box of a stored tensor, and the row-major memory that takes it."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str  # The stored one, or one to cast to.
    address: int


@dataclass(frozen=True)
class Source:
    """A checkpoint, by this process's path to it, and how to read it."""

    path: str | os.PathLike[str]
    variant: str | None = None
    allow_trailing_bytes: bool = False
    strategy: str = "auto"
    staging_bytes: int | str | None = None

    @property
    def shown(self) -> str:
        return _engine.shown(os.fspath(self.path))

    def open(self) -> _engine.Checkpoint:
        path = os.fspath(self.path)
        return _engine.Checkpoint(path, self.variant or "", self.allow_trailing_bytes, "")


def share(
    group: Group, step: Callable[[], Any], undo: Callable[[], None] = lambda: None
) -> list[Any]:
    """Every rank's result of `step`, which is fit for JSON. An error on one is raised on all.

    A rank that fails calls `undo` before it waits for the others.
    """
    if group.size == 1:
        return [step()]
    error: BaseException | None = None
    try:
        with _interrupts.allowed():
            word = {"result": step()}
    except BaseException as caught:  # Also Ctrl-C, or the others would wait for this rank.
        error = caught
        kind = next(cls for cls in type(caught).__mro__ if cls.__module__ == "builtins")
        word = {"error": kind.__name__, "message": str(caught) or type(caught).__name__}
        undo()
    words = [json.loads(data) for data in group.all_gather(json.dumps(word).encode())]
    # Rank 0 comes last: as the coordinator, it also fails whenever another does.
    failed = [rank for rank in [*range(1, group.size), 0] if "error" in words[rank]]
    if 0 in failed and words[0]["error"] != "TimeoutError":
        # It did not wait for those that could not reach it, so they have only its failure to tell.
        failed = [rank for rank in failed if rank == 0 or words[rank]["error"] != "ConnectionError"]
    if error is not None and group.rank in failed:
        raise error
    for rank in failed:
        raise _rebuilt(words[rank]["error"], f"rank {rank} failed: {words[rank]['message']}")
    return [word["result"] for word in words]


def agree(group: Group, step: Callable[[], T]) -> T:
    """This rank's result of `step`. An error on one rank is raised on all."""
    results: list[T] = []
    share(group, lambda: results.append(step()))
    return results[0]


def _rebuilt(kind: str, message: str) -> Exception:
    try:
        error = getattr(builtins, kind)(message)
    except TypeError:  # Its constructor takes more than a message.
        error = None
    return error if isinstance(error, Exception) else RuntimeError(message)


def scan(group: Group, source: Source) -> dict[str, Stored]:
    """The checkpoint's tensors in file order, as the first rank that has it finds them."""
    missing: list[FileNotFoundError] = []

    def look(rank: int) -> Any:
        _engine.check_spec(_spec(replace(source, path=source.shown)))
        if group.rank != rank:
            return None
        try:
            return source.open().contents()[0]
        except FileNotFoundError as error:
            missing.append(error)
            return None

    for rank in range(1 if source.strategy == "local" else group.size):
        found = share(group, lambda rank=rank: look(rank))[rank]  # type: ignore[misc]
        if found is not None:
            return {name: Stored(dtype, tuple(shape)) for name, dtype, shape in found}
    raise FileNotFoundError(share(group, lambda: [str(error) for error in missing])[0][0])


@contextlib.contextmanager
def one_version(group: Group, source: Source) -> Iterator[None]:
    """Around several calls of `fill`: an error at the end if the checkpoint has changed."""

    def fingerprint() -> str:
        with contextlib.suppress(FileNotFoundError):
            return source.open().fingerprint()
        return ""

    before = share(group, fingerprint)
    yield
    if share(group, fingerprint) != before:
        raise OSError(f"{source.shown} changed during the load; load it when nothing writes to it")


def check_room(device: str, size: int) -> None:
    """MemoryError unless that much fits. Host memory counts as free until it is written to."""
    if device.startswith("cpu"):
        _engine.check_host_room(size)


def fill(
    group: Group,
    source: Source,
    stored: Mapping[str, Stored],
    devices: Sequence[str],
    shards: Mapping[str, Sequence[Shard | None]],
) -> list[dict[str, Any]]:
    """Writes the shards, and returns the reports: one, unless a tensor is wanted in several types.

    `devices` are this rank's, at least one and all of a kind: "cpu:N" or "cuda:N". `shards` has one
    entry for each of them under each name that this rank wants; ranks may want different names.
    Nothing may use that memory meanwhile. After an error its contents are undefined.
    """
    offers = share(group, lambda: [len(devices), _fill_kinds.offer(shards), _survey(group)])
    views = [offer[2] for offer in offers]
    turns = _fill_kinds.turns([offer[:2] for offer in offers], stored)
    with one_version(group, source) if len(turns) > 1 else contextlib.nullcontext():
        return [_run(group, source, views, devices, kinds, shards) for kinds in turns]


def warn(group: Group, reports: Sequence[Mapping[str, Any]]) -> None:
    """On rank 0, for the whole job. It comes after the last step, since a warning may raise."""
    if group.rank == 0:
        for warning in dict.fromkeys(text for report in reports for text in report["warnings"]):
            warnings.warn(warning, stacklevel=3)


def _run(
    group: Group,
    source: Source,
    views: Sequence[_network.View],
    devices: Sequence[str],
    kinds: Sequence[Mapping[str, Any]],
    shards: Mapping[str, Sequence[Shard | None]],
) -> dict[str, Any]:
    jobs: list[_engine.FillJob] = []

    def open_job() -> str:
        ip = label = ""
        if group.size > 1:
            ip = _network.choose(views, group.rank, group.landmark)
            label = f"rank {group.rank} on {socket.gethostname()}"
        jobs.append(_engine.FillJob(group.rank, group.size, list(devices), ip, label))
        return jobs[0].invitation()

    try:
        invitation = share(group, open_job)[0]
        [job] = jobs
        nowhere = [None] * len(devices)
        addresses = [
            shard.address
            if shard is not None and shard.dtype == (kind["cast_to"] or kind["dtype"])
            else 0
            for kind in kinds
            for name in kind["names"]
            for shard in shards.get(name, nowhere)
        ]
        boxes = json.dumps({"kinds": kinds})
        spec = _spec(source)
        run = share(group, lambda: job.run(invitation, spec, boxes, addresses), job.close)
    finally:
        for job in jobs:
            job.close()
    report: dict[str, Any] = json.loads(run[0])
    return report


def _survey(group: Group) -> _network.View | None:
    return _network.survey() if group.size > 1 else None


def _spec(source: Source) -> str:
    return json.dumps(
        {
            "checkpoint": os.fspath(source.path),
            "variant": source.variant,
            "allow_trailing_bytes": source.allow_trailing_bytes,
            "strategy": source.strategy,
            "staging_bytes": _arguments.size(source.staging_bytes),
        }
    )
