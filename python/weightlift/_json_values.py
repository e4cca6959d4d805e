"""Python values as JSON, with the types that JSON would lose. Reading one runs no code."""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

# A value of such a type is an object with this one key.
_READERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
    "tuple": tuple,
    "set": set,
    "bytes": bytes.fromhex,
    "dtype": lambda name: _dtype(getattr(torch, name, None)),
}


def dumps(value: Any) -> bytes:
    """TypeError for a type that would not come back."""
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    """ValueError if it is not what `dumps` gives."""
    try:
        return json.loads(data, object_pairs_hook=_untagged)
    except (KeyError, TypeError) as error:
        raise ValueError(f"it holds no value that weightlift has saved ({error!r})") from None


def _tagged(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        kind = "Counter" if isinstance(value, collections.Counter) else "dict"
        return {kind: [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if type(value) is list:
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, set):
        return {"set": sorted(map(_tagged, value), key=repr)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return _tagged(value.item())
    raise TypeError(
        f"it holds a {type(value).__name__}, and nothing is pickled; give it as numbers, strings, "
        "lists, tuples and dicts"
    )


def _untagged(pairs: list[tuple[str, Any]]) -> Any:
    [(kind, value)] = pairs
    return _READERS[kind](value)


def _dtype(found: object) -> torch.dtype:
    if not isinstance(found, torch.dtype):
        raise TypeError("no such dtype")
    return found
