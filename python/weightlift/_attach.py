"""Takes weights that a worker keeps resident, without a copy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from weightlift import _arguments, _attach_group, _engine, _frameworks, _jax_donation
from weightlift._arguments import Device, Path
from weightlift._frameworks import Framework


class Box(NamedTuple):
    """A box of the whole tensor, and its place in a shard. In elements."""

    global_offsets: tuple[int, ...]
    local_offsets: tuple[int, ...]
    shape: tuple[int, ...]


class ShardInfo(NamedTuple):
    """One device's part of a tensor: a contiguous, row-major array."""

    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    global_offsets: tuple[int, ...]  # Of its first box.
    boxes: tuple[Box, ...]  # Several if the layout gives it segments, none if it is empty.
    buffer: _engine.Buffer


class Attachment(Mapping[str, Any]):
    """One device's shards of one version of a model, as tensors by name, in file order.

    The lease on them lasts until this has been closed or dropped, and so has every tensor taken
    from it. Until then they stay valid, even if the model is unloaded or the worker dies.

    Attributes:
        name, version: The model's.
        device: "cpu:N" among the worker's devices, or "cuda:N" as this process numbers its GPUs.
        global_device: The device's position in the mesh, in row-major order.
        mesh: The size of each axis, outermost first.
        shards: Where each tensor lies in the whole.
    """

    name: str
    version: int
    device: str
    global_device: int
    mesh: dict[str, int]
    shards: dict[str, ShardInfo]

    def __init__(
        self,
        name: str,
        version: int,
        device: str,
        global_device: int,
        mesh: dict[str, int],
        shards: dict[str, ShardInfo],
        framework: Framework,
        weights_id: int,
    ) -> None:
        self.name = name
        self.version = version
        self.device = device
        self.global_device = global_device
        self.mesh = mesh
        self.shards = shards
        self._framework = framework
        self._weights_id = weights_id
        self._tensors: dict[str, Any] = {}
        self._guard: _jax_donation.Guard | None = None

    def __getitem__(self, name: str) -> Any:
        """ValueError if the framework lacks the tensor's type."""
        if name not in self._tensors:
            shard = self.shards[name]
            _frameworks.check(self._framework, [(name, shard.dtype, shard.shape)])
            convert = _frameworks.converter(self._framework)
            tensor = convert(shard.buffer, shard.dtype, shard.shape)
            if self._framework == "jax":
                self._guard = self._guard or _jax_donation.Guard()
                self._guard.protect(tensor, [shard.buffer])
            self._tensors[name] = tensor
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.shards

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)

    def __repr__(self) -> str:
        return f"<Attachment of {self.name!r}, version {self.version}, on {self.device}>"

    def close(self) -> None:
        """Leaves this empty. Tensors that were taken from it stay valid, and keep the lease."""
        self.shards, self._tensors, self._guard = {}, {}, None

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def attach(
    name: str | None = None,
    *,
    group: Any = None,
    socket: Path | None = None,
    device: Device | None = None,
    mode: Literal["read", "own"] = "read",
    version: int | None = None,
    framework: Framework = "torch",
    timeout: float | None = None,
    after: int | None = None,
) -> Attachment:
    """Maps one device's shards of a model that a worker on this machine keeps resident.

    Never write to a torch tensor in mode "read". Torch cannot mark a tensor read-only, so it tries
    the write: in host memory that **kills the process with SIGSEGV**, and on a GPU it is a fault
    after which the process cannot use CUDA. The weights stay as they were. To train, use mode "own"
    or clone. NumPy arrays are marked read-only. JAX arrays cannot be donated: on a GPU that is an
    error, and in host memory it makes a copy.

    Args:
        name: The model. By default $WEIGHTLIFT_NAME.
        group: A torch ProcessGroup or DeviceMesh, or a JAX Mesh. All its processes make this call
            and get the same version, even while a new one is being committed. An error on one is
            raised on all.
        socket: The worker's. By default $WEIGHTLIFT_SOCKET.
        device: "cuda:N" as this process numbers its GPUs, a GPU's UUID, or "cpu:N" among the
            worker's devices. By default the GPU of this thread's CUDA context, else the first.
        mode: "read" shares the weights with other readers. "own" is sole and writable; whoever
            attaches next waits for them to be loaded afresh.
        version: 0 is the newest. By default $WEIGHTLIFT_VERSION for the model $WEIGHTLIFT_NAME,
            else the newest. With no group, that default is refused where ranks could get different
            weights: the model is on several devices, and its name has had other weights.
        framework: "torch", "numpy" or "jax". JAX copies host memory unless the model was loaded
            with an alignment of 64.
        timeout: The most seconds to wait for the worker.
        after: In place of `version`: wait for one later than this, and take the newest.

    Raises:
        FileNotFoundError: There is no such socket, model, version or device.
        PermissionError: The socket is not open to this user.
        ConnectionError, TimeoutError: The worker is gone, or took too long.
        RuntimeError: The mode conflicts with another program's, or a group or version is needed.
        ValueError: An argument is bad.
    """

    def check() -> None:
        if mode not in ("read", "own"):
            raise ValueError(f"there is no mode {mode!r}; use 'read' or 'own'")
        if version is not None and after is not None:
            raise ValueError("give a version or `after`, not both")
        _frameworks.converter(framework)

    def pinned() -> int:
        check()
        return _engine.pinned_version(os.fspath(socket or ""), name or "", version, after)

    def attach_to(wanted: int | None) -> Attachment:
        model, granted, weights_id, place, global_device, mesh, rows = _engine.attach(
            os.fspath(socket or ""),
            name or "",
            wanted if after is None else wanted or None,
            mode == "own",
            "" if device is None else _arguments.device_text(device),
            math.inf if timeout is None else timeout,
            None if wanted else after,
        )
        axes = (axis.split("=") for axis in mesh.split(",") if axis)
        shards = {
            key: ShardInfo(dtype, shape, whole, offsets, tuple(map(Box._make, boxes)), buffer)
            for key, dtype, shape, whole, offsets, boxes, buffer in rows
        }
        sizes = {axis: int(size) for axis, size in axes}
        return Attachment(
            model, granted, place, global_device, sizes, shards, framework, weights_id
        )

    if group is not None:
        ranks = _attach_group.ranks_of(group, timeout)
        return _attach_group.attach_together(ranks, pinned, attach_to)
    check()
    return attach_to(version)
