"""Attaches to resident weights: through the client library, or by the wire protocol itself."""

import contextlib
import json
import os
import re
import socket
import struct
import subprocess

from tests.support.checkpoints import files_of
from tests.support.command import BUILT, read_until, run
from tests.support.oracle import (
    REPLICATE,
    Reference,
    expected_shards,
    reported_shards,
    selection,
    splits_of,
)
from tests.support.waiting import PATIENCE

PROBE = BUILT / "tests/attach_probe"
LINE = re.compile(r"\n\Z")


def probe_command(worker, name, *flags):
    return [str(word) for word in (PROBE, "--socket", worker.socket, "--name", name, *flags)]


def attach(worker, name, *flags, env=None, under=()):
    """What a program that attaches and then ends has seen."""
    return run([*under, *probe_command(worker, name, *flags)], env).report()


def refused(code, worker, name, *flags, env=None):
    """The message of an attach that must fail with the status code of this name."""
    result = run(probe_command(worker, name, *flags), env)
    assert (result.status, result.stdout) == (1, ""), str(result)
    assert result.stderr.startswith(f"{code}: "), str(result)
    return result.stderr


class Client:
    """A program that stays attached until its context ends."""

    def __init__(self, worker, name, *flags, env=None, under=()):
        self.popen = subprocess.Popen(
            [*under, *probe_command(worker, name, "--hold", *flags)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.first = None

    def __enter__(self):
        self.first = json.loads(self._line())
        return self

    def __exit__(self, *_):
        self.kill()
        self.popen.stdin.close()
        self.popen.stdout.close()

    def _line(self):
        return read_until(self.popen.stdout.fileno(), LINE).strip()

    def tell(self, order):
        self.popen.stdin.write(f"{order}\n".encode())

    def ask(self, order):
        self.tell(order)
        return self._line()

    def look(self):
        """What its memory holds now."""
        return json.loads(self.ask("digest"))

    def end(self):
        self.popen.stdin.close()
        return self.popen.wait(PATIENCE)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


def assert_exact(seen, checkpoint, layout=REPLICATE, mesh=None, devices=None):
    """Checks one attachment, or a list of them, against the oracle.

    Together they must cover `devices`: by default the whole mesh, or with no mesh the one seen.
    """
    seen = seen if isinstance(seen, list) else [seen]
    shards = [shard for attachment in seen for shard in attachment["shards"]]
    if mesh is None:
        devices = [attachment["global_device"] for attachment in seen]
        mesh = {layout: max(devices) + 1}
    expected = expected_shards(checkpoint, layout, mesh)
    expected = {key: s for key, s in expected.items() if devices is None or key[1] in devices}
    assert reported_shards({"shards": shards}) == expected

    files = [Reference(path).file for path in files_of(checkpoint)]
    shapes = {name: file.get_slice(name).get_shape() for file in files for name in file.keys()}  # noqa: SIM118
    for shard in shards:
        shape = shapes[shard["name"]]
        assert shard["global_shape"] == shape, shard
        splits = splits_of(layout, shard["name"], len(shape))
        runs = selection(shape, splits, mesh, shard["global_device"])
        if all(runs):
            assert shard["global_offsets"] == [dim[0][0] for dim in runs], shard


def framed(data):
    return struct.pack("<I", len(data)) + data


class Wire:
    """A connection to a worker's socket, following attach.proto."""

    def __init__(self, v1, worker):
        self._v1 = v1
        self._stack = contextlib.ExitStack()
        self.socket = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.connect(str(worker.socket))
        self.socket.settimeout(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _receive(self, size):
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            assert more, "the worker hung up without an answer"
            data += more
        return data

    def response(self):
        (size,) = struct.unpack("<I", self._receive(4))
        return self._v1.AttachResponse.FromString(self._receive(size))

    def attach(self, **fields):
        """The response, and the descriptor of each buffer."""
        self.socket.sendall(framed(self._v1.AttachRequest(**fields).SerializeToString()))
        response = self.response()
        fds = [fd for _ in response.buffers for fd in socket.recv_fds(self.socket, 1, 1)[1]]
        for fd in fds:
            self._stack.callback(os.close, fd)
        return response, fds
