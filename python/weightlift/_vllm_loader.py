"""vLLM's default loader, with lazy tensors in place of those that it would read."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm import distributed
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from weightlift import _group, _serving
from weightlift._serving import Chosen, Tensors

logger = init_logger("vllm.weightlift")  # vLLM shows only its own loggers' messages.


class WeightliftLoader(DefaultModelLoader):  # type: ignore[misc]
    """The loader of `--load-format weightlift`."""

    def __init__(self, load_config: Any) -> None:
        extra = load_config.model_loader_extra_config
        self.loading = _serving.Loading(extra, ["enable_weights_track"], logger)
        usual = {"load_format": "auto", "model_loader_extra_config": self.loading.rest}
        super().__init__(dataclasses.replace(load_config, **usual))
        self._offered: Tensors | None = None

    def download_model(self, model_config: Any) -> None:
        if self.loading.path_of(model_config.model) is None:
            super().download_model(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        load = functools.partial(super().load_weights, model, model_config)
        self._run(load, model, model_config, _ranks_that_load(model_config))

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: torch.nn.Module, **options: Any
    ) -> None:
        self.local_expert_ids = None  # Experts may have moved since.
        load = functools.partial(super().reload_model, vllm_config, model_config, model, **options)
        self._run(load, model, model_config, _serving.ranks_of(distributed.get_tp_group()))

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Tensors:
        if self._offered is not None:
            return self._offered
        if (path := self.loading.path_of(model_config.model)) is not None:
            return self.loading.real_tensors(path)
        weights: Tensors = super().get_all_weights(model_config, model)
        return weights

    def _run(
        self,
        load: Callable[[], None],
        model: torch.nn.Module,
        model_config: Any,
        ranks: _group.Group,
    ) -> None:
        def load_from(weights: Tensors | None) -> None:
            self._offered, self.counter_before_loading_weights = weights, time.perf_counter()
            try:
                load()
            finally:
                self._offered = None

        self.loading.run(
            ranks,
            lambda: self._choose(model, model_config),
            load_from,
            lambda name: not should_skip_weight(name, self.local_expert_ids),
        )

    def _choose(self, model: torch.nn.Module, model_config: Any) -> Chosen | None:
        if model_config.quantization == "torchao":
            return None
        primary = self.Source(
            model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
        )
        path = self.loading.path_of(model_config.model)
        chosen = [] if path is None else [("", path)]
        for source in [*[primary] * (path is None), *getattr(model, "secondary_weights", ())]:
            folder, files, are_safetensors, index = self._prepare_weights(
                source.model_or_path,
                source.subfolder,
                source.revision,
                source.fall_back_to_pt,
                source.allow_patterns_overrides,
            )
            if not are_safetensors:
                return None
            files = sorted(files, key=_by_numbers)
            chosen += _serving.checkpoints(source.prefix, files, os.path.join(folder, index))
        return chosen


def _by_numbers(path: str) -> list[int | str]:
    parts = re.split(r"([0-9]+)", os.path.basename(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _ranks_that_load(model_config: Any) -> _group.Group:
    """All workers load the main model at once. A draft model may load on just one stage."""
    config = get_current_vllm_config_or_none()
    if config is None or not distributed.model_parallel_is_initialized():
        return _group.Alone()
    parallel, speculative = config.parallel_config, config.speculative_config
    is_main = model_config is config.model_config and model_config.runner_type != "draft"
    is_main = is_main and (speculative is None or model_config is speculative.target_model_config)
    # Under these, the world has processes that are not loading this model now.
    open_world = (
        parallel.enable_elastic_ep or parallel.distributed_executor_backend == "external_launcher"
    )
    return _serving.ranks_of(
        distributed.get_world_group() if is_main and not open_world else distributed.get_tp_group()
    )
