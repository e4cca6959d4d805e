"""Dry runs, and calls to a coordinator.

Results are the API's messages as `--json` prints them, so 64-bit counts are strings.
"""

from __future__ import annotations

import json
import math
import os
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from weightlift import _arguments, _engine
from weightlift._arguments import DType, Path, Reading, Size

Message: TypeAlias = dict[str, Any]
# "replicate", "fsdp", "tp", the path of a rule file, or what such a file would hold.
Layout: TypeAlias = "Path | Mapping[str, Any]"
# "dp=2,tp=4", or {"dp": 2, "tp": 4}.
Mesh: TypeAlias = "str | Mapping[str, int]"


class Published:
    """A Publisher's version, as the path of a load."""

    def __init__(self, path: str, publisher: str) -> None:
        self._path, self.publisher = path, publisher

    def __fspath__(self) -> str:
        return self._path


def plan(
    path: Path,
    hosts: int = 1,
    devices: str | None = None,
    layout: Layout = "replicate",
    *,
    mesh: Mesh | None = None,
    select: str | None = None,
    dtype: DType | None = None,
    strategy: str = "auto",
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    allow_overflow: bool = False,
    files: int | None = None,
    verify: bool = True,
    cache: bool = False,
    staging_bytes: Size | None = None,
    max_buffer_bytes: Size | None = None,
    alignment: int | None = None,
) -> Message:
    """The report of `weightlift plan --json`: a load's memory and reads, from the headers alone.

    Args:
        path: A safetensors file, an index, or a folder that holds either.
        hosts: The number of workers.
        devices: Each worker's, such as "8xcuda" or "4xcpu". By default this machine's GPUs, or
            else "cpu".
        layout: "replicate", "fsdp", "tp", the path of a rule file, or its contents as a dict.
        mesh: Axes that all devices fill in row-major order, such as {"dp": 2, "tp": 4}.
        select: A regular expression that the whole names of the tensors to load match.
        strategy: "auto", "local" or "exchange".
        dtype, variant, the three allow_ options, files, staging_bytes: As for `load`.
        max_buffer_bytes: The largest single buffer on a device, 4 GiB by default.
        alignment: Of shards in host memory. JAX attaches without a copy only if it is 64 or more.
    """
    reading = Reading(
        variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
    )
    spec = _spec(layout, mesh, dtype, strategy, reading) | {"select": select}
    spec |= _sizes(staging_bytes, max_buffer_bytes, alignment)
    report = _engine.plan(os.fspath(path), json.dumps(spec), hosts, devices or "")
    return _with_warnings(json.loads(report))


def inspect(
    path: Path,
    *,
    variant: str | None = None,
    allow_trailing_bytes: bool = False,
    allow_unversioned: bool = False,
    files: int | None = None,
) -> Message:
    """What `weightlift inspect --json` prints: the files with their metadata, and the tensors.

    It reads only the headers. The arguments and the errors are those of `load`.
    """
    reading = Reading(variant, allow_trailing_bytes, allow_unversioned, files=files)
    return _with_warnings(
        json.loads(_engine.inspect(os.fspath(path), json.dumps(reading.fields())))
    )


class Client:
    """Calls the coordinator at `address`, which is HOST:PORT. Any thread may use it.

    It holds no connection between calls, and reads the files for each. Besides the errors of
    `weightlift.load`, a call raises ConnectionError if the coordinator stays unreachable for a few
    seconds, and PermissionError if that wants another token or is another user's.

    Args:
        tls: Use TLS with the system's authorities.
        tls_ca: Use TLS, and trust this authority.
        tls_cert, tls_key: This process's certificate and its private key, in PEM.
        token_file: Send the bearer token in this file.
        insecure: Trust another user's coordinator, and let a token leave the machine without TLS.
    """

    def __init__(
        self,
        address: str,
        *,
        tls: bool = False,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        token_file: Path | None = None,
        insecure: bool = False,
    ) -> None:
        files = (tls_cert, tls_key, tls_ca, token_file)
        cert, key, authority, token = (_arguments.absolute(file or "") for file in files)
        self.address = address
        self._endpoint = (address, cert, key, authority, token, tls, insecure)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def plan(
        self,
        path: Path,
        hosts: int | None = None,
        *,
        workers: Sequence[str] = (),
        devices: str | None = None,
        layout: Layout = "replicate",
        mesh: Mesh | None = None,
        select: str | None = None,
        dtype: DType | None = None,
        strategy: str = "auto",
        variant: str | None = None,
        allow_trailing_bytes: bool = False,
        allow_unversioned: bool = False,
        allow_overflow: bool = False,
        files: int | None = None,
        verify: bool = True,
        cache: bool = False,
        staging_bytes: Size | None = None,
        max_buffer_bytes: Size | None = None,
        alignment: int | None = None,
        wait: float | None = None,
    ) -> Message:
        """The report that `load` would start from. It takes no memory, and need not fit.

        With `devices`, such as "8xcuda", it is for imagined hosts, not for the registered workers.
        """
        reading = Reading(
            variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
        )
        spec = _spec(layout, mesh, dtype, strategy, reading) | {"select": select}
        spec |= _sizes(staging_bytes, max_buffer_bytes, alignment)
        request = _request(path, spec, hosts, workers, wait)
        if devices is not None:
            kind, count = _engine.host_shape(devices)
            request[f"{kind}_devices"] = count
        return _with_warnings(self._call("Plan", request))

    def load(
        self,
        path: Path,
        name: str | None = None,
        hosts: int | None = None,
        *,
        workers: Sequence[str] = (),
        layout: Layout = "replicate",
        mesh: Mesh | None = None,
        select: str | None = None,
        dtype: DType | None = None,
        strategy: str = "auto",
        variant: str | None = None,
        allow_trailing_bytes: bool = False,
        allow_unversioned: bool = False,
        allow_overflow: bool = False,
        files: int | None = None,
        verify: bool = True,
        cache: bool = False,
        staging_bytes: Size | None = None,
        max_buffer_bytes: Size | None = None,
        alignment: int | None = None,
        digest: bool = False,
        replace: bool = False,
        wait: float | None = None,
        progress: Callable[[Message], object] | None = None,
    ) -> Message:
        """Makes a checkpoint resident, and returns the report once every host has its shards.

        It rides out a restart of the coordinator. Ctrl-C, or an exception from `progress`, ends
        only the waiting: the load goes on until `cancel` ends it.

        Args:
            path: As the workers see it. A relative one starts from this process's folder.
            name: What programs attach to. By default the last part of `path`, which is refused
                while a model from another path has that name.
            hosts: Load onto this many workers, the first in order.
            workers: Or onto those with these ids, in this order.
            digest: Read each shard back, and list its SHA-256 under "shards".
            replace: Free the old version of this name first.
            wait: The seconds to wait for missing workers, 300 by default.
            progress: Called on this thread with the model's "state", "done_bytes", "total_bytes"
                and more: on each change of state, and up to ten times a second between.
            The others are those of `weightlift.plan`.

        Raises:
            FileExistsError: A different load of this name is running, or the default is taken.
            TimeoutError: Workers stayed missing, or one stalled.
            RuntimeError: The load was cancelled, or lost a worker.
        """
        reading = Reading(
            variant, allow_trailing_bytes, allow_unversioned, allow_overflow, files, verify, cache
        )
        spec = _spec(layout, mesh, dtype, strategy, reading) | {"select": select}
        spec |= _sizes(staging_bytes, max_buffer_bytes, alignment)
        request = _request(path, spec | {"digest": digest}, hosts, workers, wait)
        request["name"] = _engine.default_name(os.fspath(path)) if name is None else name
        request |= {
            "name_is_default": name is None,
            "replace": replace,
            "request_id": uuid.uuid4().hex,
            "publisher": path.publisher if isinstance(path, Published) else "",
        }
        model: Message = {}
        shards: list[Message] = []

        def on_event(text: str) -> None:
            nonlocal model
            if not text:
                shards.clear()
                return
            event = json.loads(text)
            shards.extend(event["shards"])
            if "model" in event:
                model = event["model"]
                if progress is not None:
                    progress(dict(model))

        _engine.watch_load(self._endpoint, json.dumps(request), on_event)
        if "report" in model:
            return _with_warnings(model["report"] | {"shards": shards})
        lost = f"{model['name']!r} is ready, but its report was lost when the coordinator restarted"
        if digest:
            raise OSError(f"{lost}; load it again for the digests")
        return _with_warnings(
            {key: model[key] for key in ("name", "version")} | {"warnings": [lost]}
        )

    def wait(self, name: str, after: int = 0, timeout: float | None = None) -> Message:
        """Returns the model once a version later than `after` is ready, or raises TimeoutError."""
        seconds = math.inf if timeout is None else timeout
        model: Message = json.loads(_engine.await_version(self._endpoint, name, after, seconds))
        return model

    def status(self) -> Message:
        """The "workers", and the "models" that are loading or hold memory."""
        return self._call("List", {})

    def cancel(self, name: str) -> Message:
        """Ends the running load of `name`, and returns the model once its memory is free.

        FileNotFoundError for an unknown name. RuntimeError if it is not loading, or is committing.
        """
        return self._call("Cancel", {"name": name})

    def unload(self, name: str) -> Message:
        """Drops every version of `name`, and returns the newest. Attached programs keep theirs.

        FileNotFoundError for an unknown name.
        """
        return self._call("Unload", {"name": name})

    def _call(self, method: str, request: Message) -> Message:
        response: Message = json.loads(_engine.call(self._endpoint, method, json.dumps(request)))
        return response


def _spec(
    layout: Layout,
    mesh: Mesh | None,
    dtype: DType | None,
    strategy: str,
    reading: Reading,
) -> Message:
    if isinstance(layout, Mapping):
        spec: Message = json.loads(_engine.layout(json.dumps(dict(layout)), True))
    else:
        spec = json.loads(_engine.layout(os.fspath(layout), False))
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    return spec | {
        "mesh": mesh,
        "dtype": _arguments.dtype_text(dtype),
        "strategy": strategy,
        **reading.fields(),
    }


def _sizes(staging: Size | None, max_buffer: Size | None, alignment: int | None) -> Message:
    sizes = {"staging_bytes": staging, "max_buffer_bytes": max_buffer, "alignment": alignment}
    return {field: _arguments.size(value) for field, value in sizes.items()}


def _request(
    path: Path, spec: Message, hosts: int | None, workers: Sequence[str], wait: float | None
) -> Message:
    if isinstance(workers, str):
        raise ValueError(f"workers is a list of ids, not {workers!r}")
    spec = spec | {"checkpoint": _arguments.absolute(path)}
    _engine.check_spec(json.dumps(spec))  # Here, so that an address with secrets is never sent.
    return {
        "spec": spec,
        "hosts": hosts,
        "workers": list(workers),
        "wait_seconds": None if wait is None else math.ceil(wait),
    }


def _with_warnings(report: Message) -> Message:
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return report
