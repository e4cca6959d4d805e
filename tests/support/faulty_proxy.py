"""An HTTP proxy that spoils the requests that it is told to, and counts all that it passes on.

It stands in front of one server on loopback, and keeps the Host header so that signatures hold.
It serves as a forward proxy too, but leads only to that server.
"""

import collections
import http.client
import http.server
import random
import select
import socket
import struct
import threading
import traceback
from dataclasses import dataclass
from email.message import Message
from urllib.parse import urlsplit

from tests.support.command import TIMEOUT
from tests.support.loopback_service import LoopbackServer

LARGE = 2**17  # More than any header of the tests.


@dataclass
class Seen:
    """A request. `start` and `stop` are those of its range, or 0."""

    method: str
    target: str
    headers: Message
    start: int = 0
    stop: int = 0

    @property
    def is_data(self):
        return self.stop - self.start > LARGE


class Exchange(http.server.BaseHTTPRequestHandler):
    """One connection. A fault is a function that is given this, and answers its request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with self.server.lock:
            self.server.connections += 1

    def finish(self):
        self._upstream.close()
        super().finish()

    def fetch(self, without=()):
        """The server's status, headers in lower case, and body."""
        target = self.path if self.path.startswith("/") else "/" + self.path.split("/", 3)[3]
        headers = {k: v for k, v in self.headers.items() if k.lower() not in without}
        for fresh in (False, True):  # The server may have closed the last connection.
            try:
                self._upstream.request(self.command, target, headers=headers)
                response = self._upstream.getresponse()
                break
            except ConnectionError:
                self._upstream.close()
                if fresh:
                    raise
        dropped = ("transfer-encoding", "connection")
        headers = {k.lower(): v for k, v in response.getheaders() if k.lower() not in dropped}
        return response.status, headers, response.read()

    def send(self, status, headers, body, only=None):
        """Promises `body`, and sends it or `only` so many of its bytes."""
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else memoryview(body)[:only]
        with self.server.lock:
            self.server.bytes_sent += len(body)
        self.wfile.write(body)

    def await_hang_up(self):
        self.close_connection = True
        assert select.select([self.connection], [], [], TIMEOUT)[0], "the client never hung up"

    def tunnel(self):
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while True:
                for end in select.select([*other], [], [])[0]:
                    if not (data := end.recv(2**18)):
                        return
                    other[end].sendall(data)

    def respond(self):
        self.seen = Seen(self.command, self.path, self.headers)
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            self.seen.start, self.seen.stop = int(first), int(last) + 1
        try:
            with self.server.lock:
                self.server.requests.append(self.seen)
                if fault := self.server.choose(self.seen):
                    self.server.faults[fault.__name__] += 1
            if fault:
                fault(self)
            elif self.command == "CONNECT":
                self.tunnel()
            else:
                self.send(*self.fetch())
        except ConnectionError:
            self.close_connection = True  # A load that is over hangs up on its other requests.
        except Exception:
            self.close_connection = True
            self.server.complaints.append(traceback.format_exc())

    do_GET = do_HEAD = do_CONNECT = respond  # noqa: N815

    def log_message(self, *_):
        pass


class FaultyProxy(LoopbackServer):
    """`choose` is given each request as a Seen, one at a time, and returns a fault or None."""

    request_queue_size = 512

    def __init__(self, upstream_port, choose=lambda _: None):
        super().__init__(Exchange)
        self.upstream_port, self.choose = upstream_port, choose
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.faults = collections.Counter()
        self.connections = self.bytes_sent = 0

    def address(self, direct):
        """The address through this of an http:// address of its server."""
        return self.url + urlsplit(direct).path


def answer(status, headers=None):
    def fault(exchange):
        exchange.send(status, headers or {}, b"not the bytes that were asked for")

    fault.__name__ = str(status)
    return fault


def reset(exchange):
    exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    exchange.close_connection = True
    exchange.connection.close()


def cut_short(exchange):
    status, headers, body = exchange.fetch()
    exchange.send(status, headers, body, only=len(body) // 2)
    exchange.close_connection = True


def stall(exchange):
    """Sends half of the body, and then nothing."""
    cut_short(exchange)
    exchange.await_hang_up()


def ignore_range(exchange):
    exchange.send(*exchange.fetch(without=["range"]))


def rewrite(changes):
    """Sets headers of the response, or with None removes them."""

    def rewritten(exchange):
        status, headers, body = exchange.fetch()
        exchange.send(status, {k: v for k, v in (headers | changes).items() if v}, body)

    return rewritten


def first(count, fault, among=lambda seen: seen.is_data):
    """Chooses `fault` for the first few requests of some kind."""
    left = [fault] * count
    return lambda seen: left.pop() if left and among(seen) else None


def for_data(fault):
    return lambda seen: fault if seen.is_data else None


def one_in_ten(seed):
    """Chooses a passing fault for one of every ten requests, and each kind in turn."""
    rng, plan = random.Random(seed), []
    kinds = collections.deque(
        [cut_short, answer(503), reset, answer(429, {"retry-after": 0}), cut_short, answer(500)]
    )

    def choose(_):
        if not plan:
            plan.extend(rng.sample([kinds[0], *[None] * 9], 10))
            kinds.rotate(-1)
        return plan.pop()

    return choose
