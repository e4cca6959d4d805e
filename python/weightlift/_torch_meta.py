"""Gives meta tensors memory, which takes their place only once it is filled."""

from collections.abc import Callable, Hashable, Mapping

import torch

from weightlift import _fill
from weightlift._torch_targets import Match, Slot, local_box, quoted
from weightlift._torch_tensors import is_dtensor, local, new_storage, storage_key, view_key

Init = Callable[[str, torch.Tensor], torch.Tensor | None]

UNWRITTEN = 0xA5  # Every byte of a tensor that `init` is about to get.


class Materialiser:
    def __init__(self, match: Match, device: torch.device | str | int | None) -> None:
        self._match = match
        self._slots = [slot for slot in match.slots if slot.tensor.is_meta]
        self._device = _default_device(match) if device is None else torch.device(device)
        if self._device.type not in ("cpu", "cuda"):
            raise ValueError(f"`device` must be the CPU or a CUDA device, not {self._device}")
        self._memory: dict[Hashable, torch.Tensor] = {}

    def allocate(self) -> None:
        by_storage: dict[Hashable, dict[Hashable, torch.Tensor]] = {}
        tensors = [slot.tensor for slot in self._slots] + [t.tensor for t in self._match.targets]
        for tensor in tensors:
            if tensor.is_meta:
                by_storage.setdefault(storage_key(tensor), {})[view_key(tensor)] = local(tensor)
        total = sum(_bytes_of(views) for views in by_storage.values())
        _fill.check_room(f"{self._device.type}:0", total)
        for views in by_storage.values():
            self._allocate_storage(views)

    def fill_the_rest(self, init: Init | None, defaults: Mapping[str, torch.Tensor]) -> None:
        """Gives values to what the checkpoint will not fill. `init` may communicate.

        `defaults` are whole tensors by name, for what `init` leaves.
        """
        for slot in self._match.counters:
            self.memory_of(slot.tensor).zero_()
        left = []
        for slot in self._match.unfilled:
            if init and self._fill(slot, init):
                continue
            if slot.name in defaults:
                self.memory_of(slot.tensor).copy_(_own_part(slot, defaults[slot.name]))
            else:
                left.append(slot.name)
        if left:
            raise RuntimeError(
                f"Meta tensor(s) that neither the checkpoint nor `init` fills: {quoted(left)}."
            )

    def memory_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The plain tensor that holds, or will hold, this process's part."""
        return self._memory[view_key(tensor)] if tensor.is_meta else local(tensor)

    def install(self) -> None:
        by_object: dict[int, list[Slot]] = {}
        for slot in self._slots:
            by_object.setdefault(id(slot.tensor), []).append(slot)
        for slots in by_object.values():
            old = slots[0].tensor
            new = _successor(old, self.memory_of(old))
            try:
                torch.utils.swap_tensors(old, new)
            except RuntimeError:  # It has views or weak references, so it cannot keep its identity.
                for slot in slots:
                    slot.holder[slot.key] = new

    def _allocate_storage(self, views: dict[Hashable, torch.Tensor]) -> None:
        shared, storage = len(views) > 1, new_storage(_bytes_of(views), self._device)
        for key, view in views.items():
            like = view if shared or view.is_contiguous() else torch.empty_like(view)
            tensor = torch.empty(0, dtype=view.dtype, device=self._device)
            offset = view.storage_offset() if shared else 0
            self._memory[key] = tensor.set_(storage, offset, view.shape, like.stride())

    def _fill(self, slot: Slot, init: Init) -> bool:
        """Whether `init` gave it values."""
        memory = self.memory_of(slot.tensor)
        raw = torch.full((memory.nbytes,), UNWRITTEN, dtype=torch.uint8, device=memory.device)
        blank = memory.new_empty(0).set_(raw.untyped_storage(), 0, memory.shape)
        offered = _successor(slot.tensor, blank)
        values = init(slot.name, offered)
        if values is not None and values is not offered:
            memory.copy_(_own_part(slot, values))
            return True
        written = local(offered)  # No longer `blank`, if `init` assigned to its `data`.
        memory.copy_(written)
        moved = written.data_ptr() != raw.data_ptr()
        return moved or not raw.numel() or bool(raw.ne(UNWRITTEN).any())


def _bytes_of(views: dict[Hashable, torch.Tensor]) -> int:
    """Several views go on sharing their storage. One alone may be a small part of its own."""
    first = next(iter(views.values()))
    return int(first.untyped_storage().nbytes() if len(views) > 1 else first.nbytes)


def _default_device(match: Match) -> torch.device:
    for slot in match.slots:
        if is_dtensor(slot.tensor):
            return torch.device(slot.tensor.device_mesh.device_type)
    default = torch.get_default_device()
    return default if default.type == "cuda" else torch.device("cpu")


def _successor(old: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """A tensor like `old`, down to its class and attributes, over `memory`."""
    if is_dtensor(old):
        # Not from_local, which would move an offloaded shard to the mesh's device.
        new = type(old)(memory, old._spec, requires_grad=old.requires_grad)
    else:
        new = torch.Tensor._make_subclass(type(old), memory, old.requires_grad)
    vars(new).update(vars(old))
    if getattr(old, "_has_grad_dtype_override", False):
        new.grad_dtype = old.grad_dtype
    return new


def _own_part(slot: Slot, values: torch.Tensor) -> torch.Tensor:
    """This process's part of what `init` returned."""
    tensor = slot.tensor
    if not torch.is_tensor(values) or values.is_meta or values.shape != tensor.shape:
        raise ValueError(
            f'for "{slot.name}", `init` must return None or a tensor of shape '
            f"{list(tensor.shape)} that is not on the meta device"
        )
    if is_dtensor(values) and is_dtensor(tensor):
        return local(values.redistribute(tensor.device_mesh, tensor.placements))
    if not local(tensor).numel():
        return values.new_empty(local(tensor).shape)
    offsets, shape = local_box(tensor)
    return values[tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))]
