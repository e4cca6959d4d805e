"""Makes recorded copies at once, on this process alone."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from weightlift import _fill, _frameworks
from weightlift._fill import Scan, Shard
from weightlift._group import Alone
from weightlift._lazy import jobs
from weightlift._lazy.jobs import Put

T = TypeVar("T")

# A job costs milliseconds, and a quantised model has many thousands of scales.
_SMALL_BYTES = 4096
_SMALL_AT_ONCE = 1024


class Reader:
    """Runs local jobs, and reads small tensors ahead in batches."""

    def __init__(self) -> None:
        # The tensors of which anything has been read.
        self.touched: dict[Scan, set[str]] = defaultdict(set)
        self._own: dict[Scan, Scan] = {}
        self._small: dict[tuple[Scan, str], torch.Tensor] = {}

    def run(self, puts: Iterable[Put]) -> None:
        large = []
        for put in puts:
            scan, name, box = put.piece
            self.touched[scan].add(name)
            stored = scan.tensors[name]
            if not is_small(stored) or stored.dtype != put.write.delivered:
                large.append(put)
                continue
            if (scan, name) not in self._small:
                self._read_small(scan, name)
            part = tuple(slice(at, at + n) for at, n in zip(box.origin, box.extent, strict=True))
            put.view().copy_(self._small[scan, name][part].view(put.write.dtype))
        for (scan, _), own in jobs.plan(large).items():
            for job in own:
                job.run(scan, self._fill)

    def witnesses(self) -> list[Put]:
        """For the group's job, which then checks that this rank's own copies were the same."""
        return [jobs.witness(scan, name) for scan in self._own for name in self.touched[scan]]

    def on_own_files(self, scan: Scan, step: Callable[[Scan], T]) -> T:
        """`scan` may be another rank's, of files of which this one has copies."""
        try:
            return step(self._own.get(scan) or dataclasses.replace(scan, scanner=0))
        except OSError:
            if scan.scanned_here or scan in self._own:
                raise
            own = _fill.scan(Alone(), scan.source)
            if list(own.tensors.items()) != list(scan.tensors.items()):
                raise
            self._own[scan] = own
            return step(own)

    def _fill(
        self, scan: Scan, devices: Sequence[str], shards: Mapping[str, Sequence[Shard]]
    ) -> dict[str, Any]:
        return self.on_own_files(scan, lambda own: _fill.fill(Alone(), own, devices, shards))

    def _read_small(self, scan: Scan, first: str) -> None:
        onwards = itertools.dropwhile(lambda item: item[0] != first, scan.tensors.items())
        small = (
            item for item in onwards if is_small(item[1]) and (scan, item[0]) not in self._small
        )
        batch, shards = {}, {}
        for name, stored in itertools.islice(small, _SMALL_AT_ONCE):
            dtype = _frameworks.torch_dtype(stored.dtype)
            tensor = batch[scan, name] = torch.empty(stored.shape, dtype=dtype, device="cpu")
            shards[name] = [
                Shard((0,) * tensor.ndim, stored.shape, stored.dtype, tensor.data_ptr())
            ]
        self._fill(scan, ["cpu:0"], shards)
        self._small |= batch


def is_small(stored: _fill.Stored) -> bool:
    whole_bytes = _frameworks.bits(stored.dtype) >= 8
    return whole_bytes and 0 < stored.nbytes <= _SMALL_BYTES
