"""Turns the engine's buffers into each framework's tensors. Each is imported on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from weightlift import _imports

if TYPE_CHECKING:
    import jax
    import numpy as np
    import numpy.typing as npt
    import torch

    from weightlift._engine import Buffer

Framework = Literal["torch", "numpy", "jax", "pt", "pytorch", "np", "flax"]

# JAX copies host memory that is aligned to less.
JAX_ALIGNMENT = 64

# A load can make any of these from any other.
CASTABLE = ("F32", "F16", "BF16")
CAST_LIMITS = "a load casts only among float32, float16 and bfloat16"

# DLPack's type codes. Every consumer knows the first three.
INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6


class _Type(NamedTuple):
    name: str  # In NumPy or ml_dtypes, and but for F4 in torch.
    code: int
    bits: int


_TYPES = {
    "BOOL": _Type("bool", BOOL, 8),
    "F4": _Type("float4_e2m1fn", 17, 4),
    "F6_E2M3": _Type("float6_e2m3fn", 15, 6),
    "F6_E3M2": _Type("float6_e3m2fn", 16, 6),
    "F8_E4M3": _Type("float8_e4m3fn", 10, 8),
    "F8_E4M3FNUZ": _Type("float8_e4m3fnuz", 11, 8),
    "F8_E5M2": _Type("float8_e5m2", 12, 8),
    "F8_E5M2FNUZ": _Type("float8_e5m2fnuz", 13, 8),
    "F8_E8M0": _Type("float8_e8m0fnu", 14, 8),
    "BF16": _Type("bfloat16", BFLOAT, 16),
    "C64": _Type("complex64", COMPLEX, 64),
    **{f"I{n}": _Type(f"int{n}", INT, n) for n in (8, 16, 32, 64)},
    **{f"U{n}": _Type(f"uint{n}", UINT, n) for n in (8, 16, 32, 64)},
    **{f"F{n}": _Type(f"float{n}", FLOAT, n) for n in (16, 32, 64)},
}


def bits(dtype: str) -> int:
    """Of one element in a checkpoint. Here and below, `dtype` is as safetensors spells it."""
    return _TYPES[dtype].bits


def nbytes(dtype: str, shape: Sequence[int]) -> int:
    """Of an array that is packed as in a checkpoint."""
    return -(-math.prod(shape) * bits(dtype) // 8)


def cast_to(stored: str, wanted: object, own_type: Callable[[str], object]) -> str | None:
    """The type that a framework calls `wanted`, if a load can give it from `stored`."""
    choices = CASTABLE if stored in CASTABLE else (stored,)
    return next((dtype for dtype in choices if wanted == own_type(dtype)), None)


@functools.cache
def torch_dtype(dtype: str) -> torch.dtype:
    """ValueError if torch has no such type."""
    torch = _imports.module("torch")
    found = getattr(torch, "float4_e2m1fn_x2" if dtype == "F4" else _TYPES[dtype].name, None)
    if found is None:
        raise ValueError(f"torch {torch.__version__} has no type for {dtype}")
    return found


def name_of(dtype: torch.dtype) -> str | None:
    """As safetensors spells it, if it has that type."""
    own = str(dtype).removeprefix("torch.").removesuffix("_x2")
    return next((name for name, kind in _TYPES.items() if kind.name == own), None)


def torch_shape(dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Torch counts F4 in pairs along the last dimension. ValueError if that is odd."""
    if dtype != "F4":
        return tuple(shape)
    if not shape or shape[-1] % 2:
        raise ValueError(f"torch packs F4 in pairs, so the shape {list(shape)} must end even")
    return (*shape[:-1], shape[-1] // 2)


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """ValueError if NumPy lacks the type, and ml_dtypes does not supply it."""
    _imports.module("numpy")
    import numpy as np

    name, code, _ = _TYPES[dtype]
    if code in (INT, UINT, FLOAT, COMPLEX, BOOL):
        return np.dtype(name)
    try:
        found: np.dtype[Any] = np.dtype(getattr(_imports.module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise ValueError(f"NumPy has no type for {dtype}; install ml_dtypes 0.5 or later") from None
    return found


def jax_dtype(dtype: str) -> np.dtype[Any]:
    """ValueError if JAX has no such type, or would narrow it."""
    jax = _imports.module("jax")
    if not hasattr(jax.numpy, _TYPES[dtype].name):
        raise ValueError(f"JAX {jax.__version__} has no type for {dtype}")
    found = numpy_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(found) != found:
        raise ValueError(
            f"JAX would narrow {dtype} ({found}) to 32 bits; set JAX_ENABLE_X64=1, or call "
            "jax.config.update('jax_enable_x64', True)"
        )
    return found


def to_torch(buffer: Buffer, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """Never copies."""
    import torch

    wanted, shape = torch_dtype(dtype), torch_shape(dtype, shape)
    if buffer.nbytes == 0:
        device = "cpu" if buffer.device.startswith("cpu") else buffer.device
        return torch.empty(shape, dtype=wanted, device=device)
    # Which types torch takes through DLPack depends on its version, but all take these.
    _, code, width = _TYPES[dtype]
    if code in (INT, FLOAT, BFLOAT):
        return torch.from_dlpack(buffer.view(code, width, shape).__dlpack__())
    return torch.from_dlpack(buffer.view(INT, max(width, 8), shape).__dlpack__()).view(wanted)


def to_numpy(buffer: Buffer, dtype: str, shape: Sequence[int]) -> npt.NDArray[Any]:
    """Copies only F4 and F6, of which ml_dtypes gives each element a byte."""
    import numpy as np

    if not buffer.device.startswith("cpu"):
        raise ValueError(f"NumPy cannot use memory on {buffer.device}; use torch or JAX")
    wanted = numpy_dtype(dtype)
    data = np.from_dlpack(buffer) if buffer.nbytes else np.empty(0, np.uint8)
    if bits(dtype) < 8:
        data = _unpacked(data, bits(dtype))
    if buffer.read_only:
        data.flags.writeable = False
    return data.view(wanted).reshape(shape)


def to_jax(
    buffer: Buffer, dtype: str, shape: Sequence[int], device: jax.Device | None = None
) -> jax.Array:
    """An array on `device`: by default the buffer's GPU, or this process's first CPU device.

    Copies only F4 and F6, host memory that is not aligned to JAX_ALIGNMENT, and what is not on
    `device` already.
    """
    import jax
    import numpy as np

    wanted = jax_dtype(dtype)
    on_host = buffer.device.startswith("cpu")
    if device is None:
        device = jax_device("cpu:0" if on_host else buffer.device)
    _, code, width = _TYPES[dtype]
    if buffer.nbytes == 0:
        return jax.device_put(np.empty(shape, wanted), device)
    if width < 8:
        packed = np.asarray(jax.dlpack.from_dlpack(buffer))
        return jax.device_put(_unpacked(packed, width).view(wanted).reshape(shape), device)
    number = device.local_hardware_id if on_host and device.platform == "cpu" else -1
    return jax.dlpack.from_dlpack(buffer.view(code, width, shape, number), device)


def jax_device(name: str) -> jax.Device:
    """This process's "cpu:N" or "cuda:N". ValueError if JAX has no such device."""
    _imports.module("jax")
    import jax

    kind, number = name.split(":")
    for device in jax.local_devices(backend=kind):
        if device.local_hardware_id == int(number):
            return device
    raise ValueError(f"JAX has no device {name} in this process")


def named(framework: Framework) -> Framework:
    """Our name for a framework that may be named as in safetensors."""
    ours: dict[str, Framework] = {"pt": "torch", "pytorch": "torch", "np": "numpy", "flax": "jax"}
    return ours.get(framework, framework)


def converter(framework: str) -> Callable[[Buffer, str, Sequence[int]], Any]:
    """Imports nothing yet."""
    if framework not in _CONVERTERS:
        raise ValueError(f"there is no framework {framework!r}; use 'torch', 'numpy' or 'jax'")
    return _CONVERTERS[framework]


def check(framework: str, tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> None:
    """ValueError, by name, for the first (name, dtype, shape) that `framework` cannot hold."""
    find = _DTYPES[framework]
    known = set()
    for name, dtype, shape in tensors:
        try:
            if dtype not in known:
                find(dtype)
                known.add(dtype)
            if dtype == "F4" and framework == "torch":
                torch_shape(dtype, shape)
        except ValueError as error:
            raise ValueError(f"cannot load {name!r}: {error}") from None


_DTYPES: dict[str, Callable[[str], object]] = {
    "torch": torch_dtype,
    "numpy": numpy_dtype,
    "jax": jax_dtype,
}
_CONVERTERS: dict[str, Callable[[Buffer, str, Sequence[int]], Any]] = {
    "torch": to_torch,
    "numpy": to_numpy,
    "jax": to_jax,
}


def _unpacked(packed: npt.NDArray[Any], width: int) -> npt.NDArray[Any]:
    """A byte for each element. The first is in the lowest bits, as in torch and DLPack."""
    import numpy as np

    group_bits = math.lcm(width, 8)
    groups = packed.reshape(-1, group_bits // 8)
    elements = np.empty((len(groups), group_bits // width), np.uint8)
    for i in range(elements.shape[1]):
        byte, shift = divmod(i * width, 8)
        elements[:, i] = groups[:, byte] >> shift
        if shift + width > 8:
            elements[:, i] |= groups[:, byte + 1] << (8 - shift)
    elements &= (1 << width) - 1
    return elements.reshape(-1)
