"""Runs a caller's loading code with its writes left out, to learn which slices it takes."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightlift._fill import Scan, Shard
from weightlift._lazy import guard, jobs
from weightlift._lazy.recorder import Recorder
from weightlift._lazy.tensor import Lazy
from weightlift._torch_tensors import local, obstacle

_SET_DATA = torch.Tensor.data.__set__
_one_at_a_time = threading.RLock()


def rehearse(
    load_weights: Callable[[Iterator[tuple[str, torch.Tensor]]], object], scan: Scan
) -> dict[str, list[Shard]]:
    """The boxes that it would copy, with no addresses. Values that it needs are read."""
    recorder = _Rehearsal()
    registry = torch.nn.modules.module
    try:
        with (
            registry.register_module_parameter_registration_hook(recorder.keep_the_old),
            registry.register_module_buffer_registration_hook(recorder.keep_the_old),
            _telling_its_threads(recorder),
            guard.on_each_thread(recorder, _modes),
        ):
            load_weights((name, recorder.stored(scan, name)) for name in scan.tensors)
    finally:
        recorder.abandon()
    return recorder.copied


class _Rehearsal(Recorder):
    """Tells the tensors that the caller's code makes, which it may write, from those it finds."""

    def __init__(self) -> None:
        super().__init__()
        self.copied: dict[str, list[Shard]] = {}
        self.threads = weakref.WeakSet([threading.current_thread()])
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def holds_back(self) -> bool:
        """Whether it applies to this thread. Others may be serving the model meanwhile."""
        return not self.closed and threading.current_thread() in self.threads

    def is_found(self, tensor: Any) -> bool:
        if not torch.is_tensor(tensor) or isinstance(tensor, Lazy):
            return False
        return bool(obstacle(tensor)) or local(tensor).untyped_storage() not in self._fresh

    def keep_the_old(self, module: torch.nn.Module, name: str, new: Any) -> Any:
        return getattr(module, name, new) if self.holds_back() else new

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not (self.closed or self.holds_back()):
            raise RuntimeError(
                "an update's weights cannot go to a thread that was started before it"
            )
        return super().dispatch(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        formal = func._schema.arguments
        given = [*zip(formal, args, strict=False), *((a, kwargs.get(a.name)) for a in formal)]
        written = tree_leaves(
            [value for a, value in given if a.alias_info and a.alias_info.is_write]
        )
        written = [one for one in written if one is not None]
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], Lazy):
            into, source = args[:2]
            if torch.broadcast_shapes(into.shape, source.shape) != into.shape:
                raise RuntimeError(
                    f"size mismatch: cannot copy {list(source.shape)} into {list(into.shape)}"
                )
            if self._note_copy(into, source) and self.is_found(into):
                return into
        if any(map(self.is_found, written)):
            for source in tree_leaves((args, kwargs)):
                self._note_copy(source, source)
            return (
                None
                if not func._schema.returns
                else written[0]
                if len(written) == 1
                else tuple(written)
            )
        result = func(*args, **kwargs)
        if not any(one.alias_info for one in func._schema.returns):
            made = [
                one for one in tree_leaves(result) if torch.is_tensor(one) and not obstacle(one)
            ]
            self._fresh.update(local(one).untyped_storage() for one in made)
        return result

    def _note_copy(self, into: Any, source: Any) -> bool:
        if not isinstance(source, Lazy) or not source.numel():
            return False
        for dtype in into.dtype, source.dtype:
            like = torch.empty(source.shape, dtype=dtype, device="meta")
            if found := self.pieces(source, like):
                for _, name, box in found[1]:
                    self.copied.setdefault(name, []).append(
                        jobs.shard_of(box, found[0], 0, 0, True)
                    )
                return True
        self.values(source, "copy_")
        return True


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, rehearsal: _Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._rehearsal.holds_back():
            return func(*args, **kwargs or {})
        return self._rehearsal.run(func, args, kwargs or {})


class _Assignments(TorchFunctionMode):  # type: ignore[misc]
    """For what does not pass through the dispatcher."""

    def __init__(self, rehearsal: _Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._rehearsal.holds_back():
            return func(*args, **kwargs or {})
        if func == _SET_DATA and self._rehearsal.is_found(args[0]):
            self._rehearsal._note_copy(args[1], args[1])
            return None
        if func in (torch.Tensor.numpy, torch.Tensor.__array__) and self._rehearsal.is_found(
            args[0]
        ):
            args = args[0].clone(), *args[1:]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _modes(rehearsal: _Rehearsal) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if rehearsal.holds_back():
            stack.enter_context(_Assignments(rehearsal))
            stack.enter_context(_Operators(rehearsal))
        yield


@contextlib.contextmanager
def _telling_its_threads(rehearsal: _Rehearsal) -> Iterator[None]:
    """Python does not record which thread has started another."""

    def start(thread: threading.Thread) -> None:
        if rehearsal.holds_back():
            rehearsal.threads.add(thread)
        usual(thread)

    with _one_at_a_time:
        usual = threading.Thread.start
        threading.Thread.start = start  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            threading.Thread.start = usual  # type: ignore[method-assign]
