"""Makes torch refuse to give out memory that has pending copies.

The guard cannot see TorchScript, compiled extensions or older threads. With their storage locked,
these get an error in place of the old values.
"""

from __future__ import annotations

import weakref
from typing import TypeAlias

import torch

StorageRef: TypeAlias = "weakref.ref[torch.UntypedStorage]"

CAN_LOCK = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")

_PENDING = (
    "weightlift.torch.load_with has not yet made the copies into this tensor, and cannot see into "
    "an extension, TorchScript or an older thread; call the tensor's data_ptr() first"
)


class _State:
    __slots__ = ("address", "users", "writes")

    def __init__(self, address: int) -> None:
        self.address = address
        self.writes = 0
        self.users = 0


class Locks:
    """A storage is locked while it has pending writes and no user. Not thread-safe."""

    def __init__(self) -> None:
        self._states: dict[StorageRef, _State] = {}

    def address(self, storage: torch.UntypedStorage) -> int:
        state = self._states.get(weakref.ref(storage))
        return int(storage.data_ptr()) if state is None else state.address

    def has_writes(self, storage: torch.UntypedStorage) -> bool:
        state = self._states.get(weakref.ref(storage))
        return state is not None and state.writes > 0

    def change(self, ref: StorageRef, writes: int = 0, users: int = 0) -> None:
        """Adds to its counts of pending writes and of calls that are using it."""
        if (storage := ref()) is None:
            self._states.pop(ref, None)
            return
        state = self._states.get(ref) or self._states.setdefault(ref, _State(storage.data_ptr()))
        was_locked = state.writes > 0 and not state.users
        state.writes += writes
        state.users += users
        if state.writes and not state.users:
            if not was_locked:
                torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _PENDING)
        elif was_locked:
            torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
        if not (state.writes or state.users):
            del self._states[ref]
