"""Runs a caller's loading code on lazy tensors, and then a group's jobs for what it recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from weightlift import _arguments, _fill, _frameworks, _group, _interrupts
from weightlift._fill import Scan, Source
from weightlift._lazy import guard, jobs
from weightlift._lazy.recorder import Recorder

T = TypeVar("T")

# After this many large reads, a loader that has needed most values is taken to need them all.
_READS_BEFORE_STREAMING = 8


class Weights:
    """The checkpoints of a load, as the caller's code sees them."""

    def __init__(self, scans: Sequence[Scan]) -> None:
        self.scans = scans
        self.recorder = Recorder()
        self.streamed_bytes = 0
        self.why_streamed = ""
        self._offered_bytes = 0

    def of(
        self, scan: Scan, wanted: Callable[[str], bool] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Its tensors in file order: lazy ones, until real ones become the quicker way."""
        chosen = [(i, name) for i, name in enumerate(scan.tensors) if not wanted or wanted(name)]
        for done, (_, name) in enumerate(chosen):
            self._check_open()
            if scan.filler is None and self._should_stream():
                yield from self._stream(scan, chosen[done:])
                return
            self._offered_bytes += scan.tensors[name].nbytes
            yield name, self.recorder.stored(scan, name)

    def only(self) -> Scan:
        """For a load of one checkpoint, which must be known to be whole."""
        [scan] = self.scans
        scan.refuse_doubt()
        return scan

    def _check_open(self) -> None:
        if self.recorder.closed:
            raise RuntimeError("the weights cannot be iterated once load_weights has returned")

    def _should_stream(self) -> bool:
        recorder = self.recorder
        if recorder.why_eager:
            self.why_streamed = recorder.why_eager
        elif (
            recorder.large_reads >= _READS_BEFORE_STREAMING
            and 2 * recorder.read.total() > self._offered_bytes
        ):
            self.why_streamed = (
                self.why_streamed
                or f"most values were needed, for {recorder.read.most_common(1)[0][0]}"
            )
        return bool(self.why_streamed)

    def _stream(
        self, scan: Scan, chosen: Sequence[tuple[int, str]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        staging = _arguments.size(scan.source.staging_bytes)
        indexes, reader = [index for index, _ in chosen], self.recorder.reader
        stream = reader.on_own_files(
            scan, lambda own: own.checkpoint.select(indexes).stream(["cpu:0"], staging, 64, 2)
        )
        with contextlib.closing(stream):
            for _, name in chosen:
                self._check_open()
                stored = scan.tensors[name]
                if stored.nbytes:
                    reader.touched[scan].add(name)
                self.streamed_bytes += stored.nbytes
                yield name, _frameworks.to_torch(stream.next()[0][0], stored.dtype, stored.shape)


def load(
    ranks: _group.Group,
    sources: Sequence[Source | Scan],
    use: Callable[[Weights], T],
    keeps: bool = False,
) -> tuple[T, dict[str, Any]]:
    """The result of `use`, and the report. `keeps` says that it is meant to keep lazy tensors."""
    session = _fill.Session(ranks)
    planned: dict[tuple[Scan, str], list[jobs.Job]] = {}
    puts: list[jobs.Put] = []
    results: list[T] = []
    reports: list[dict[str, Any]] = []

    def record() -> tuple[str, list[tuple[int, str, int]]]:
        with guard.watching(weights.recorder):
            results.append(use(weights))
        puts.extend(weights.recorder.close(collect=not keeps))
        planned.update(jobs.plan(puts + weights.recorder.reader.witnesses()))
        wanted = [(scans.index(scan), kind, len(own)) for (scan, kind), own in planned.items()]
        return session.open(scans[0].networks), wanted

    def fill() -> None:
        session.check()
        for index, kind, number in sorted(agreed):
            own = planned.get((scans[index], kind), [])
            job = own[number] if number < len(own) else jobs.Job()
            with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                reports.append(job.run(scans[index], session.fill))

    with _interrupts.deferred(ranks.size), contextlib.closing(session):
        scans = [one if isinstance(one, Scan) else _fill.scan(ranks, one) for one in sources]
        weights = Weights(scans)
        try:
            recorded = _group.share(ranks, record)
        finally:
            weights.recorder.abandon()
        agreed = {
            (i, kind, n) for _, own in recorded for i, kind, count in own for n in range(count)
        }
        agreed = agreed or {(0, "cpu", 0)}  # So that there is a report.
        session.connect([introduction for introduction, _ in recorded])
        _group.share(ranks, fill, session.close)
    _fill.warn(ranks, reports, stacklevel=4)
    reasons = dict(weights.recorder.read)
    if weights.streamed_bytes:
        reasons[f"stream: {weights.why_streamed}"] = weights.streamed_bytes
    return results[0], {
        "direct_bytes": sum(put.nbytes for put in puts),
        "read_bytes": weights.recorder.read.total(),
        "streamed_bytes": weights.streamed_bytes,
        "reasons": reasons,
        "jobs": reports,
    }
