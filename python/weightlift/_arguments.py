"""From the many ways to name a device, a type or a size, to the one that the engine takes."""

from __future__ import annotations

import operator
import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from weightlift import _engine, _imports

if TYPE_CHECKING:
    import jax
    import numpy as np
    import torch

Path: TypeAlias = "str | os.PathLike[str]"
# "cpu", "cuda", "cuda:1", a GPU's number, or a framework's own.
Device: TypeAlias = "str | int | torch.device | jax.Device"
# "f32", "f16" or "bf16", or a framework's own, such as torch.bfloat16 or numpy.float16.
DType: TypeAlias = "str | torch.dtype | np.dtype[Any] | type"
# Bytes, or such as "512M".
Size: TypeAlias = "int | str"


class Reading(NamedTuple):
    """Which files make the checkpoint, and what a load accepts of them."""

    variant: str | None = None
    allow_trailing_bytes: bool = False
    allow_unversioned: bool = False
    allow_overflow: bool = False
    files: int | None = None
    verify: bool = True
    cache: bool = False

    def fields(self) -> dict[str, Any]:
        """As those of a v1.LoadSpec."""
        files = None if self.files is None else operator.index(self.files)
        if files is not None and files < 1:
            raise ValueError(f"files cannot be {files}")
        return {
            "variant": self.variant,
            "allow_trailing_bytes": bool(self.allow_trailing_bytes),
            "allow_unversioned": bool(self.allow_unversioned),
            "allow_overflow": bool(self.allow_overflow),
            "files": files,
            "no_verify": not self.verify,
            "cache": bool(self.cache),
        }

    def scan(
        self, path: str, dtype: str = "", accept_doubt: bool = False, shared: bytes = b""
    ) -> _engine.Checkpoint:
        """Reads the headers, unless another rank has `shared` them."""
        return _engine.Checkpoint(
            path,
            self.variant or "",
            self.allow_trailing_bytes,
            dtype,
            self.allow_unversioned,
            self.allow_overflow,
            self.fields()["files"],
            accept_doubt,
            shared,
            self.verify,
            self.cache,
        )


def size(value: Size | None) -> int | None:
    if value is None:
        return None
    count = _engine.parse_bytes(value) if isinstance(value, str) else operator.index(value)
    if count < 0:
        raise ValueError(f"a size cannot be {count}")
    return count


def dtype_text(dtype: DType | None) -> str:
    """For the engine, which refuses what it cannot cast to."""
    if dtype is None:
        return ""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def absolute(path: Path) -> str:
    """Unlike os.path.abspath it keeps "..", which may follow a link. A URL stays as it is."""
    text = os.fsdecode(path)
    return text if not text or os.path.isabs(text) or "://" in text else f"{os.getcwd()}/{text}"


def device_text(device: Device) -> str:
    if isinstance(device, int):
        return f"cuda:{device}"
    if platform := getattr(device, "platform", None):
        kind = "cuda" if platform == "gpu" else platform
        return f"{kind}:{getattr(device, 'local_hardware_id', None)}"
    return str(device)


def device_name(device: Device, framework: str) -> str:
    """Gives "cpu:N" or "cuda:N", which `framework` can use."""
    text = device_text(device)
    if not (match := re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", text)):
        raise ValueError(f"cannot use device {text!r}: write 'cpu', 'cuda' or 'cuda:N'")
    kind, number = match[1], int(match[2] or 0)
    if kind == "cuda" and framework == "numpy":
        raise ValueError(f"NumPy cannot use memory on {text}; use torch or JAX")
    if kind == "cuda" and framework == "torch":
        torch = _imports.module("torch")
        if not torch.cuda.is_available():
            raise RuntimeError(f"cannot use device {text!r}: torch finds no GPU")
        if match[2] is None:
            number = torch.cuda.current_device()
    return f"{kind}:{number}"
