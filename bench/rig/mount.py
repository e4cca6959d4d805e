"""Mounts what store.py serves, read-only. Usage: mount.py ADDRESS PORT MOUNT_POINT

As with NFS, requests overlap on one connection, and sizes and times are the store's. It keeps
nothing and asks for nothing of its own accord: all caching and read-ahead are the kernel's.
"""

import json
import os
import socket
import struct
import sys
import threading
from typing import Any

import mfusepy

REQUESTS_AT_ONCE = 64
ATTRIBUTE_SECONDS = 60


class Connection:
    """For many threads. Each reads its own reply, once the one before it has."""

    def __init__(self, address: str, port: int) -> None:
        self._socket = socket.create_connection((address, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sending = threading.Lock()
        self._last_reply = threading.Lock()  # Held until the latest request's reply has been read.

    def call(self, *request: object) -> bytes:
        mine = threading.Lock()
        with mine:
            with self._sending:
                self._socket.sendall(json.dumps(request).encode() + b"\n")
                earlier, self._last_reply = self._last_reply, mine
            with earlier:
                (size,) = struct.unpack("<q", self._receive(8))
                if size < 0:
                    raise OSError(-size, os.strerror(-size))
                return self._receive(size)

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError("the store has gone")
            data += more
        return data


class Operations:
    use_ns = True

    def __init__(self, store: Connection) -> None:
        self._store = store

    def init_with_config(self, connection: Any, config: Any) -> None:
        connection.max_background = connection.congestion_threshold = REQUESTS_AT_ONCE
        config.kernel_cache = True
        config.attr_timeout = config.entry_timeout = ATTRIBUTE_SECONDS
        print("mounted", flush=True)

    def getattr(self, path: str, fh: int | None = None) -> Any:
        return json.loads(self._store.call("stat", path))

    def readdir(self, path: str, fh: int) -> list[str]:
        return [".", "..", *json.loads(self._store.call("list", path))]

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        return self._store.call("read", path, offset, size)


def main(address: str, port: str, mount_point: str) -> None:
    operations = Operations(Connection(address, int(port)))
    mfusepy.FUSE(operations, mount_point, foreground=True, ro=True, max_threads=REQUESTS_AT_ONCE)


if __name__ == "__main__":
    main(*sys.argv[1:])
