"""The C++ engine: see python/engine. Protos travel as JSON, in the form that the command prints.

Calls that wait release the GIL and end on Ctrl-C. A device is "cpu:N" or "cuda:N".
"""

from collections.abc import Callable, Sequence
from typing import Any, final

_Dims = tuple[int, ...]
# Name, dtype and shape.
_Tensor = tuple[str, str, _Dims]
# Name, dtype, shape, global shape, global offsets, boxes (global offsets, local offsets, shape).
_Shard = tuple[str, str, _Dims, _Dims, _Dims, list[tuple[_Dims, _Dims, _Dims]], Buffer]
# The fast paths that the system refused, and the report if it is wanted.
_Notes = tuple[list[str], str]
# Gets the share of the load that is done, below 1, on the calling thread.
_Progress = Callable[[float], object] | None
# The tensor's and the device's index, offsets, shape, strides (or none), dtype and address.
_View = tuple[int, int, _Dims, _Dims, _Dims, str, int]
# Address, certificate, key, authority, token file, tls, insecure. An empty path is none.
_Endpoint = tuple[str, str, str, str, str, bool, bool]

@final
class Buffer:
    """Finished bytes on a device. They last as long as this, or any tensor made from it."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def read_only(self) -> bool: ...
    def view(self, code: int, bits: int, shape: Sequence[int], device_id: int = -1, /) -> Buffer:
        """The same bytes, exported as a row-major array of this DLPack type, not as uint8.

        Host memory is DLPack's CPU 0, unless `device_id` says otherwise.
        """

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Checkpoint:
    """A checkpoint whose headers have been read. Host memory is aligned to `alignment`.

    The options are those of a v1.LoadSpec. Its tensors are listed and loaded as cast to `dtype`.
    With `accept_doubt`, one that may be missing files is not refused. With `shared`, from
    another rank's `share`, nothing is read.
    """

    def __new__(
        cls,
        path: str,
        variant: str,
        allow_trailing_bytes: bool,
        dtype: str,
        allow_unversioned: bool = False,
        allow_overflow: bool = False,
        files: int | None = None,
        accept_doubt: bool = False,
        shared: bytes = b"",
        verify: bool = True,
        cache: bool = False,
        /,
    ) -> Checkpoint: ...
    def doubt(self) -> str:
        """The refusal that is due unless the caller proves the checkpoint whole, or ""."""

    def contents(self) -> tuple[list[_Tensor], list[str]]:
        """The tensors in file order, and the warnings."""

    def share(self) -> bytes: ...
    def select(self, indexes: Sequence[int], /) -> Checkpoint:
        """Only these of all its tensors, in rising order."""

    def load(
        self,
        device: str,
        staging_bytes: int | None,
        alignment: int,
        progress: _Progress = None,
        wants_report: bool = False,
        /,
    ) -> tuple[list[Buffer], list[str], _Notes]:
        """The tensors in file order, the warnings, and the notes."""

    def fill(
        self,
        device: str,
        staging_bytes: int | None,
        addresses: Sequence[int],
        progress: _Progress = None,
        wants_report: bool = False,
        /,
    ) -> tuple[list[Buffer], list[str], _Notes]:
        """Like `load`, into the caller's memory: a row-major array for each tensor, in file order.

        Nothing writes there once it has returned or raised, so Ctrl-C waits for a read that hangs.
        """

    def stream(
        self,
        devices: Sequence[str],
        staging_bytes: int | None,
        alignment: int,
        prefetch: int,
        callers_memory: bool = False,
        /,
    ) -> Stream: ...

@final
class Stream:
    """See python/engine/tensor_stream.h. `due` and `provide` are for the caller's memory."""

    def due(self, asking: bool, /) -> tuple[int, int]: ...
    def provide(self, addresses: Sequence[int], last_of_room: bool, /) -> None: ...
    def next(self) -> tuple[list[Buffer], list[str]]:
        """The next tensor by device, and the warnings about it. RuntimeError after the last."""

    def finish(self, wants_report: bool, /) -> _Notes: ...
    def close(self) -> None: ...

@final
class FillJob:
    """See job/grpc/group_session.h."""

    def __new__(cls, rank: int, ranks: int, ip: str, tls: bool, label: str, /) -> FillJob: ...
    def introduction(self) -> str: ...
    def connect(self, introductions: str, /) -> None: ...
    def run(
        self,
        checkpoint: Checkpoint,
        scanner: int,
        strategy: str,
        staging_bytes: int | None,
        devices: Sequence[str],
        shards: list[_View],
        /,
    ) -> str:
        """The report."""

    def failed_elsewhere(self) -> bool:
        """After a ConnectionError from `run`: whether another rank knows better why."""

    def close(self) -> None: ...

# Origin, shape, strides, address, the GPU or "", and the mesh. See job/save/save_job.h.
_Held = tuple[_Dims, _Dims, _Dims, int, str, int]

@final
class Save:
    """Making one is a step of all ranks, and so is `finish`, which gives the report."""

    def __new__(
        cls,
        job: FillJob,
        path: str,
        max_file_bytes: int,
        staging_bytes: int,
        dtype: str,
        allow_overflow: bool,
        overwrite: bool,
        format: str,
        companion_names: Sequence[str],
        companion_texts: Sequence[str],
        tensors: Sequence[tuple[str, str, Sequence[int], Sequence[_Held], bool]],
        snapshot: bool,
        /,
    ) -> Save: ...
    def finish(self) -> str: ...

@final
class Publisher:
    """Making one is a step of all ranks, and so is `publish`."""

    def __new__(cls, job: FillJob, ip: str, tls: bool, keep: int, /) -> Publisher: ...
    def address(self) -> str: ...
    def publish(
        self,
        tensors: Sequence[tuple[str, str, Sequence[int], Sequence[_Held], bool]],
        config: str,
        error: str,
        /,
    ) -> tuple[int, str]:
        """The version and its path. A rank's `error` is a ValueError on all."""

    def close(self) -> None: ...

@final
class Version:
    def checkpoint(self, allow_overflow: bool, /) -> Checkpoint:
        """It reads from the publisher's ranks."""

@final
class Mirror:
    """Host memory for some slices: each a tensor's index, offsets, a shape and a dtype."""

    def __new__(
        cls,
        version: Version,
        slices: Sequence[tuple[int, Sequence[int], Sequence[int], str]],
        allow_overflow: bool,
        /,
    ) -> Mirror: ...
    def checkpoint(self) -> Checkpoint:
        """Its tensors are the slices, named by their numbers. Pairs of F4 values are U8."""

@final
class Subscriber:
    def __new__(cls, publisher: str, ip: str, rank: int = 0, /) -> Subscriber: ...
    def wait(
        self, version: int, exactly: bool, seconds: float, last: Version | None, /
    ) -> tuple[Version, int, int]:
        """With its number and the id of its layout."""

    def fetch(self, mirror: Mirror, version: int, /) -> str:
        """The report."""

    def close(self) -> None: ...

def check_host_room(size: int, /) -> None:
    """MemoryError unless that much more host memory can be written to."""

def free_bytes(device: str, /) -> int:
    """How much more the device could be given now."""

def allocate(device: str, sizes: Sequence[int], alignment: int, /) -> list[Buffer]:
    """Views of one fresh region. `alignment` is a power of two up to 4096; a GPU's is 256 or more.

    MemoryError if they do not fit on a GPU. Host memory needs `check_host_room` first.
    """

def attach(
    socket: str,
    name: str,
    version: int | None,
    own: bool,
    device: str,
    seconds: float,
    after: int | None = None,
    /,
) -> tuple[str, int, int, str, int, str, list[_Shard]]:
    """Name, version, weights id, device, global device, mesh and shards, which hold the lease."""

def pinned_version(socket: str, name: str, version: int | None, after: int | None = None, /) -> int:
    """The version that the argument or the environment pins, or 0."""

def parse_bytes(text: str, /) -> int: ...
def shown(checkpoint: str, /) -> str:
    """For messages, and without the secrets of an address."""

def check_spec(spec: str, /) -> None:
    """ValueError for what is wrong with a v1.LoadSpec, whatever the checkpoint."""

def default_name(checkpoint: str, /) -> str: ...
def layout(text: str, is_json: bool, /) -> str:
    """A v1.LoadSpec with just its layout: a preset's name, a rule file's path, or its contents."""

def host_shape(devices: str, /) -> tuple[str, int]:
    """The kind and the number of the devices that the command would plan for."""

def plan(path: str, spec: str, hosts: int, devices: str, /) -> str:
    """The v1.Report for a v1.LoadSpec."""

def inspect(path: str, spec: str, /) -> str:
    """The v1.Inspection."""

def read_config(path: str, name: str, /) -> str:
    """The text of a file such as config.json, beside the checkpoint."""

def call(endpoint: _Endpoint, method: str, request: str, /) -> str:
    """Plan, List, Cancel or Unload of v1.Coordinator."""

def await_version(endpoint: _Endpoint, name: str, after: int, seconds: float, /) -> str:
    """Await of v1.Coordinator."""

def watch_load(endpoint: _Endpoint, request: str, on_event: Callable[[str], object], /) -> None:
    """Load. `on_event` gets each v1.LoadEvent on this thread, and "" when they will start over."""
