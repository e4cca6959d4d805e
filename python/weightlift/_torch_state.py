"""Nested state, such as an optimiser's, as named tensors and back.

A tensor's name is its path, joined by dots. Whatever holds no tensor is one value, and is stored as
the bytes of its JSON under its path and VALUE.
"""

import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from weightlift import _frameworks, _json_values
from weightlift._fill import Stored
from weightlift._torch_targets import Names, stored_name
from weightlift._torch_tensors import view_key

VALUE = "#json"


class Entry(NamedTuple):
    """One tensor to save."""

    tensor: torch.Tensor
    keeps_dtype: bool = False
    is_buffer: bool = False


def entries_of(whole: Any) -> dict[str, Entry]:
    """Of tensors that are tied within one module or state dict, only the first."""
    if not (isinstance(whole, Mapping) or _is_stateful(whole)):
        raise TypeError(f"expected a module or a state dict, not {type(whole).__name__}")
    entries: dict[str, Entry] = {}
    for name, entry in _walk(whole, "", keeps_dtype=False):
        if entries.setdefault(name, entry) is not entry:
            raise ValueError(f'two entries would both be saved as "{name}"')
    return entries


def untied(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Without the tensors that are the very same as an earlier one."""
    first: dict[Hashable, Any] = {}
    return {
        key: value
        for key, value in state.items()
        if not (torch.is_tensor(value) and value.numel())
        or first.setdefault((view_key(value), value.shape, value.is_conj(), value.is_neg()), key)
        == key
    }


def is_nested(whole: Any, stored: Mapping[str, Stored]) -> bool:
    """Whether loading it takes a Restoration."""
    if isinstance(whole, torch.nn.Module):
        values = [name.removesuffix(VALUE) for name in stored if name.endswith(VALUE)]
        return bool(values) and not whole.state_dict().keys().isdisjoint(values)
    if isinstance(whole, Mapping):
        return not all(map(torch.is_tensor, whole.values()))
    return _is_stateful(whole)


def _walk(value: Any, path: str, keeps_dtype: bool) -> Iterator[tuple[str, Entry]]:
    if (tensor := _as_tensor(value)) is not None:
        yield path, Entry(tensor, keeps_dtype)
    elif isinstance(value, torch.nn.Module):
        buffers = {id(buffer) for buffer in value.buffers()}
        for key, item in untied(value.state_dict(keep_vars=True)).items():
            for name, entry in _walk(item, _below(path, key), keeps_dtype):
                yield name, entry._replace(is_buffer=id(item) in buffers)
    elif isinstance(value, torch.optim.Optimizer):
        for key, item in _parts_of_optimiser(value.state_dict()).items():
            yield from _walk(item, _below(path, key), keeps_dtype=True)
    elif _is_stateful(value):
        yield from _walk(value.state_dict(), path, keeps_dtype=True)
    elif path and not _holds_tensors(value):
        try:
            data = bytearray(_json_values.dumps(value))
        except TypeError as error:
            raise TypeError(f'cannot save "{path}": {error}') from None
        yield path + VALUE, Entry(torch.frombuffer(data, dtype=torch.uint8))
    else:
        items = dict(_items(value))
        # Only the weights of a model have ties that its next instance will have too.
        is_model = all(isinstance(key, str) and torch.is_tensor(one) for key, one in items.items())
        keeps_dtype = keeps_dtype or "param_groups" in items
        for key, item in (untied(items) if is_model and not keeps_dtype else items).items():
            yield from _walk(item, _below(path, key), keeps_dtype)


class Restoration:
    """Offers nested state to a load as a flat state dict, and then puts the rest in place."""

    def __init__(self, whole: Any, stored: Mapping[str, Stored], names: Names | None) -> None:
        self.flat: dict[str, Any] = {}
        self._stored, self._names = stored, names
        self.finish = self._offer(whole, "")

    def _stored_as(self, key: str) -> Stored | None:
        return self._stored.get(stored_name(key, self._names) or "")

    def _offer(self, value: Any, path: str) -> Callable[[], Any]:
        """Returns what gives the loaded value, and changes nothing until that is called."""
        if isinstance(value, torch.optim.Optimizer):
            return self._offer_optimiser(value, path)
        if _is_stateful(value):
            return self._offer_stateful(value, path)
        if torch.is_tensor(value) or (value is None and path and self._stored_as(path)):
            self.flat[path] = _new(self._stored_as(path)) if value is None else value
            return lambda: self.flat[path]
        if (tensor := _as_tensor(value)) is not None:
            self.flat[path] = tensor
            return lambda: value
        if path and not _holds_tensors(value):
            return self._offer_value(value, path)
        return self._offer_items(value, path)

    def _offer_items(self, container: Any, path: str) -> Callable[[], Any]:
        parts = {key: self._offer(item, _below(path, key)) for key, item in _items(container)}
        return lambda: _with_items(container, {key: part() for key, part in parts.items()})

    def _offer_value(self, value: Any, path: str) -> Callable[[], Any]:
        if (stored := self._stored_as(path + VALUE)) is None:
            self.flat[path] = value  # To be missed.
            return lambda: value
        data = bytearray(stored.nbytes)
        self.flat[path + VALUE] = torch.frombuffer(data, dtype=torch.uint8)
        return lambda: _json_values.loads(bytes(data))

    def _offer_stateful(self, holder: Any, path: str) -> Callable[[], Any]:
        state = holder.state_dict()
        if isinstance(holder, torch.nn.Module):
            if any(tensor.is_meta for tensor in [*holder.parameters(), *holder.buffers()]):
                raise ValueError(
                    f'the module "{path}" has meta tensors; '
                    "load it by itself, or call to_empty() first"
                )
            loaded = self._offer_items(state, path)
        else:
            loaded = self._offer(state, path)

        def finish() -> Any:
            holder.load_state_dict(loaded())
            return holder

        return finish

    def _offer_optimiser(self, optimiser: torch.optim.Optimizer, path: str) -> Callable[[], Any]:
        """Its state is what is stored, whether or not it has taken a step."""
        whole = optimiser.state_dict()
        parameters = [one for group in optimiser.param_groups for one in group["params"]]
        pattern = re.compile(re.escape(_below(path, "state.")) + r"(\d+)\.([^.]+)")
        state: dict[int, dict[str, Any]] = {}
        for name, stored in self._stored.items():
            found = pattern.fullmatch(name.removesuffix(VALUE))
            if found is None or (number := int(found[1])) >= len(parameters):
                continue
            own = whole["state"].get(number, {}).get(found[2])
            if not torch.is_tensor(own) and not name.endswith(VALUE):
                own = _new(stored, None if found[2] == "step" else parameters[number])
            state.setdefault(number, {})[found[2]] = own
        for number, own in whole["state"].items():
            state[number] = own | state.get(number, {})
        whole["state"] = state
        loaded = self._offer_items(_parts_of_optimiser(whole), path)

        def finish() -> Any:
            optimiser.load_state_dict(whole | loaded())
            return optimiser

        return finish


def _parts_of_optimiser(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in state.items() if key != "state" or _holds_tensors(item)}


def _new(stored: Stored | None, like: torch.Tensor | None = None) -> torch.Tensor:
    """Sharded as `like`, if it has that shape."""
    assert stored is not None
    dtype = _frameworks.torch_dtype(stored.dtype)
    if like is not None and tuple(like.shape) == stored.shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return torch.empty(stored.shape, dtype=dtype, device="cpu" if like is None else like.device)


def _with_items(container: Any, items: Mapping[Any, Any]) -> Any:
    """A tuple is made anew, and anything else is changed in place."""
    if isinstance(container, tuple):
        return getattr(type(container), "_make", tuple)(items.values())
    changed = {key: item for key, item in items.items() if container[key] is not item}
    if changed and not isinstance(container, MutableMapping | list):
        raise TypeError(f"cannot restore {next(iter(changed))!r} in a read-only state dict")
    for key, item in changed.items():
        container[key] = item
    return container


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _as_tensor(value: Any) -> torch.Tensor | None:
    """It shares its memory with `value`."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return torch.from_numpy(value)
    return value if torch.is_tensor(value) else None


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(_holds_tensors(item) for _, item in _items(value))
    return _is_stateful(value) or _as_tensor(value) is not None
