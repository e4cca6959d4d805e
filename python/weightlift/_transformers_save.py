"""Finds what `save_pretrained` would write for a model of transformers, with no gather.

transformers' own conversions run on lazy tensors, which then say which boxes of the model's tensors
make each stored one.
"""

import copy
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from weightlift import _frameworks, _save, _torch_save, _torch_state
from weightlift._fill import Scan, Stored
from weightlift._lazy import jobs
from weightlift._lazy.boxes import Box, NotBoxesError, boxes
from weightlift._lazy.reader import Reader
from weightlift._lazy.recorder import Recorder
from weightlift._torch_state import Entry
from weightlift._torch_tensors import is_dtensor

_DTYPES = {
    "f32": "float32",
    "fp32": "float32",
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}


def contents_of(model: Any, dtype: str, leads: bool) -> _save.Contents:
    state = _own_state(model)
    buffers = {id(buffer) for buffer in model.buffers()}
    entries = {key: Entry(tensor, is_buffer=id(tensor) in buffers) for key, tensor in state.items()}
    contents = _torch_save.of_entries(entries)
    try:
        contents.tensors = list(_converted(model, {one.name: one for one in contents.tensors}))
    except NotBoxesError:
        if any(map(is_dtensor, state.values())):
            raise ValueError(
                f"the stored form of {type(model).__name__} is computed from whole tensors, "
                "which no rank has; "
                "pass model.state_dict() to save it under the model's own names"
            ) from None
        contents = _torch_save.of_entries(
            {key: Entry(one) for key, one in revert_weight_conversion(model, state).items()}
        )
    if leads:
        contents.companions = _companions(model, dtype)
    return contents


def _own_state(model: Any) -> dict[str, torch.Tensor]:
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("the model has adapters; merge them first, or call its save_pretrained")
    state = None
    if (quantiser := getattr(model, "hf_quantizer", None)) is not None:
        state, metadata = quantiser.get_state_dict_and_metadata(model)
        if metadata or not quantiser.is_serializable():
            raise ValueError(
                "only its save_pretrained can save a model that is quantised in this way"
            )
    state = {
        key.replace("_orig_mod.", ""): one
        for key, one in (state or model.state_dict(keep_vars=True)).items()
    }
    kept = state.keys() - (model._keys_to_ignore_on_save or ())
    copies = getattr(model, "all_tied_weights_keys", {})
    distinct = _torch_state.untied(
        {key: state[key] for key in sorted(kept, key=lambda key: (key in copies, key))}
    )
    return {key: tensor for key, tensor in state.items() if key in distinct}


class _Live:
    """Stands in for a Scan, to a Recorder."""

    def __init__(self, tensors: Mapping[str, _save.Tensor]) -> None:
        self.tensors = {
            name: Stored(
                one.dtype, (*one.shape[:-1], 2 * one.shape[-1]) if one.dtype == "F4" else one.shape
            )
            for name, one in tensors.items()
        }


class _NoValues(Reader):
    def run(self, puts: Iterable[jobs.Put]) -> None:
        if any(True for _ in puts):
            raise NotBoxesError


def _converted(model: Any, own: Mapping[str, _save.Tensor]) -> Iterator[_save.Tensor]:
    """Raises NotBoxesError if a conversion does more than move elements."""
    recorder, scan = Recorder(), cast(Scan, _Live(own))
    recorder.reader = _NoValues()
    lazy = {name: recorder.stored(scan, name) for name in own}
    unchanged = {id(tensor): own[name] for name, tensor in lazy.items()}
    for name, values in revert_weight_conversion(model, lazy).items():
        if id(values) in unchanged:
            yield unchanged[id(values)]._replace(name=name)
            continue
        shape, parts = tuple(values.shape), []
        dtype = _frameworks.name_of(values.dtype)
        into = torch.empty(shape, dtype=values.dtype, device="meta")
        found = recorder.pieces(values, into) if values.numel() else (dtype, [])
        if found is None or dtype is None:
            raise NotBoxesError
        for _, source, piece in found[1]:
            if own[source].dtype != dtype:
                raise NotBoxesError
            parts += [
                box
                for held in own[source].boxes
                for box in _moved(held, piece, shape, values.itemsize)
            ]
        yield _save.Tensor(name, dtype, shape, parts)


def _moved(
    held: _save.Box, piece: Box, shape: tuple[int, ...], itemsize: int
) -> Iterator[_save.Box]:
    """What `held` has of a piece of its tensor, as boxes of the stored one that it goes to."""
    start, first, axes = piece.to, 0, []
    for dim, (at, size) in enumerate(zip(held.origin, held.shape, strict=True)):
        begin = max(at, piece.origin[dim])
        if (count := min(at + size, piece.origin[dim] + piece.extent[dim]) - begin) <= 0:
            return
        start += (begin - piece.origin[dim]) * piece.strides[dim]
        first += (begin - at) * held.strides[dim]
        axes.append((count, piece.strides[dim], held.strides[dim]))
    for box in boxes(shape, start, tuple(axes)):
        address = held.address + (first + box.to) * itemsize
        yield held._replace(
            origin=box.origin, shape=box.extent, strides=box.strides, address=address
        )


def _companions(model: Any, dtype: str) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    vars(config).pop("transformers_weights", None)
    config.dtype = (
        _DTYPES.get(dtype.lower(), dtype.lower())
        if dtype not in ("", "keep")
        else str(model.dtype).removeprefix("torch.")
    )
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        return {
            file.name: file.read_text("utf-8") for file in Path(folder).iterdir() if file.is_file()
        }
