"""The workers' side of vLLM's weight-transfer backend `weightlift`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed
from vllm.distributed.weight_transfer import base
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta

from weightlift import _torch_targets
from weightlift._update.subscriber import Subscriber
from weightlift._update.targets import Rehearsed, Weights


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    address: str
    allow_overflow: bool = False


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int
    timeout: float = 60


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    """Stages a version, and only then has vLLM reload, so a failed fetch changes nothing."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    subscriber: Subscriber | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        ranks = distributed.get_tp_group()
        group = ranks.cpu_group if ranks.world_size > 1 else None
        self.subscriber = Subscriber(
            init_info.address, group, allow_overflow=init_info.allow_overflow
        )
        self._target = Rehearsed(self._reload, self._rehearse)

    def start_weight_update(self) -> None:
        """The reload begins once the weights are here."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self._opened().stage(self._target, update_info.version, update_info.timeout)

    def finish_weight_update(self) -> None:
        self._opened().commit()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def shutdown(self) -> None:
        if self.subscriber is not None:
            self.subscriber.close()
        self.subscriber = None

    def _opened(self) -> Subscriber:
        if self.subscriber is None:
            raise RuntimeError("call init_weight_transfer_engine first, with a Publisher's address")
        return self.subscriber

    def _reload(self, weights: Weights) -> None:
        for layer in self.model.modules() if self.device.type == "cpu" else ():
            # vLLM's CPU backend repacks experts only while they have no kernel, so not on a reload.
            if isinstance(
                method := getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod
            ):
                method.moe_kernel = None
        reload.start_reload(self.model)
        self.model.load_weights(weights)
        reload.finish_reload(self.model, self.model_config, self.device)

    def _rehearse(self, weights: Weights) -> None:
        untied = dict(self.model.named_parameters())
        with _as_constructed(self.model):
            loaded = self.model.load_weights(weights)
            if loaded is None or self.model_config.quantization is not None:
                return
            missing = [
                name
                for name, _ in self.model.named_parameters()
                if name not in loaded and name in untied
            ]
        if problems := _torch_targets.key_problems(missing, []):
            raise _torch_targets.refusal(self.model, problems)


@contextlib.contextmanager
def _as_constructed(model: torch.nn.Module) -> Iterator[None]:
    """Within, its parameters are meta tensors in the checkpoint's form, and not the kernels'."""
    layers = [one for one in model.modules() if any(get_layerwise_info(one).restore_metadata)]
    holders = [
        own
        for one in layers
        for own in (one._parameters, one._buffers, one._non_persistent_buffers_set, vars(one))
    ]
    before = [holder.copy() for holder in holders]
    try:
        for layer in layers:
            restore_layer_on_meta(layer, get_layerwise_info(layer))
        yield
    finally:
        for holder, contents in zip(holders, before, strict=True):
            holder.clear()
            holder.update(contents)
