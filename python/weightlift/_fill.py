"""Fills memory that a framework owns, on one process or on all of a group as one job."""

import functools
import json
import os
import socket
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from weightlift import _arguments, _engine, _fill_kinds, _network
from weightlift._group import Group, share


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
    reading: _arguments.Reading = field(default_factory=_arguments.Reading)
    strategy: str = "auto"
    staging_bytes: int | str | None = None


@dataclass(frozen=True)
class Scan:
    """One version of a checkpoint. Every fill from it gets that version, or fails."""

    source: Source
    tensors: dict[str, Stored]  # In file order.
    headers: _engine.Checkpoint | None  # On the one rank that read them.
    doubt: str  # Why it may be missing files, if it may.

    def check_whole(self, missing: Sequence[str]) -> None:
        """For a caller whose shapes are the stored ones, and which lacks only `missing`."""
        if self.doubt and missing:
            raise ValueError(f"{missing[0]!r} is not stored, and {self.doubt}")


def scan(group: Group, source: Source) -> Scan:
    """As the first rank that has the checkpoint finds it.

    It may be missing files. The caller must refuse a tensor that is absent or has another shape
    than its own, or see `check_whole`.
    """
    path = os.fspath(source.path)
    headers = None
    missing = ""

    def look(rank: int) -> Any:
        nonlocal headers, missing
        _engine.check_spec(_spec(replace(source, path=_engine.shown(path))))
        if group.rank != rank:
            return None
        try:
            headers = source.reading.scan(path, accept_doubt=True)
        except FileNotFoundError as error:
            missing = str(error)
            return None
        return headers.contents()[0], headers.doubt()

    for rank in range(1 if source.strategy == "local" else group.size):
        found = share(group, functools.partial(look, rank))[rank]
        if found is not None:
            listed, doubt = found
            tensors = {name: Stored(dtype, tuple(shape)) for name, dtype, shape in listed}
            return Scan(source, tensors, headers, doubt)
    raise FileNotFoundError(share(group, lambda: missing)[0])


def check_room(device: str, size: int) -> None:
    """MemoryError unless that much fits. Host memory counts as free until it is written to."""
    if device.startswith("cpu"):
        _engine.check_host_room(size)


def fill(
    group: Group,
    scan: Scan,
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
    turns = _fill_kinds.turns([offer[:2] for offer in offers], scan.tensors)
    return [_run(group, scan, views, devices, kinds, shards) for kinds in turns]


def warn(group: Group, reports: Sequence[Mapping[str, Any]]) -> None:
    """On rank 0, for the whole job. It comes after the last step, since a warning may raise."""
    if group.rank == 0:
        for warning in dict.fromkeys(text for report in reports for text in report["warnings"]):
            warnings.warn(warning, stacklevel=3)


def _run(
    group: Group,
    scan: Scan,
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
        tls = group.size > 1 and _network.needs_tls(views)
        jobs.append(_engine.FillJob(group.rank, group.size, list(devices), ip, tls, label))
        return jobs[0].introduction()

    try:
        introductions = " ".join(share(group, open_job))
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
        order = introductions, _spec(scan.source), boxes, addresses, scan.headers
        run = share(group, lambda: job.run(*order), job.close)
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
            **source.reading.fields(),
            "strategy": source.strategy,
            "staging_bytes": _arguments.size(source.staging_bytes),
        }
    )
