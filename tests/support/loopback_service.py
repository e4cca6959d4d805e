"""The frame of small HTTP stand-ins for the clouds' services."""

import contextlib
import http.client
import http.server
import json
import socket
import threading
import traceback
from dataclasses import dataclass
from email.message import Message
from urllib.parse import parse_qsl


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))

    @property
    def form(self):
        assert self.method == "POST"
        assert self.headers["Content-Type"] == "application/x-www-form-urlencoded"
        return dict(parse_qsl(self.body.decode(), strict_parsing=True))

    @property
    def start(self):
        """Of its range, or -1."""
        return int(self.headers.get("Range", "=-1-").split("=")[1].rsplit("-", 1)[0])

    def forward(self, port):
        """The answer of another server on loopback. A signature stays valid."""
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request(self.method, self.target, self.body or None, dict(self.headers))
            response = connection.getresponse()
            dropped = ("transfer-encoding", "connection")
            headers = {k: v for k, v in response.getheaders() if k.lower() not in dropped}
            return response.status, response.read(), headers
        finally:
            connection.close()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        try:
            status, body, *headers = self.server.answer(request)
        except Exception:
            self.server.complaints.append(traceback.format_exc())
            status, body, headers = 418, b"", []
        body = json.dumps(body) if isinstance(body, dict) else body
        body = body.encode() if isinstance(body, str) else body
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(*headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = respond  # noqa: N815

    def log_message(self, *_):
        pass


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Serves while it is entered. A complaint then fails the test."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.requests, self.complaints = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert not self.complaints, self.complaints[0]

    def handle_error(self, *_):
        pass  # A load that fails hangs up on its other requests.


class Service(LoopbackServer):
    """`answer(request)` gives a status, a body and maybe headers. What it raises fails the test."""

    request_queue_size = 256

    def __init__(self, answer, tls=None):
        super().__init__(Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"


def failing_at_first(service, count, answer):
    """Makes `service` give this answer to its first few requests."""
    serve = service.answer
    service.answer = lambda request: answer if len(service.requests) <= count else serve(request)


@contextlib.contextmanager
def dead_host():
    """A host and port on loopback that refuses connections."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


def refused_in_secrecy(result, secrets, *mentions):
    message = result.refused(*mentions)
    for secret in secrets:
        assert secret not in result.stdout + result.stderr
    return message
