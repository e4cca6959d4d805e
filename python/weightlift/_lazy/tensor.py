"""The tensor class that stands for stored values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from weightlift._lazy.recipe import Recipe

if TYPE_CHECKING:
    from weightlift._lazy.recorder import Recorder

# After these, a tensor's memory can be read or written without torch.
EXPOSING = (
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy"),
    *("__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "share_memory_"),
)
# These read the values without going through torch's dispatcher.
_READING = ("tolist", "__repr__", "__format__")

_NO_MEMORY = (
    "this tensor from weightlift.torch.load_with has no memory yet; call its data_ptr() before "
    "passing it to an extension"
)


class Cell:
    """The storage that a lazy tensor shares with its views."""

    __slots__ = ("device", "memory", "reads", "recipe", "recorder")

    def __init__(self, recorder: Recorder, recipe: Recipe, device: torch.device) -> None:
        self.recorder, self.recipe, self.device = recorder, recipe, device
        # Once it has memory, the recipe no longer counts: that memory may have been changed.
        self.memory: torch.UntypedStorage | None = None
        self.reads = 0

    @property
    def numel(self) -> int:
        return math.prod(self.recipe.shape)

    def view_like(self, lazy: torch.Tensor) -> torch.Tensor:
        """The real tensor that `lazy` stands for."""
        empty = torch.empty(0, dtype=lazy.dtype, device=self.device)
        return empty.set_(self.memory, lazy.storage_offset(), lazy.shape, lazy.stride())


class Lazy(torch.Tensor):  # type: ignore[misc]
    """A tensor with a real one's shape, strides and type, whose Recorder sees all its uses."""

    _cell: Cell

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def over(cls, cell: Cell, shape: Any, strides: Any, dtype: torch.dtype) -> Lazy:
        """All of a new cell."""
        made: Lazy = cls._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=cell.device
        )
        storage = torch._C.TensorBase.untyped_storage(made)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        return cell.recorder.adopt(made, cell)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next((one for one in args if isinstance(one, Lazy)), None)
        if first is None:
            first = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, Lazy))
        return first._cell.recorder.dispatch(func, args, kwargs or {})

    def become(self, real: torch.Tensor) -> None:
        """From now on this object is `real`, with its own attributes."""
        attributes = dict(vars(self))
        cell = attributes.pop("_cell")
        # This is how nn.Parameter marks a tensor of a subclass.
        kind = torch.nn.Parameter if attributes.pop("_is_param", False) else torch.Tensor
        other = torch.Tensor._make_subclass(kind, real, self.requires_grad)
        torch._C._swap_tensor_impl(self, other)
        other.__class__, other._cell = Lazy, cell  # Torch's C++ may still hold the lazy one.
        self.__class__, self.__dict__ = kind, attributes


class LazySlice(Lazy):
    """As with safetensors' `get_slice`, an index gives a tensor of its own."""

    def __getitem__(self, index: Any) -> torch.Tensor:
        return super().__getitem__(index).clone(memory_format=torch.contiguous_format)


class EagerSlice(LazySlice):
    """A LazySlice of which an index gives a real tensor, read at once."""

    def __getitem__(self, index: Any) -> torch.Tensor:
        part = super().__getitem__(index)
        return self._cell.recorder.values(part, "a quantiser") if isinstance(part, Lazy) else part


def _on_real_tensor(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.Tensor, name))
    def method(self: Lazy, *args: Any, **kwargs: Any) -> Any:
        recorder = self._cell.recorder
        real = recorder.expose(self, name) if name in EXPOSING else recorder.values(self, name)
        with recorder.using([real]):
            return getattr(real, name)(*args, **kwargs)

    return method


for _name in EXPOSING + _READING:
    if hasattr(torch.Tensor, _name):
        setattr(Lazy, _name, _on_real_tensor(_name))
