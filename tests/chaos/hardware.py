"""A host's storage and links, which the faults act on."""

import contextlib
import struct
import threading

from tests.support.read_gate import ReadGate
from tests.support.relay import Relay

BYTES_A_SECOND = 20e6


class Disk:
    """Serves one host's reads at a steady rate, and can hold one of them."""

    def __init__(self):
        self._gate = ReadGate()
        self.words = self._gate.everywhere(least_bytes=1)
        self._is_due = lambda read: False
        self._served = 0
        self.held = None
        self._over = threading.Event()
        self._server = threading.Thread(target=self._serve)
        self._server.start()

    def hold_at(self, position):
        """Holds the read that takes it past this many bytes of weights, or with None the first."""

        def is_due(read):
            is_header = read.offset <= 8 and read.size < 4096
            return position is None or (not is_header and self._served > position)

        self._is_due = is_due

    def release(self, error_number=0):
        if self.held:
            with contextlib.suppress(OSError), contextlib.closing(self.held):
                self.held.fail(error_number)
            self.held = None

    def _serve(self):
        while not self._over.is_set():
            # Its process may be killed at any point.
            with contextlib.suppress(OSError, struct.error):
                if self._gate.has_read(0.2):
                    self._take(self._gate.wait())

    def _take(self, read):
        self._served += read.size
        if self._is_due(read):
            self._is_due, self.held = lambda read: False, read
            return
        with contextlib.closing(read):
            self._over.wait(read.size / BYTES_A_SECOND)
            read.release()

    def close(self):
        self._over.set()
        self._server.join()
        self._gate.close()


class Link(Relay):
    """The way to a port on loopback."""

    def __init__(self, port, host="127.0.0.1"):
        self._whole = threading.Event()
        self._whole.set()
        self._silent = self._has_carried = False
        # Whether being severed has ended a connection or stopped any bytes.
        self.was_in_use = False
        super().__init__(port, self._carry, host)

    def __exit__(self, *details):
        self.mend()
        super().__exit__(*details)

    def sever(self, silent):
        self._silent = silent
        self._whole.clear()
        if not silent:
            self.was_in_use |= self._has_carried
            self.cut()

    def mend(self):
        self._whole.set()

    def _carry(self, offset, data):
        self._has_carried = True
        if not self._whole.is_set():
            self.was_in_use = True
            if not self._silent:
                return None
            self._whole.wait()
        return data
