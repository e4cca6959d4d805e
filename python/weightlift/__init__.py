"""Loads safetensors checkpoints into torch, JAX and NumPy, at the speed of the storage.

`load`, `stream` and `safe_open` bring tensors into this process, and `inspect` lists them.
`weightlift.torch` and `weightlift.jax` fill sharded models. `attach`, `plan` and `Client` are for
the service that keeps weights resident. No framework is imported until it is used.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from weightlift import _imports
from weightlift._attach import Attachment, Box, ShardInfo, attach
from weightlift._load import load, stream
from weightlift._safe_open import safe_open
from weightlift._service import Client, inspect, plan

__all__ = [
    "Attachment",
    "Box",
    "Client",
    "ShardInfo",
    "attach",
    "inspect",
    "load",
    "plan",
    "safe_open",
    "stream",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from weightlift import jax as jax
    from weightlift import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("torch", "jax"):
            return _imports.module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
