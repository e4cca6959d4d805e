"""Turns torch's tensors into the memory that a save reads."""

import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from weightlift import _frameworks, _save, _torch_state
from weightlift._torch_state import Entry
from weightlift._torch_targets import local_box
from weightlift._torch_tensors import extent, is_dtensor, local, obstacle


def contents_of(whole: Any, dtype: str, leads: bool) -> _save.Contents:
    """`dtype` is the save's, for a config. Only the rank that `leads` makes one."""
    modelling = sys.modules.get("transformers.modeling_utils")
    inner = whole
    while isinstance(inner, torch.nn.parallel.DistributedDataParallel) or hasattr(
        inner, "_orig_mod"
    ):
        inner = getattr(inner, "_orig_mod", None) or inner.module
    if modelling is None or not isinstance(inner, modelling.PreTrainedModel):
        return of_entries(_torch_state.entries_of(whole))
    from weightlift import _transformers_save

    return _transformers_save.contents_of(inner, dtype, leads)


def of_entries(entries: Mapping[str, Entry]) -> _save.Contents:
    """Waits for the work that is queued on the current streams."""
    tensors, owners = [], []
    meshes: dict[int, int] = {}
    for name, entry in entries.items():
        try:
            described, memory = _describe(name, entry, meshes)
        except ValueError as error:
            raise ValueError(f'cannot take the values of "{name}": {error}') from None
        tensors.append(described)
        owners.append(memory)
    if torch.cuda.is_initialized():
        # Host memory can be the end of a queued copy from the current device.
        for device in {memory.device for memory in owners if memory.is_cuda} | {None}:
            torch.cuda.current_stream(device).synchronize()
    return _save.Contents("pt", tensors, owners)


def _describe(name: str, entry: Entry, meshes: dict[int, int]) -> tuple[_save.Tensor, torch.Tensor]:
    tensor = entry.tensor
    if reason := obstacle(tensor):
        raise ValueError(reason)
    memory = local(tensor)
    if memory.is_meta:
        raise ValueError("it is a meta tensor, which has no values")
    if (dtype := _frameworks.name_of(tensor.dtype)) is None or (dtype == "F4" and not tensor.ndim):
        raise ValueError(f"safetensors has no type for {tensor.dtype}")
    needed = memory.storage_offset() * memory.element_size() + extent(memory)
    if memory.numel() and needed > memory.untyped_storage().nbytes():
        raise ValueError("its storage has been freed")
    memory = memory.detach().resolve_conj().resolve_neg()
    origin, shape = local_box(tensor)
    mesh = _save.FIRST_COUNTS if entry.is_buffer else 0
    if is_dtensor(tensor):
        if (key := id(tensor.device_mesh)) not in meshes:
            meshes[key] = 2 + zlib.crc32(repr(tensor.device_mesh.mesh.tolist()).encode())
        mesh = meshes[key]
    gpu = str(memory.device) if memory.is_cuda else ""
    boxes = (
        []
        if 0 in shape
        else [_save.Box(origin, shape, memory.stride(), memory.data_ptr(), gpu, mesh)]
    )
    return _save.Tensor(name, dtype, tuple(tensor.shape), boxes, entry.keeps_dtype), memory
