"""What the loaders for vLLM and SGLang share."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from safetensors import safe_open

from weightlift import _fill, _group, _torch_group, stream
from weightlift._arguments import Reading
from weightlift._lazy import load as _lazy_load

Tensors = Iterator[tuple[str, torch.Tensor]]
# The prefix of its tensors' names, and the path, of each checkpoint of a model.
Chosen = list[tuple[str, str]]

_OPTIONS = ("path", "strategy", "staging_bytes", *Reading._fields)

# The model that each `path` stands for: the first that is loaded with it. A draft model, or a
# reload from elsewhere, gets the same options.
_models_by_path: dict[str, str] = {}


class Loading:
    """Our options among a loader's extra config, and the loads that they apply to."""

    def __init__(self, extra: dict[str, Any] | None, theirs: Sequence[str], logger: logging.Logger):
        """`theirs` are the engine's own options that still apply. They end up in `rest`."""
        self.rest = dict(extra or {})
        if unknown := sorted(self.rest.keys() - {*_OPTIONS, *theirs}):
            raise ValueError(
                f"--load-format weightlift has no option {unknown[0]!r}; "
                f"model_loader_extra_config takes {', '.join([*_OPTIONS, *theirs])}"
            )
        own = {name: self.rest.pop(name) for name in _OPTIONS if name in self.rest}
        self._path: str | None = own.pop("path", None)
        self._reading = Reading(**{name: own.pop(name) for name in Reading._fields if name in own})
        self._transfer = own
        self._logger = logger
        self.report: dict[str, Any] | None = None  # The last load's, as of `load_with`.

    def path_of(self, model: str) -> str | None:
        """The option `path`, if it stands for this model."""
        if self._path is None or _models_by_path.setdefault(self._path, model) != model:
            return None
        return self._path

    def real_tensors(self, path: str) -> Tensors:
        staging = self._transfer.get("staging_bytes")
        return stream(path, staging_bytes=staging, **self._reading._asdict())

    def run(
        self,
        ranks: _group.Group,
        choose: Callable[[], Chosen | None],
        load: Callable[[Tensors | None], None],
        wanted: Callable[[str], bool] | None = None,
    ) -> None:
        """If `choose` gives None, only the engine can read the weights, and `load` gets None."""
        chosen = _group.share(ranks, choose)
        own = chosen[ranks.rank]
        if own is None:
            self._logger.warning(
                "The default loader reads these weights: they are not plain safetensors."
            )
            load(None)
            return
        if any(other is None or _names(other) != _names(own) for other in chosen):
            ranks = _group.Alone()

        def offered(weights: _lazy_load.Weights) -> Tensors:
            for scan, (prefix, path) in zip(weights.scans, own, strict=True):
                # Files that the engine has chosen are the engine's to check.
                if path == self._path:
                    scan.refuse_doubt()
                for name, tensor in weights.of(scan, wanted):
                    yield prefix + name, tensor

        start = time.perf_counter()
        sources = [_fill.Source(path, self._reading, **self._transfer) for _, path in own]
        _, report = _lazy_load.load(ranks, sources, lambda weights: load(offered(weights)))
        self.report = report
        self._logger.info(
            "weightlift loaded in %.2f s: %.2f GB directly, %.2f on demand and %.2f streamed%s",
            time.perf_counter() - start,
            *(report[f"{way}_bytes"] / 1e9 for way in ("direct", "read", "streamed")),
            f", for {report['reasons']}" if report["reasons"] else "",
        )


def checkpoints(prefix: str, files: Sequence[str], index: str) -> Chosen:
    """The index, which makes them one job, if it lists just their tensors. Else each file.

    `files` are in the engine's order, in which the last tensor of a name wins.
    """
    if len(files) > 1 and os.path.isfile(index):
        with open(index, "rb") as text:
            listed = json.load(text)["weight_map"]
        held: dict[str, str] = {}
        for path in files:
            with safe_open(path, "pt") as opened:
                held |= dict.fromkeys(opened.keys(), os.path.relpath(path, os.path.dirname(index)))
        if held == listed:
            return [(prefix, index)]
    return [(prefix, path) for path in files]


def ranks_of(coordinator: Any) -> _group.Group:
    """Of the engine's GroupCoordinator."""
    if coordinator.world_size == 1:
        return _group.Alone()
    return _torch_group.OfProcesses(coordinator.cpu_group)


def _names(chosen: Chosen) -> Chosen:
    return [(prefix, os.path.basename(path)) for prefix, path in chosen]
