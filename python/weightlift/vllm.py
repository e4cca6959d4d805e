"""The trainer's side of vLLM's weight-transfer backend `weightlift`. Importing it registers it.

engine = WeightTransferTrainerFactory.trainer_init(
    weightlift.vllm.TrainerInitInfo(group, rank=rank), client=client, source=ModuleSource(model)
)
engine.send_weights()
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from weightlift import _group, _save, _torch_placements, _torch_save
from weightlift._torch_state import Entry
from weightlift._update.publisher import Publisher

__all__ = ["TrainerEngine", "TrainerInitInfo"]


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """`group` has all the trainer's ranks, and is None for a trainer of one."""

    backend: ClassVar[str] = "weightlift"
    group: Any = None
    allow_overflow: bool = False


class TrainerEngine(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Publishes the source's local pieces, and has vLLM's workers take that version."""

    init_info_cls = TrainerInitInfo
    publisher: Publisher

    @classmethod
    def trainer_init(
        cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None
    ) -> TrainerEngine:
        if source is None:
            raise ValueError("the backend weightlift needs a `source`")
        engine = cls(
            client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank
        )
        engine.publisher = Publisher(init_info.group)
        told = {"address": engine.publisher.address, "allow_overflow": init_info.allow_overflow}

        def introduce() -> None:
            if engine.is_sender:
                client.init_weight_transfer_engine(told)

        _group.share(engine.publisher._ranks, introduce)
        return engine

    def send_weights(self) -> None:
        """All ranks make this call, and an error is raised on all."""
        version = self.publisher._publish(self._contents)

        def drive() -> None:
            if self.is_sender:
                self.client.start_weight_update()
                self.client.update_weights({"version": version})
                self.client.finish_weight_update()

        _group.share(self.publisher._ranks, drive)

    def shutdown(self) -> None:
        self.publisher.close()

    def _contents(self) -> _save.Contents:
        source = self.source
        if type(source) is base.ModuleSource:
            return _torch_save.contents_of(source._module, "", leads=False)
        is_local = source.implements_iter_local()
        pieces = source.iter_local() if is_local else source.iter_full()
        # A source may reuse a tensor's memory for the next.
        contents = _torch_save.of_entries(
            {name: Entry(one.detach().to("cpu", copy=True)) for name, one in pieces}
        )
        declared = {meta.name: meta for meta in source.metadata} if is_local else {}
        contents.tensors = [self._placed(one, declared.get(one.name)) for one in contents.tensors]
        return contents

    def _placed(self, piece: _save.Tensor, meta: Any) -> _save.Tensor:
        from torch.distributed.tensor import Replicate, Shard

        if meta is None or meta.placements is None:
            return piece
        coordinate: list[int] = []
        index = meta.owners.index(self.rank)
        for size in reversed(meta.mesh_shape):
            index, at = divmod(index, size)
            coordinate.insert(0, at)
        placements = [
            Shard(one.dim) if isinstance(one, base.Shard) else Replicate()
            for one in meta.placements
        ]
        origin, shape = _torch_placements.box_of(
            meta.shape, placements, meta.mesh_shape, coordinate
        )
        if shape != piece.shape and (piece.boxes or 0 not in shape):
            raise ValueError(
                f'the source gives "{piece.name}" as {list(piece.shape)}, '
                f"but declares this rank's piece to be {list(shape)}"
            )
        return piece._replace(
            shape=meta.shape, boxes=[box._replace(origin=origin) for box in piece.boxes]
        )


WeightTransferTrainerFactory.register_engine("weightlift", TrainerEngine)
