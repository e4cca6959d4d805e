"""Finds out what a module's load hooks would do with a checkpoint, before any of it is read.

torch's own `load_state_dict` runs on placeholders, which have a shape and a type but no values,
and its copies are noted instead of made. That covers hooks that rename, drop or add entries. One
that needs values, of the checkpoint or of the module, ends the rehearsal.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from weightlift import _frameworks
from weightlift._fill import Stored
from weightlift._torch_tensors import is_dtensor, obstacle, storage_key, view_key

CURE = (
    "Such a hook cannot run on meta tensors, DTensors or a model of transformers, or with names=. "
    "Pass the module's state_dict() to load without its hooks"
)

# Without a rehearsal, load_into already does all that these do.
_PLAIN_LOADS = (
    Module._load_from_state_dict,
    torch.nn.modules.batchnorm._NormBase._load_from_state_dict,
)
_PLAIN_HOOKS = ("torch.distributed.fsdp._fully_shard.", "torch.distributed.algorithms._checkpoint.")

# The methods and attributes of a tensor that neither read nor write its values.
_VALUE_FREE = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "element_size", "layout"}
    | {"is_floating_point", "device", "is_cpu", "is_cuda", "requires_grad", "data", "detach"}
)


class Copy(NamedTuple):
    """A stored tensor that goes into one of the module's."""

    key: str
    tensor: torch.Tensor
    source: str


@dataclass
class Outcome:
    """What `load_state_dict` would do."""

    copies: list[Copy]
    missing: list[str]
    unexpected: list[str]
    # Tensors that take values which a hook has made up, such as a default, and those values.
    constants: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class HookError(Exception):
    """Says which module cannot be loaded, and why."""

    def __init__(self, message: str, needs_values: bool = True) -> None:
        super().__init__(message)
        self.needs_values = needs_values  # Else the hook has failed by itself.


def has_hooks(root: Module) -> bool:
    """Whether loading may be more than a copy into each entry of `root.state_dict()`."""
    return _overrides(root, "load_state_dict") or any(
        _has_load_hooks(module) or _has_save_hooks(module) for module in root.modules()
    )


@contextlib.contextmanager
def restored_on_failure(root: Module) -> Iterator[None]:
    """Takes back the attributes, parameters and buffers that hooks have assigned."""
    holders = [
        holder
        for module in root.modules()
        for holder in (vars(module), module._parameters, module._buffers, module._modules)
        if isinstance(holder, dict)
    ]
    before = [dict(holder) for holder in holders]
    try:
        yield
    except BaseException:
        for holder, items in zip(holders, before, strict=True):
            holder.clear()
            holder.update(items)
        raise


def rehearse(
    root: Module, sources: Mapping[str, str], stored: Mapping[str, Stored], owned: set[Hashable]
) -> Outcome:
    """Runs all but the post hooks, and writes to no tensor. Raises HookError.

    `sources` has the stored name for each key of the state dict that is passed in, and `owned` the
    `storage_key` of each tensor of the module.
    """
    rehearsal = _Rehearsal(root, owned)
    state = {key: _Placeholder.of(key, name, stored[name]) for key, name in sources.items()}
    watched = list(map(weakref.ref, state.values()))
    outcome = rehearsal.run(state)
    del state
    if any(alive() is not None for alive in watched):
        gc.collect()
    for kept in watched:
        if (placeholder := kept()) is not None:
            keepers = " or ".join(placeholder.seen_by or [_label(root, "")])
            raise HookError(
                f'Cannot load {keepers}: a load hook keeps the stored "{placeholder.source}" '
                f"instead of copying it. {CURE}."
            )
    return outcome


class _Placeholder(torch.Tensor):  # type: ignore[misc]
    key: str
    source: str
    seen_by: list[str]  # The modules whose hooks have had it.

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, key: str, source: str, stored: Stored) -> "_Placeholder":
        try:
            shape = _frameworks.torch_shape(stored.dtype, stored.shape)
            dtype = _frameworks.torch_dtype(stored.dtype)
        except ValueError:  # It is refused later, if a tensor takes it.
            shape, dtype = stored.shape, torch.uint8
        made: _Placeholder = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        made.key, made.source, made.seen_by = key, source, []
        return made

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("load_into gives load hooks no values of the checkpoint")


class _Rehearsal(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, root: Module, owned: set[Hashable]) -> None:
        super().__init__()
        self._root, self._owned = root, set(owned)
        self._outcome = Outcome([], [], [])
        self._current = _label(root, "")
        self._refusal: HookError | None = None  # Kept, since a hook may catch it.

    def run(self, state: dict[str, _Placeholder]) -> Outcome:
        reported: list[Any] = []
        try:
            with self._instrumented(reported.append), self:
                returned = self._root.load_state_dict(state, strict=False)
        except Exception as error:
            failure = f"Cannot load {self._current}: {type(error).__name__}: {error}"
            raise self._refusal or HookError(
                " ".join(failure.split()), needs_values=False
            ) from error
        if self._refusal is not None:
            raise self._refusal
        is_pair = (
            isinstance(returned, tuple) and len(returned) == 2
        )  # An override returns anything.
        if not is_pair and not reported:
            raise HookError(f"Cannot load {self._current}: it loads in its own way. {CURE}.")
        self._outcome.missing, self._outcome.unexpected = map(
            list, returned if is_pair else reported[-1]
        )
        return self._outcome

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__ + ("" if name == "__get__" else "=")
        if name == "is_meta":
            return False  # It will have memory by the time that it is written.
        if name in ("data", "detach") and isinstance(args[0], _Placeholder):
            return args[0]
        if name == "copy_" and len(args) > 1 and self._note_copy(args[0], args[1]):
            return args[0]
        if name == "resize_" and args[1:] == (args[0].shape,):
            return args[0]
        if name not in _VALUE_FREE:
            for value in filter(self._lacks_values, tree_leaves((args, kwargs))):
                stored = isinstance(value, _Placeholder)
                what = f'the stored "{value.source}"' if stored else "a tensor of the model"
                self._refusal = self._refusal or HookError(
                    f"Cannot load {self._current}: a load hook uses `{name}` on {what}, "
                    f"and load_into can only copy. {CURE}."
                )
                raise self._refusal
        return func(*args, **kwargs or {})

    def _lacks_values(self, value: Any) -> bool:
        """Whether it may hold other values now than in a real load."""
        return isinstance(value, _Placeholder) or (
            torch.is_tensor(value) and storage_key(value) in self._owned
        )

    def _note_copy(self, tensor: torch.Tensor, values: Any) -> bool:
        """False unless the load can make this copy later, to the same effect."""
        if isinstance(tensor, _Placeholder) or not torch.is_tensor(values):
            return False
        if isinstance(values, _Placeholder):
            self._owned.add(storage_key(tensor))  # A hook may have just made it.
            self._outcome.copies.append(Copy(values.key, tensor, values.source))
            return True
        if self._lacks_values(values):
            return view_key(values) == view_key(tensor)  # How a hook says that it stays as it is.
        plain = not (values.is_meta or is_dtensor(tensor) or obstacle(tensor))
        if plain and self._lacks_values(tensor):
            self._outcome.constants.append((tensor, values.detach().clone().expand(tensor.shape)))
            return True
        return False

    @contextlib.contextmanager
    def _instrumented(self, report: Callable[[Any], None]) -> Iterator[None]:
        """Tracks which module is loading, and puts `report` in the place of all post hooks."""
        with contextlib.ExitStack() as undo:
            for module in self._root.modules():
                load = functools.partial(self._load, module, module._load_from_state_dict)
                hooks = {0: lambda _, keys: report(keys)} if module is self._root else {}
                undo.enter_context(_replaced(module, "_load_from_state_dict", load))
                undo.enter_context(_replaced(module, "_load_state_dict_post_hooks", hooks))
            if torch.__future__.get_swap_module_params_on_conversion():
                undo.callback(torch.__future__.set_swap_module_params_on_conversion, True)
                torch.__future__.set_swap_module_params_on_conversion(False)
            yield

    def _load(
        self,
        module: Module,
        load: Callable[..., None],
        state: dict[str, Any],
        prefix: str,
        *rest: Any,
    ) -> None:
        outer, self._current = self._current, _label(module, prefix)
        for value in state.values() if _has_load_hooks(module, load) else ():
            if isinstance(value, _Placeholder):
                value.seen_by.append(self._current)
        load(state, prefix, *rest)
        self._current = outer  # After an error it goes on naming the culprit.


@contextlib.contextmanager
def _replaced(module: Module, name: str, value: Any) -> Iterator[None]:
    """Not with setattr, which a wrapper may pass on to the module within."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _label(module: Module, prefix: str) -> str:
    kind = type(module).__name__
    return f'the module "{prefix[:-1]}" ({kind})' if prefix else f"the module {kind}"


def _overrides(module: Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(Module, method)


def _has_load_hooks(module: Module, load: Any = None) -> bool:
    """`load` is its own `_load_from_state_dict`, if that has been replaced."""
    return (
        getattr(load or module._load_from_state_dict, "__func__", None) not in _PLAIN_LOADS
        or _overrides(module, "set_extra_state")
        or not all(map(_is_plain, module._load_state_dict_pre_hooks.values()))
    )


def _has_save_hooks(module: Module) -> bool:
    """With these, the entries of its state dict need not be what `load_state_dict` fills."""
    return (
        _overrides(module, "state_dict")
        or _overrides(module, "_save_to_state_dict")
        or _overrides(module, "get_extra_state")
        or not all(map(_is_plain, module._state_dict_hooks.values()))
    )


def _is_plain(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_PLAIN_HOOKS)


def run_post_hooks(module: torch.nn.Module, result: Any, done: set[int]) -> None:
    """In the order of `load_state_dict`. It is how FSDP2 learns of a parameter's new storage.

    Those of a shared module run once, since it is not loaded again in between.
    """
    done.add(id(module))
    for child in module.children():
        if id(child) not in done:
            run_post_hooks(child, result, done)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, result)
