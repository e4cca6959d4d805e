"""SGLang's default loader, with lazy tensors in place of those that it would read."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import Any

import torch
from sglang.srt import distributed
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader

from weightlift import _serving
from weightlift._serving import Chosen, Tensors

logger = logging.getLogger("sglang.weightlift")


class WeightliftLoader(DefaultModelLoader):  # type: ignore[misc]
    """The loader of `--load-format weightlift`."""

    def __init__(self, load_config: Any) -> None:
        self.loading = _serving.Loading(load_config.model_loader_extra_config, [], logger)
        super().__init__(
            dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})
        )
        self._model_config: Any = None  # While `load_model` runs.

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        own = get_model_loader(self.load_config, model_config)
        if type(own) is not DefaultModelLoader:
            if self.loading.path_of(model_config.model_path) is not None:
                raise ValueError(
                    f"this model needs SGLang's {type(own).__name__}, which takes no `path`"
                )
            logger.warning(
                "SGLang's %s reads these weights, since they need it.", type(own).__name__
            )
            return own.load_model(model_config=model_config, device_config=device_config)
        self._model_config = model_config
        try:
            return super().load_model(model_config=model_config, device_config=device_config)
        finally:
            self._model_config = None

    def load_weights_and_postprocess(
        self, model: torch.nn.Module, weights: Tensors, target_device: torch.device
    ) -> None:
        """Outside `load_model`, as in an update from disk, `weights` are not ours to replace."""

        def load(offered: Tensors | None) -> None:
            if offered is not None and (index := self.load_config.draft_model_idx) is not None:
                offered = self._filter_mtp_weights(offered, "", index)
            self.load_weights_only(model, offered or weights, target_device)

        if self._model_config is None:
            load(None)
        else:
            self.loading.run(
                _serving.ranks_of(distributed.get_tp_group()), lambda: self._choose(model), load
            )
        self.postprocess_weights(model, target_device)

    def _choose(self, model: torch.nn.Module) -> Chosen | None:
        if (path := self.loading.path_of(self._model_config.model_path)) is not None:
            if getattr(model, "secondary_weights", ()):
                raise ValueError("the option `path` cannot load a model with secondary weights")
            return [("", path)]
        chosen: Chosen = []
        for one in self.resolve_model_weights(self._model_config, model):
            if not one.use_safetensors:
                return None
            index = os.path.join(one.hf_folder, "model.safetensors.index.json")
            chosen += _serving.checkpoints(one.source.prefix, sorted(one.weight_files), index)
        return chosen
