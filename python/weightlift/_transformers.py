"""Finds what `from_pretrained` would give a model of transformers.

A twin of the model is loaded by transformers' own code from lazy tensors. Its parameters then take
no memory, and say which stored boxes make each of them, whatever the renaming or conversion.
"""

import contextlib
import copy
import dataclasses
import logging
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from weightlift import _frameworks, _torch_hooks, _torch_targets
from weightlift._fill import Stored
from weightlift._lazy import guard
from weightlift._torch_contents import Contents
from weightlift._torch_targets import WRAPPED, Match, Names
from weightlift._torch_tensors import is_dtensor, view_key


def match(
    whole: Any, contents: Contents, names: Names | None, strict: bool, has_init: bool
) -> Match:
    """As `_torch_targets.match`, and for such a model after converting `contents`."""

    def plainly() -> Match:
        def is_filled(name: str) -> bool:
            return has_init or name in contents.defaults

        return _torch_targets.match(whole, contents.tensors, names, strict, is_filled)

    modelling = sys.modules.get("transformers.modeling_utils")
    if names is not None or modelling is None or not isinstance(whole, modelling.PreTrainedModel):
        return plainly()
    if getattr(whole.config, "quantization_config", None) is not None:
        return plainly()  # Its quantiser has made modules of its own.
    try:
        twin, found = _load_twin(whole, contents)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # A class that its config alone cannot build may still be stored under its own keys.
        try:
            return plainly()
        except RuntimeError as refusal:
            raise refusal from error
    with _torch_hooks.restored_on_failure(whole), _without_leftovers(whole, twin):
        _untie(whole, twin)
        _convert(whole, twin, found, contents)
        try:
            result = plainly()
        except _torch_hooks.HookError as error:  # Its load_state_dict knows of no conversions.
            raise _torch_targets.refusal(whole, [str(error)]) from None
    # After to_empty(), computed buffers have memory and no values.
    buffers = {name.replace(WRAPPED, "") for name, _ in whole.named_buffers()}
    buffers -= whole.state_dict(keep_vars=True).keys()
    computed = [
        (slot.tensor, values)
        for slot in result.slots
        if slot.name in buffers and not (slot.tensor.is_meta or is_dtensor(slot.tensor))
        if (values := contents.defaults.get(slot.name)) is not None
        and values.shape == slot.tensor.shape
    ]
    return dataclasses.replace(result, constants=result.constants + computed)


def _load_twin(model: Any, contents: Contents) -> tuple[Any, dict[str, Any]]:
    kind: Any = next(one for one in type(model).__mro__ if not one.__module__.startswith("torch."))
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    # Widening rounds nothing, so each parameter still gets the one cast that it needs.
    dtypes = {one.dtype for one in model.parameters() if one.is_floating_point()}
    with _quiet(), torch.device("cpu"), guard.watching(contents.recorder):
        twin, found = kind.from_pretrained(
            None,
            config=config,
            state_dict={name: contents.whole(name) for name in contents.tensors},
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            attn_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    contents.recorder.settle_all("a conversion")
    return twin, found


def _untie(model: Any, twin: Any) -> None:
    """Transformers leaves tensors untied that are stored with different values."""
    theirs = dict(twin.named_parameters(remove_duplicate=False))
    first: dict[int, str] = {}
    for key, tensor in list(model.named_parameters(remove_duplicate=False)):
        other = first.setdefault(id(tensor), key)
        # Only then can nothing else, such as an optimiser or FSDP, depend on the tie.
        if tensor.is_meta and not is_dtensor(tensor) and {key, other} <= theirs.keys():
            tied_by_library = key in getattr(model, "all_tied_weights_keys", {})
            if tied_by_library and theirs[key] is not theirs[other]:
                path, _, name = key.rpartition(".")
                fresh = torch.nn.Parameter(torch.empty_like(tensor), tensor.requires_grad)
                setattr(model.get_submodule(path), name, fresh)
                model.all_tied_weights_keys = {
                    k: v for k, v in model.all_tied_weights_keys.items() if k != key
                }


@contextlib.contextmanager
def _without_leftovers(model: Any, twin: Any) -> Iterator[None]:
    """Hides the plain attributes that transformers itself leaves on the meta device."""
    ours = {path.replace(WRAPPED, ""): module for path, module in model.named_modules()}
    hidden = [
        (vars(ours[path]), name, vars(ours[path]).pop(name))
        for path, module in twin.named_modules()
        for name, value in vars(module).items()
        if torch.is_tensor(value) and value.is_meta and path in ours and name in vars(ours[path])
    ]
    yield
    for holder, name, value in hidden:
        holder[name] = value


def _convert(model: Any, twin: Any, found: dict[str, Any], contents: Contents) -> None:
    stored, ours = contents.tensors, model.state_dict(keep_vars=True)
    state = twin.state_dict(keep_vars=True)
    mismatched = {key: tuple(shape) for key, shape, _ in found["mismatched_keys"]}
    absent = set(found["missing_keys"]) | mismatched.keys()
    tensors: dict[str, Stored] = {}
    offered: set[tuple[int, Hashable]] = set()
    for key, values in state.items():
        if key in absent or not torch.is_tensor(values):
            continue
        pair = id(values), view_key(ours[key]) if torch.is_tensor(ours.get(key)) else None
        if pair in offered:
            continue  # Tied in both, so one name is enough.
        offered.add(pair)
        dtype = _frameworks.name_of(values.dtype)
        if dtype is not None and dtype != "F4":
            tensors[key] = Stored(dtype, tuple(values.shape))
            contents.converted[key] = values.detach()
    # The model may have been given other modules than its config describes.
    for key in ours.keys() & stored.keys():
        if key in absent or key not in state:
            tensors[key] = stored[key]
    for key, shape in mismatched.items():
        if key in ours and ours[key].shape != shape:
            tensors.setdefault(key, Stored("F32", shape))  # Only to be refused.
    for key in sorted(set(found["unexpected_keys"]) - ours.keys()):
        tensors[key] = Stored("U8", ())
    contents.tensors = tensors
    for path, module in twin.named_modules(remove_duplicate=False):
        for name, values in (vars(module) | module._parameters | module._buffers).items():
            key = f"{path}.{name}".removeprefix(".")
            if torch.is_tensor(values) and not values.is_meta and key not in tensors:
                contents.defaults[key] = values.detach()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The twin's report and progress bar would speak of a model that the caller does not have."""
    settings = sys.modules["transformers"].utils.logging
    level, has_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity(logging.ERROR)
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(level)
        if has_bars:
            settings.enable_progress_bar()
