"""Decides, for each operation on a lazy tensor, whether to record it or to read."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from weightlift import _fill, _frameworks
from weightlift._fill import Scan
from weightlift._lazy import jobs, recipe
from weightlift._lazy.boxes import NotBoxesError, row_major
from weightlift._lazy.locks import CAN_LOCK, Locks
from weightlift._lazy.pending import Pending, Region, Write
from weightlift._lazy.reader import Reader
from weightlift._lazy.recipe import Piece
from weightlift._lazy.tensor import Cell, Lazy
from weightlift._torch_tensors import extent, local, new_storage, obstacle

F = TypeVar("F", bound=Callable[..., Any])

aten = torch.ops.aten
_CPU = torch.device("cpu")
_make_subclass = torch.Tensor._make_subclass
_FACTORIES = """
    empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided
    new_zeros new_ones new_full is_same_size
"""
# A view that is read more often than this is probably one of many.
_MOST_PARTIAL_READS = 2
_LARGE_READ_BYTES = 256 << 10
_FEWEST_TO_PRUNE = 256


def _exclusive(method: F) -> F:
    """Takes the recorder's lock, and hides its own calls from every guard."""

    @functools.wraps(method)
    def locked(self: Recorder, *args: Any) -> Any:
        with self._lock, torch._C.DisableTorchFunction():
            return method(self, *args)

    return locked  # type: ignore[return-value]


class Recorder:
    """Owns the lazy tensors of one load and its pending copies. Thread-safe.

    A copy is put off only while a guard watches the thread that makes it.
    """

    def __init__(self) -> None:
        # Has a `keeper` on each thread with a guard, which sets `may_defer` around a plain copy.
        self.guarded = threading.local()
        self.closed = False
        # Why no copy can be put off any more, if that is so.
        self.why_eager = "" if CAN_LOCK else f"torch {torch.__version__}, which cannot lock memory"
        self.read: Counter[str] = Counter()  # The bytes that were read at once, by cause.
        self.large_reads = 0
        self._lock = threading.RLock()
        self._locks = Locks()
        self._pending = Pending(self._locks)
        self.reader = Reader()
        self._made: list[weakref.ref[Lazy]] = []
        self._most_made = _FEWEST_TO_PRUNE
        self._exposed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @_exclusive
    def stored(self, scan: Scan, name: str, kind: type[Lazy] = Lazy) -> torch.Tensor:
        """A tensor of the checkpoint. Each call gives one with a storage of its own."""
        stored = scan.tensors[name]
        try:
            dtype, own = _frameworks.torch_dtype(stored.dtype), recipe.of_stored(scan, name)
        except ValueError as error:
            raise ValueError(f"cannot load {name!r}: {error}") from None
        if 0 in own.shape:
            return torch.empty(own.shape, dtype=dtype, device=_CPU)
        return kind.over(Cell(self, own, _CPU), own.shape, row_major(own.shape), dtype)

    def adopt(self, lazy: Lazy, cell: Cell) -> Lazy:
        lazy._cell = cell
        with self._lock:
            self._made.append(weakref.ref(lazy))
            if len(self._made) > self._most_made:
                self._made = [ref for ref in self._made if ref() is not None]
                self._most_made = 2 * len(self._made) + _FEWEST_TO_PRUNE
        return lazy

    def views(self, cell: Cell, result: Any) -> Any:
        """Makes lazy tensors of a view's result, which has their geometry. Dispatch must be off."""
        if isinstance(result, torch.Tensor):
            return self.adopt(_make_subclass(Lazy, result), cell)
        return type(result)(self.adopt(_make_subclass(Lazy, one), cell) for one in result)

    @_exclusive
    def copy(self, into: torch.Tensor, source: Lazy) -> bool:
        """Puts off a copy that is a guarded call's last step, if it can be put off."""
        if self.why_eager or into.is_conj() or into.is_neg() or not self._is_hidden(into):
            return False
        write = self._write(into, source)
        if write is None or (write.region.axes and write.region.repeats_itself()):
            return False
        if earlier := self._pending.take(write.region):
            partial = [one for one in earlier if one.region != write.region]
            self._run(partial, "copy_ into part of an earlier copy_")
        self._pending.add(write)
        return True

    @contextlib.contextmanager
    def using(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Lets torch at these settled tensors, though the rest of their storage may be pending."""
        with torch._C.DisableTorchFunction():
            storages = [local(one).untyped_storage() for one in tensors if not obstacle(one)]
        with self._unlocked(storages):
            yield

    @_exclusive
    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = _handler(func)(self, func, args, kwargs)
        return self._compute(func, args, kwargs) if result is NotImplemented else result

    @_exclusive
    def values(self, lazy: Lazy, why: str) -> torch.Tensor:
        """A real tensor with the same values and strides, to be read and not written."""
        cell = lazy._cell
        if cell.memory is None and lazy.numel() < cell.numel and cell.reads < _MOST_PARTIAL_READS:
            cell.reads += 1
            storage = new_storage(extent(lazy), cell.device)
            empty = torch.empty(0, dtype=lazy.dtype, device=cell.device)
            real = empty.set_(storage, 0, lazy.shape, lazy.stride())
            write = (
                None
                if not lazy.numel() or self._region(real).repeats_itself()
                else self._write(real, lazy)
            )
            self._run([write] if write else [], why)
            if write or not lazy.numel():
                return real
        real = self._real(lazy)
        self.settle(real, why)
        return real

    @_exclusive
    def settle(self, tensor: torch.Tensor, why: str) -> None:
        """Makes the pending copies into any of this real tensor's memory."""
        if not self._pending or tensor.is_meta:
            return
        if obstacle(tensor):
            self._run(self._pending.take_all(), why)
        elif (own := local(tensor)).numel():
            self._run(self._pending.take(self._region(own)), why)

    @_exclusive
    def expose(self, tensor: torch.Tensor, why: str) -> torch.Tensor:
        """Its storage has all its values from now on, since its use can no longer be seen."""
        if isinstance(tensor, Lazy):
            tensor._cell.recorder.make_real(tensor)
        if tensor.is_meta or obstacle(tensor):
            self.settle(tensor, why)
            return tensor
        storage = local(tensor).untyped_storage()
        self._exposed.add(storage)
        region = Region.of_bytes(self._locks.address(storage), storage.nbytes())
        self._run(self._pending.take(region), why)
        return tensor

    @_exclusive
    def make_real(self, lazy: Lazy) -> None:
        """The object becomes a real tensor, whose values may still be pending."""
        if isinstance(lazy, Lazy):
            with torch.inference_mode(lazy.is_inference()):
                lazy.become(self._real(lazy))

    @_exclusive
    def settle_all(self, why: str) -> None:
        self._run(self._pending.take_all(), why)

    def pieces(self, values: torch.Tensor, into: torch.Tensor) -> tuple[str, list[Piece]] | None:
        """How the engine would make this copy, if it can: the type to deliver, and the pieces."""
        if not isinstance(values, Lazy) or values._cell.memory is not None:
            return None
        own = values._cell.recipe
        delivered = own.cast(values.dtype, into.dtype)
        if delivered is None:
            return None
        axes = tuple(zip(into.shape, values.stride(), into.stride(), strict=True))
        try:
            return delivered, own.pieces(values.storage_offset(), axes, into.storage_offset())
        except NotBoxesError:
            return None

    def close(self, collect: bool) -> list[jobs.Put]:
        """The copies that are left, with those that fill the lazy tensors that are kept."""
        if collect and self._living():
            gc.collect()
        with self._lock, torch._C.DisableTorchFunction():
            kept = self._living()
            cells = {lazy._cell for lazy in kept if lazy._cell.memory is None}
            _fill.check_room("cpu:0", sum(_bytes_of(one) for one in cells if one.device == _CPU))
            for lazy in kept:
                self.make_real(lazy)
            self.closed = True
            return jobs.puts_of(self._pending.take_all())

    def abandon(self) -> None:
        """Forgets the pending copies. Lazy tensors that are left go on reading as they are used."""
        with self._lock:
            self.closed = True
            self._pending.take_all()

    def _living(self) -> list[Lazy]:
        return [lazy for ref in self._made if isinstance(lazy := ref(), Lazy)]

    @contextlib.contextmanager
    def _unlocked(self, storages: Iterable[torch.UntypedStorage]) -> Iterator[None]:
        refs = set(map(weakref.ref, storages))
        with self._lock:
            for ref in refs:
                self._locks.change(ref, users=1)
        try:
            yield
        finally:
            with self._lock:
                for ref in refs:
                    self._locks.change(ref, users=-1)

    def _region(self, tensor: torch.Tensor) -> Region:
        return Region.of(tensor, self._locks.address(tensor.untyped_storage()))

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        base = args[0]
        if not isinstance(base, Lazy):
            return NotImplemented
        with torch._C._DisableTorchDispatch():
            result = func(*args, **kwargs)  # The same geometry, over no memory.
            views = result if isinstance(result, list | tuple) else [result]
            width = base.element_size()
            if all(v.element_size() == width and not (v.is_conj() or v.is_neg()) for v in views):
                return self.views(base._cell, result)
        real = self._real(base)
        self.settle(real, "a view of another type")
        return func(real, *args[1:], **kwargs)

    def _duplicate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`clone`, and `to` another type or device."""
        source = args[0]
        dtype, device = kwargs.get("dtype") or source.dtype, kwargs.get("device") or source.device
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return NotImplemented
        layout = kwargs.get("memory_format") or torch.preserve_format
        with torch._C._DisableTorchDispatch():
            like = torch.empty_like(source, dtype=dtype, device="meta", memory_format=layout)
        if device.type == "meta":
            return like
        return self._joined([source], 0, like, torch.empty(0, device=device).device)

    def _cat(self, func: Any, args: Any, kwargs: Any) -> Any:
        sources, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
        first, stacks = sources[0], func is aten.stack.default
        if (
            not all(isinstance(one, Lazy) for one in sources)
            or not -first.ndim - stacks <= dim < first.ndim + stacks
        ):
            return NotImplemented
        dim %= first.ndim + stacks
        if stacks:
            sources = [self._view(aten.unsqueeze.default, (one, dim), {}) for one in sources]
        kinds = {(s.ndim, s.shape[:dim], s.shape[dim + 1 :], s.dtype, s.device) for s in sources}
        # With more dimensions, the result might be channels-last.
        if len(kinds) > 1 or not all(one.ndim < 4 or one.is_contiguous() for one in sources):
            return NotImplemented
        shape = list(sources[0].shape)
        shape[dim] = sum(one.shape[dim] for one in sources)
        like = torch.empty(shape, dtype=first.dtype, device="meta")
        return self._joined(sources, dim, like, first.device)

    def _joined(
        self, sources: Sequence[Lazy], dim: int, like: torch.Tensor, device: torch.device
    ) -> Any:
        cells = [one._cell for one in sources]
        types = {one._cell.recipe.cast(one.dtype, like.dtype) for one in sources}
        unread = all(cell.memory is None and cell.recorder is self for cell in cells)
        dtype = types.pop()
        if (
            types
            or dtype is None
            or not (unread and like.numel() and device.type in ("cpu", "cuda"))
        ):
            return NotImplemented
        made = recipe.joined([(one._cell.recipe, one) for one in sources], dim, like, dtype)
        try:
            made.whole()
        except NotBoxesError:
            return NotImplemented
        return Lazy.over(Cell(self, made, device), like.shape, like.stride(), like.dtype)

    def _copy(self, func: Any, args: Any, kwargs: Any) -> Any:
        into, source = args[:2]
        if not isinstance(source, Lazy) or isinstance(into, Lazy) or obstacle(into):
            return NotImplemented
        if into.shape != source.shape:
            if (
                source.ndim > into.ndim
                or source.shape != into.shape[into.ndim - source.ndim :]
                or source.numel() != into.numel()
            ):
                return NotImplemented
            source = self._view(aten.expand.default, (source, into.shape), {})
        if into.is_meta or not into.numel():
            return into
        self._demand_guard()
        if not (self.why_eager or getattr(self.guarded, "may_defer", False)):
            return self._compute(func, args, kwargs, "copy_ within another operation")
        if self.why_eager or not self._is_hidden(into):
            why = self.why_eager or "copy_ into memory that is shared outside torch"
            return self._compute(func, args, kwargs, why)
        return into if self.copy(into, source) else NotImplemented

    def _is_hidden(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is reached through torch alone."""
        storage = tensor.untyped_storage()
        if self._locks.has_writes(storage):
            return True
        # A storage that torch cannot resize is also another's, such as NumPy's.
        return storage not in self._exposed and (
            storage in self._own
            or (storage.resizable() and not (tensor.is_cpu and storage.is_shared()))
        )

    def _without_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Under inference_mode, torch passes on what it would otherwise have broken down."""
        return func.decompose(*args, **kwargs)

    def _compute(self, func: Any, args: Any, kwargs: Any, why: str = "") -> Any:
        """Runs the operation on real tensors."""
        why = why or func.overloadpacket.__name__
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"a lazy tensor cannot take `{why}` on a thread that was started before the load"
            )
        formal = func._schema.arguments
        given = [*zip(formal, args, strict=False), *((a, kwargs.get(a.name)) for a in formal)]
        aliased = {id(one) for a, value in given if a.alias_info for one in tree_leaves(value)}
        lazies: dict[int, Lazy] = {}

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, Lazy) and id(tensor) not in aliased:
                return tensor._cell.recorder.values(tensor, why)
            if isinstance(tensor, Lazy):
                lazy, tensor = tensor, tensor._cell.recorder._real(tensor)
                lazy._cell.recorder.settle(tensor, why)
                lazies[id(tensor)] = lazy
            else:
                self._demand_guard()
                self.settle(tensor, why)
            return tensor

        args, kwargs = tree_map_only(torch.Tensor, real, (args, kwargs))
        with self.using(one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)):
            result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: lazies.get(id(t), t), result)

    def _demand_guard(self) -> None:
        if not hasattr(self.guarded, "keeper"):
            self.why_eager = "a thread that was started before the load"
            self.settle_all(self.why_eager)

    def _real(self, lazy: Lazy) -> torch.Tensor:
        """Gives its cell memory, with a pending copy of all its values."""
        cell = lazy._cell
        if cell.memory is None:
            size = _bytes_of(cell)
            storage = new_storage(size, cell.device)
            region = Region.of_bytes(storage.data_ptr(), size)
            own = cell.recipe
            dtype = _frameworks.torch_dtype(own.dtype)
            write = Write(region, weakref.ref(storage), dtype, own.dtype, own.whole())
            self._pending.take(region)  # Those are into memory that has been freed.
            if self.why_eager or self.closed:
                self._run([write], self.why_eager)
            else:
                self._pending.add(write)
            self._own.add(storage)
            cell.memory = storage
        with self._unlocked([cell.memory]):
            return cell.view_like(lazy)

    def _write(self, into: torch.Tensor, source: Lazy) -> Write | None:
        if (found := self.pieces(source, into)) is None:
            return None
        return Write(self._region(into), weakref.ref(into.untyped_storage()), into.dtype, *found)

    def _run(self, writes: Sequence[Write], why: str) -> None:
        if not writes:
            return
        storages = [storage for write in writes if (storage := write.storage()) is not None]
        with torch._C._DisableTorchDispatch(), torch.no_grad(), self._unlocked(storages):
            puts = jobs.puts_of(writes)
            try:
                self.reader.run(puts)
            except BaseException:
                for write in writes:  # The caller may catch this, and must not go on without them.
                    self._pending.add(write)
                raise
        if size := sum(put.nbytes for put in puts):
            self.read[why] += size
            self.large_reads += size >= _LARGE_READ_BYTES


def _bytes_of(cell: Cell) -> int:
    return int(cell.numel * _frameworks.torch_dtype(cell.recipe.dtype).itemsize)


@functools.cache
def _handler(func: Any) -> Callable[[Recorder, Any, Any, Any], Any]:
    """A handler returns NotImplemented for what needs the values."""
    if func.namespace != "aten":
        return Recorder._compute
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return Recorder._decomposed
    if func is aten.is_pinned.default:
        return lambda *_: False
    if func is aten.copy_.default:
        return Recorder._copy
    if func in (aten._to_copy.default, aten.clone.default):
        return Recorder._duplicate
    if func in (aten.cat.default, aten.stack.default):
        return Recorder._cat
    if func.overloadpacket.__name__ in _FACTORIES.split() and not func._schema.is_mutable:
        return Recorder._without_values
    is_view = func.is_view or func is aten._unsafe_view.default
    return Recorder._view if is_view and not func._schema.is_mutable else Recorder._compute
