"""Holds a load of a cached file at one read, until the test says how that read ends."""

import contextlib
import os
import select
import socket
import struct
import tempfile
import threading

from tests.support.command import BUILT, TIMEOUT

LARGE_READ = 256 << 10  # Smaller reads are of headers.
QUESTION = struct.Struct("3q")


class HeldRead:
    def __init__(self, connection):
        self._connection = connection
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self.pid = struct.unpack("3i", peer)[0]
        connection.settimeout(TIMEOUT)
        self.rank, self.offset, self.size = QUESTION.unpack(connection.recv(QUESTION.size))

    def wait_for_exit(self):
        """Returns once the process that was never answered has ended."""
        assert self._connection.recv(1) == b""

    def release(self):
        self._connection.sendall(b"\0")

    def fail(self, error_number):
        self._connection.sendall(bytes([error_number]))

    def close(self):
        self._connection.close()


class ReadGate:
    def __init__(self):
        # Not pytest's folder, whose path can be too long for a socket.
        self._folder = tempfile.TemporaryDirectory(prefix="gate-")
        self._path = os.path.join(self._folder.name, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._path)
        self._listener.listen()
        self._listener.settimeout(TIMEOUT)
        self._connections = []

    def at(self, offset, least_bytes=LARGE_READ):
        """Words to put before a command, so that it stops before reading the byte at `offset`."""
        return [
            "env",
            f"LD_PRELOAD={BUILT / 'tests/libread_gate.so'}",
            f"READ_GATE_SOCKET={self._path}",
            f"READ_GATE_OFFSET={offset}",
            f"READ_GATE_BYTES={least_bytes}",
        ]

    def everywhere(self, least_bytes=LARGE_READ):
        """Words to put before a command, so that it stops before each large read."""
        return self.at(-1, least_bytes)

    @contextlib.contextmanager
    def slowing(self, seconds):
        """Meanwhile lets the reads through one by one, each taking this long."""

        over = threading.Event()

        def serve():
            while not over.is_set():
                if self.has_read(seconds):
                    read = self.wait()
                    over.wait(seconds)
                    with contextlib.suppress(BrokenPipeError):  # The job may have ended.
                        read.release()

        server = threading.Thread(target=serve)
        server.start()
        try:
            yield
        finally:
            over.set()
            server.join()

    def has_read(self, seconds):
        """Whether one reaches the gate within this time."""
        return bool(select.select([self._listener], [], [], seconds)[0])

    def wait(self):
        """Returns the next read that reaches the gate. Raises if none does."""
        self._connections.append(self._listener.accept()[0])
        return HeldRead(self._connections[-1])

    def open(self):
        """Lets all later reads pass, such as the retry of a short one."""
        self._listener.close()

    def close(self):
        for connection in [self._listener, *self._connections]:
            connection.close()
        self._folder.cleanup()
