"""Stands before a server on loopback, caps what it sends as an object store does, and counts."""

import contextlib
import math
import re
import socket
import threading
import time
from typing import Self

CHUNK_BYTES = 128 << 10
# How far a sender that was woken late may catch up. So no burst is longer.
SLACK_SECONDS = 0.02
REQUEST = re.compile(rb" HTTP/1\.1\r\n")


class Pace:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._free_at = 0.0

    def wait(self, size: int) -> None:
        """Until so many bytes would have passed, after those of earlier callers."""
        with self._lock:
            start = max(self._free_at, time.monotonic() - SLACK_SECONDS)
            due = self._free_at = start + size / self._rate
        if (left := due - time.monotonic()) > 0:
            time.sleep(left)


class Relay:
    """A context manager. Rates are in bytes a second. It changes no byte, so signatures hold."""

    def __init__(self, port: int, each: float = math.inf, total: float = math.inf) -> None:
        self._port, self._each, self._total = port, each, Pace(total)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._lock = threading.Lock()
        # Headers count too.
        self.sent_bytes = self.requests = self.connections = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upward = threading.Thread(target=self._carry_up, args=[client, server], daemon=True)
            upward.start()
            own, chunk = Pace(self._each), memoryview(bytearray(CHUNK_BYTES))
            with contextlib.suppress(OSError):
                while size := server.recv_into(chunk):
                    with self._lock:
                        self.sent_bytes += size
                    own.wait(size)
                    self._total.wait(size)
                    client.sendall(chunk[:size])
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            upward.join()

    def _carry_up(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(CHUNK_BYTES):
                with self._lock:
                    self.requests += len(REQUEST.findall(data))
                server.sendall(data)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
