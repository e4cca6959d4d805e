"""Serves a folder to mount.py, and logs every read. Usage: store.py ADDRESS PORT FOLDER LOG

A request is a line of JSON, [operation, path, arguments...]. Replies come in order: a signed 64-bit
length and that many bytes, or a negated errno.
"""

import errno
import json
import os
import socketserver
import struct
import sys
from pathlib import Path


class Client(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    folder: Path
    log: int

    def handle(self) -> None:
        for line in self.rfile:
            operation, name, *arguments = json.loads(line)
            try:
                reply = self.answer(operation, name.lstrip("/"), *arguments)
            except OSError as error:
                self.wfile.write(struct.pack("<q", -(error.errno or errno.EIO)))
            else:
                self.wfile.write(struct.pack("<q", len(reply)) + reply)

    def answer(self, operation: str, name: str, offset: int = 0, size: int = 0) -> bytes:
        path = self.folder / name
        if operation == "list":
            return json.dumps(os.listdir(path)).encode()
        if operation == "stat":
            stat = path.stat()
            fields = {f: getattr(stat, f) for f in ("st_mode", "st_nlink", "st_size")}
            times = {f: getattr(stat, f"{f}_ns") for f in ("st_atime", "st_mtime", "st_ctime")}
            return json.dumps(fields | times).encode()
        with path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, offset)
        os.write(self.log, f"{self.client_address[0]} {offset} {len(data)} {name}\n".encode())
        return data


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 256


def main(address: str, port: str, folder: str, log: str) -> None:
    Client.folder = Path(folder)
    Client.log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with Server((address, int(port)), Client) as server:
        print("serving", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
