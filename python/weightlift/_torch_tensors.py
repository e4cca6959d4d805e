"""What memory a tensor stands for."""

import sys
from collections.abc import Hashable

import torch

from weightlift import _engine, _frameworks

HUGE_PAGE_BYTES = 2 << 20
# Into a strided view with shorter rows, torch copies from a temporary faster than we write.
SHORTEST_ROW_BYTES = 256


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and often not needed.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Not to_local(), which makes a new view each time."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why this is not a plain array in a storage, if it is not."""
    if torch.nn.parameter.is_lazy(tensor):
        return "it is lazy and has no shape yet"
    tensor = local(tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which keeps its values in its own way"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is not a dense tensor"
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"it is on {tensor.device}, which is neither host memory nor a CUDA device"
    return None


def extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return int(elements * tensor.element_size())


def new_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    if device.type == "cpu" and size >= HUGE_PAGE_BYTES:
        # torch's allocator gives small pages, which take several times as long to fault in.
        [buffer] = _engine.allocate("cpu:0", [size], 64)
        return _frameworks.to_torch(buffer, "U8", (size,)).untyped_storage()
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def storage_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors of one storage, on the meta device too, while they live."""
    return (
        ("object", id(tensor)) if obstacle(tensor) else int(local(tensor).untyped_storage()._cdata)
    )


def view_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors: those that see one storage in the same way."""
    if obstacle(tensor):
        return storage_key(tensor)
    own = local(tensor)
    return own.untyped_storage()._cdata, own.storage_offset(), own.shape, own.stride(), own.dtype
