"""Saves memory that a framework owns, from one process or from all of a group as one job."""

from __future__ import annotations

import atexit
import json
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from weightlift import _arguments, _engine, _fill, _group, _interrupts, _network

# The mesh of copies that may differ, and of which the lowest rank's counts.
FIRST_COUNTS = 1


class Box(NamedTuple):
    """A part of a tensor, and the strided memory that has it. Sizes are in elements."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    gpu: str = ""
    # If not 0, ranks that give the same have declared their copies to be replicas.
    mesh: int = 0


class Tensor(NamedTuple):
    """A whole tensor, and this rank's parts of it."""

    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    boxes: list[Box]
    keeps_dtype: bool = False


@dataclass
class Contents:
    """What one rank has of a checkpoint."""

    format: str
    tensors: list[Tensor]
    owners: object  # Keeps the boxes' memory alive.
    companions: dict[str, str] = field(default_factory=dict)  # Text files, of which rank 0's count.


class Options(NamedTuple):
    path: _arguments.Path
    max_shard_size: _arguments.Size
    dtype: _arguments.DType | None
    allow_overflow: bool
    overwrite: bool
    staging_bytes: _arguments.Size | None


class Saving:
    """A save that goes on in the background."""

    def __init__(self, finish: Callable[[], dict[str, Any]], rank: int) -> None:
        self._outcome: dict[str, Any] | BaseException | None = None
        self._rank, self._process, self._was_asked = rank, os.getpid(), False
        self._ended = threading.Event()
        # Not a daemon, so Python's exit waits for it.
        threading.Thread(
            target=self._run, args=[finish], name="weightlift save", daemon=False
        ).start()

    def _run(self, finish: Callable[[], dict[str, Any]]) -> None:
        try:
            self._outcome = finish()
        except BaseException as error:
            self._outcome = error
        self._ended.set()

    def done(self) -> bool:
        """Whether the checkpoint is in place, or the save has failed."""
        return self._ended.is_set()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """The save's report, or its error. TimeoutError leaves it running."""
        if os.getpid() != self._process and not self.done():
            raise RuntimeError("a save cannot be waited for in a forked child")
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the save is still running after {timeout} s")
        was_asked, self._was_asked = self._was_asked, True
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        if not was_asked:
            _warn(self._rank, self._outcome)
        return self._outcome


_last: Saving | None = None


def _settle_last() -> None:
    """Waits for the save in the background, and raises its error if nobody has seen that."""
    global _last  # noqa: PLW0603
    if _last is not None and _last._process == os.getpid() and not _last._was_asked:
        try:
            _last.result()
        except Exception as error:
            raise RuntimeError(f"the last save, with wait=False, has failed: {error}") from error
    _last = None


@atexit.register
def _fail_if_lost() -> None:
    """An error that is raised here would leave the exit status at 0."""
    try:
        _settle_last()
    except RuntimeError:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def save(group: _group.Group, collect: Callable[[], Contents], options: Options) -> dict[str, Any]:
    """Returns the report. The framework's group is used only before anything is written."""
    with _interrupts.deferred(group.size):
        finish = _begin(group, collect, options, snapshot=False)
        with _interrupts.allowed():
            report = finish()
    _warn(group.rank, report)
    return report


def start(group: _group.Group, collect: Callable[[], Contents], options: Options) -> Saving:
    """Returns once this rank's bytes are copied."""
    global _last  # noqa: PLW0603
    with _interrupts.deferred(group.size):
        _last = Saving(_begin(group, collect, options, snapshot=True), group.rank)
    return _last


def _begin(
    group: _group.Group, collect: Callable[[], Contents], options: Options, snapshot: bool
) -> Callable[[], dict[str, Any]]:
    contents: Contents
    settings: tuple[str, int, int, str, bool, bool]

    def prepare() -> _network.View | None:
        nonlocal contents, settings
        _settle_last()
        staging = _arguments.size(options.staging_bytes)
        settings = (
            _absolute(options.path),
            _shard_bytes(options.max_shard_size),
            _fill.DEFAULT_STAGING_BYTES if staging is None else staging,
            _arguments.dtype_text(options.dtype),
            options.allow_overflow,
            options.overwrite,
        )
        contents = collect()
        return _network.survey() if group.size > 1 else None

    session = _fill.Session(group)
    try:
        networks = _group.share(group, prepare)
        session.connect(_group.share(group, lambda: session.open(networks)))
        names, texts = list(contents.companions), list(contents.companions.values())
        with _interrupts.allowed():
            job = _engine.Save(
                session.job, *settings, contents.format, names, texts, contents.tensors, snapshot
            )
    finally:
        session.close()  # The save holds it on.
    owners = [] if snapshot else [contents.owners]

    def finish() -> dict[str, Any]:
        report: dict[str, Any] = json.loads(job.finish())
        owners.clear()
        for file in report["files"]:
            file["bytes"] = int(file["bytes"])
        return report

    return finish


def _absolute(path: _arguments.Path) -> str:
    """The working folder may change while a save goes on."""
    text = os.fsdecode(path)
    return text if re.match(r"\w+:/", text) else _arguments.absolute(text)


def _shard_bytes(size: _arguments.Size) -> int:
    """As `save_pretrained` reads it, in which a GB is 10**9 bytes."""
    if isinstance(size, str) and (match := re.fullmatch(r"(?i)([\d.]+) ?([KMGT])B", size.strip())):
        return int(Decimal(match[1]) * 1000 ** ("KMGT".index(match[2].upper()) + 1))
    return _arguments.size(size) or 0


def _warn(rank: int, report: dict[str, Any]) -> None:
    for warning in report["warnings"] if rank == 0 else ():
        warnings.warn(warning, stacklevel=4)
