"""Fills memory that a framework owns, on one process or on all of a group as one job."""

from __future__ import annotations

import functools
import json
import os
import socket
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightlift import _arguments, _engine, _frameworks, _network
from weightlift._group import Attached, Group, mark_secondary, share

DEFAULT_STAGING_BYTES = 256 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint."""

    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return _frameworks.nbytes(self.dtype, self.shape)


class Shard(NamedTuple):
    """A box of a stored tensor, and the view that takes it. Sizes are in elements."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str  # The stored one, or one to cast to.
    address: int
    strides: tuple[int, ...] = ()  # Empty for a row-major view.
    device: int = 0  # An index into this rank's devices.


@dataclass(frozen=True)
class Source:
    """A checkpoint, by this process's path to it, and how to read it."""

    path: str | os.PathLike[str]
    reading: _arguments.Reading = field(default_factory=_arguments.Reading)
    strategy: str = "auto"
    staging_bytes: int | str | None = None

    @property
    def staging_budget(self) -> int:
        """In bytes, and by default the engine's."""
        return _arguments.size(self.staging_bytes) or DEFAULT_STAGING_BYTES


@dataclass(frozen=True, eq=False)
class Scan:
    """One version of a checkpoint. Every fill from it gets that version, or fails."""

    source: Source
    tensors: dict[str, Stored]  # In file order.
    checkpoint: _engine.Checkpoint
    scanner: int  # The rank that read the headers.
    scanned_here: bool
    networks: list[_network.View]  # Each rank's, if there are several.
    # If set, it does this process's fills, from a copy that it has made ahead.
    filler: Callable[[Sequence[str], Mapping[str, Sequence[Shard]]], dict[str, Any]] | None = None

    def refuse_doubt(self) -> None:
        """ValueError if files may be missing, for a caller that cannot prove otherwise."""
        if doubt := self.checkpoint.doubt():
            raise ValueError(doubt)

    def check_whole(self, missing: Sequence[str]) -> None:
        """For a caller whose shapes are the stored ones, and which lacks only `missing`."""
        if missing and (doubt := self.checkpoint.doubt()):
            raise ValueError(f"{missing[0]!r} is not stored, and {doubt}")


def scan(group: Group, source: Source) -> Scan:
    """As the first rank that has the checkpoint finds it. It takes a step for each rank that looks.

    It may be missing files. The caller must refuse a tensor that is absent or has another shape
    than its own, or see `check_whole`.
    """
    path = os.fspath(source.path)
    checkpoint = None

    def look(rank: int) -> Attached:
        nonlocal checkpoint
        _engine.check_spec(_spec(source))
        said = {"network": _network.survey() if group.size > 1 else None}
        if group.rank != rank:
            return Attached(said, b"")
        try:
            checkpoint = source.reading.scan(path, accept_doubt=True)
        except FileNotFoundError as error:
            return Attached({**said, "missing": str(error)}, b"")
        return Attached(said, checkpoint.share() if group.size > 1 else b"")

    missing = []
    for rank in range(1 if source.strategy == "local" else group.size):
        answers = share(group, functools.partial(look, rank))
        if "missing" in answers[rank].value:
            missing.append(answers[rank].value["missing"])
            continue
        found = checkpoint or source.reading.scan(path, shared=answers[rank].data)
        kind = functools.cache(Stored)  # A model has many tensors, but few kinds of them.
        tensors = {name: kind(dtype, shape) for name, dtype, shape in found.contents()[0]}
        networks = [answer.value["network"] for answer in answers]
        return Scan(source, tensors, found, rank, rank == group.rank, networks)
    raise FileNotFoundError(missing[0])


def check_room(device: str, size: int) -> None:
    """MemoryError unless that much fits. Host memory counts as free until it is written to."""
    if device.startswith("cpu"):
        _engine.check_host_room(size)


class Session:
    """The channel on which a group's ranks run their jobs, with no collective step in between.

    A step shares the results of `open`, and each rank then calls `connect` with them. A rank that
    cannot go on calls `close`, which fails the others' `fill` with a ConnectionError.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._job: _engine.FillJob | None = None
        self._error: Exception | None = None

    def open(self, networks: Sequence[_network.View]) -> str:
        group, ip, label, tls = self._group, "", "", False
        if group.size > 1:
            ip = _network.choose(networks, group.rank, group.landmark)
            label = f"rank {group.rank} on {socket.gethostname()}"
            tls = _network.needs_tls(networks)
        self._job = _engine.FillJob(group.rank, group.size, ip, tls, label)
        return self._job.introduction()

    def connect(self, introductions: Sequence[str]) -> None:
        """An error is kept for `check`, since this comes between two steps."""
        assert self._job is not None
        try:
            self._job.connect(" ".join(introductions))
        except Exception as error:
            if isinstance(error, ConnectionError):
                mark_secondary(error)
            self._error = error

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    @property
    def job(self) -> _engine.FillJob:
        self.check()
        assert self._job is not None
        return self._job

    def fill(
        self, scan: Scan, devices: Sequence[str], shards: Mapping[str, Sequence[Shard]]
    ) -> dict[str, Any]:
        """Writes the shards in one pass, and returns the report. All ranks make this call.

        `devices` are this rank's, at least one and all of a kind: "cpu:N" or "cuda:N". Ranks may
        want different names, and a device any number of boxes of one. Nothing may use that memory
        meanwhile. After an error its contents are undefined.
        """
        if scan.filler is not None:
            return scan.filler(devices, shards)
        job = self.job
        listed = [
            (index, one.device, one.offsets, one.shape, one.strides, one.dtype, one.address)
            for index, name in enumerate(scan.tensors)
            for one in shards.get(name, ())
        ]
        strategy, staging = scan.source.strategy, _arguments.size(scan.source.staging_bytes)
        try:
            text = job.run(scan.checkpoint, scan.scanner, strategy, staging, devices, listed)
        except ConnectionError as error:
            if job.failed_elsewhere():
                mark_secondary(error)
            raise
        report: dict[str, Any] = json.loads(text)
        return report

    def close(self) -> None:
        if self._job is not None:
            self._job.close()


def fill(
    group: Group, scan: Scan, devices: Sequence[str], shards: Mapping[str, Sequence[Shard]]
) -> dict[str, Any]:
    """`Session.fill` on a session of its own, in two steps."""
    session = Session(group)
    reports: list[dict[str, Any]] = []
    try:
        session.connect(share(group, lambda: session.open(scan.networks)))
        share(group, lambda: reports.append(session.fill(scan, devices, shards)), session.close)
    finally:
        session.close()
    return reports[0]


def warn(group: Group, reports: Sequence[Mapping[str, Any]], stacklevel: int = 3) -> None:
    """On rank 0, for the whole job. It comes after the last step, since a warning may raise."""
    if group.rank == 0:
        for warning in dict.fromkeys(text for report in reports for text in report["warnings"]):
            warnings.warn(warning, stacklevel=stacklevel)


def _spec(source: Source) -> str:
    return json.dumps(
        {
            "checkpoint": _engine.shown(os.fspath(source.path)),
            **source.reading.fields(),
            "strategy": source.strategy,
            "staging_bytes": _arguments.size(source.staging_bytes),
        }
    )
