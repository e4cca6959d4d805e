"""Watches every torch call, so that memory gets its pending copies before it is used."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from weightlift._lazy.tensor import EXPOSING, Lazy

if TYPE_CHECKING:
    from weightlift._lazy.recorder import Recorder

# These use no values. What is not listed here is taken to use all of its arguments'.
_VALUE_FREE = """
    size dim ndimension numel nelement stride storage_offset element_size __len__ is_contiguous
    is_floating_point is_complex is_signed is_inference is_conj is_neg
    get_device requires_grad_ __hash__ __dir__ _is_view register_hook
    detach view view_as narrow select t transpose permute movedim swapaxes squeeze unsqueeze
    unflatten expand expand_as unbind split split_with_sizes chunk as_strided
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full
"""
_PROPERTIES = """
    shape ndim dtype device layout itemsize nbytes data T mT requires_grad grad grad_fn is_leaf
    is_cpu is_cuda is_meta is_sparse is_quantized is_nested _base _version
"""
_GETTERS = frozenset(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split())
# These look at the storage, but not at its values.
_OF_STORAGE = frozenset(
    [torch.Tensor.is_pinned, torch.Tensor.is_shared, torch.Tensor.__dlpack_device__]
)
_HARMLESS = frozenset(
    [
        getattr(owner, name)
        for name in _VALUE_FREE.split()
        for owner in (torch.Tensor, torch)
        if name in dir(torch.Tensor if owner is torch.Tensor else torch._C._VariableFunctions)
        and hasattr(owner, name)
    ]
    + [torch.Tensor.requires_grad.__set__]
)
_SLICING = frozenset(
    getattr(torch.Tensor, name)
    for name in ("narrow", "select", "t", "unsqueeze", "unbind", "chunk")
)
# These change which memory a tensor stands for.
_REBINDING = {"set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "detach_"}
_REBINDING |= {"t_", "transpose_", "swapaxes_", "swapdims_"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_COPY, _GET_ITEM = torch.Tensor.copy_, torch.Tensor.__getitem__
_SET_DATA = torch.Tensor.data.__set__
_BASIC_INDEXES = frozenset([int, type(None), type(...)])


class Guard(TorchFunctionMode):  # type: ignore[misc]
    """The mode of one thread that may use a Recorder's destinations."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A loader makes dozens of calls for each tensor, so the commonest come first.
        if func in _GETTERS:
            return func(args[0])
        if kwargs or func not in _HARMLESS or not _BASIC_INDEXES.issuperset(map(type, args[1:])):
            return self._call(func, args, kwargs or {})
        if args and type(first := args[0]) is Lazy:
            if func in _SLICING and not first.requires_grad:
                with torch._C._DisableTorchDispatch():  # The dispatcher is slow.
                    return first._cell.recorder.views(first._cell, func(*args))
            if func is torch.Tensor.detach:
                _refuse_parameter_subclass()
        return func(*args)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        if func is _GET_ITEM and _is_basic(args[1]):
            return func(*args)
        if self._is_plain_copy(func, args):
            if func is _COPY and _needs_no_checks(*args[:2]) and recorder.copy(*args[:2]):
                torch.autograd.graph.increment_version(args[0])
                return args[0]
            # Only here is the copy the call's last step. Within any other call, torch may go on to
            # use the destination where no guard sees it.
            recorder.guarded.may_defer = True
            try:
                return func(*args, **kwargs)
            finally:
                recorder.guarded.may_defer = False
        if recorder.closed:
            return func(*args, **kwargs)
        if func in _HARMLESS:
            self._settle_sizes([args[1:], kwargs], func.__name__)
        elif func not in _OF_STORAGE:
            self._prepare(func, args, kwargs)
        with recorder.using(_tensors([args, kwargs])):
            return func(*args, **kwargs)

    def _is_plain_copy(self, func: Any, args: Any) -> bool:
        if func is _COPY:
            plain = len(args) > 1 and self._is_own(args[1])
        else:
            plain = (
                func is torch.Tensor.__setitem__ and self._is_own(args[2]) and _is_basic(args[1])
            )
        return plain and type(args[0]) in _PLAIN and not torch._C._len_torch_dispatch_stack()

    def _settle_sizes(self, values: Any, why: str) -> None:
        """A size, an offset or a fill value may be given as a tensor."""
        for tensor in _tensors(values):
            if not isinstance(tensor, Lazy) and tensor.numel() == 1:
                self._recorder.settle(tensor, why)

    def _prepare(self, func: Any, args: Any, kwargs: Any) -> None:
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name == "__getitem__" and _is_basic(args[1]):
            return
        if name == "__setitem__" and _is_basic(args[1]) and not isinstance(args[0], Lazy):
            with torch._C.DisableTorchFunction():
                args = args[0][args[1]], args[2]
        elif name in ("reshape", "flatten", "contiguous") and args and type(args[0]) is not Lazy:
            if args[0].is_contiguous() and "memory_format" not in kwargs:
                return
        elif name in ("to", "type_as", "reshape_as"):
            args, kwargs = args[:1], {}
        elif name == "__get__":
            name = getattr(func.__self__, "__name__", "data_ptr")  # Else __cuda_array_interface__.

        tensors = list(_tensors([args, kwargs]))
        if func == _SET_DATA or name in _REBINDING or kwargs.get("out") is not None:
            for tensor in filter(self._is_own, tensors):
                recorder.make_real(tensor)
            if func == _SET_DATA:
                return
        for tensor in tensors:
            if name in EXPOSING or name in ("resize_", "resize_as_"):
                recorder.expose(tensor, name)
            elif not isinstance(tensor, Lazy):
                recorder.settle(tensor, name)
            elif name == "tolist" and self._is_own(tensor):
                recorder.expose(tensor, name)

    def _is_own(self, value: Any) -> bool:
        return isinstance(value, Lazy) and value._cell.recorder is self._recorder


def watching(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    """Guards this thread, and each one that is started meanwhile until it ends."""
    return on_each_thread(recorder, Guard)


@contextlib.contextmanager
def on_each_thread(recorder: Recorder, mode: Callable[[Any], Any]) -> Iterator[None]:
    """As `watching`, with the context manager `mode(recorder)` in a Guard's place."""
    usual = threading.getprofile()

    def begin(*_: Any) -> None:
        sys.setprofile(usual)
        recorder.guarded.keeper = _Keeper(mode(recorder))

    threading.setprofile(begin)  # Python has no other hook for the start of a thread.
    try:
        with mode(recorder) as recorder.guarded.keeper:
            yield
    finally:
        del recorder.guarded.keeper
        threading.setprofile(usual)


class _Keeper:
    """Leaves a mode as its thread ends. Else torch would drop it after Python has let go."""

    def __init__(self, mode: Any) -> None:
        self._thread = threading.get_ident()
        self._guard = mode
        mode.__enter__()

    def __del__(self) -> None:
        if self._thread == threading.get_ident():
            self._guard.__exit__(None, None, None)


def _needs_no_checks(into: torch.Tensor, source: Lazy) -> bool:
    """Whether torch would only copy: with no broadcast, no gradient and nothing to refuse."""
    return (
        (into.is_cpu or into.is_cuda)
        and into.layout is torch.strided
        and not (into.is_nested or into.is_quantized)
        and into.shape == source.shape
        and into.numel() > 0
        and not (torch.is_grad_enabled() and (into.requires_grad or source.requires_grad))
        and (torch.is_inference_mode_enabled() or not into.is_inference())
    )


def _refuse_parameter_subclass() -> None:
    """Given a tensor of a subclass, nn.Parameter would ignore the class that is asked for."""
    caller = sys._getframe(2)
    if caller.f_code is torch.nn.Parameter.__new__.__code__:
        kind = caller.f_locals["cls"]
        if kind is not torch.nn.Parameter:
            raise TypeError(
                f"a {kind.__name__} cannot be made of a lazy tensor; call its data_ptr() first, "
                "which makes it a real one"
            )


def _is_basic(index: Any) -> bool:
    """Whether the index gives a view, and reads no tensor."""
    for one in index if type(index) is tuple else (index,):
        parts = (one.start, one.stop, one.step) if type(one) is slice else (one,)
        if not _BASIC_INDEXES.issuperset(map(type, parts)):
            return False
    return True


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, slice):
            yield from _tensors([value.start, value.stop, value.step])
        elif isinstance(value, dict):
            yield from _tensors(value.values())
