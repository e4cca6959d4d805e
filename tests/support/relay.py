"""A link to a coordinator or a worker that a test can break."""

import contextlib
import socket
import threading


class Relay:
    """Passes connections on to a port on loopback.

    What clients send goes through `tamper(offset in the connection, data)`, which returns what to
    pass on, or None to end the connection.
    """

    def __init__(self, port, tamper=lambda offset, data: data, host="127.0.0.1"):
        self._port = port
        self._tamper = tamper
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._deaf = set()
        self._threads = []
        self.lost_bytes = 0
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for connection in [self._listener, *self._sockets]:
            connection.close()

    def lose_replies(self):
        """From now on, what the server sends on the present connections never arrives."""
        self._deaf.update(self._sockets[::2])

    def cut(self):
        """Ends the present connections."""
        hang_up(*self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for args in (client, server, self._tamper), (server, client, None):
                    self._threads.append(threading.Thread(target=self._pump, args=args))
                    self._threads[-1].start()

    def _pump(self, source, sink, tamper):
        offset = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                offset += len(data)
                if tamper and (data := tamper(offset - len(data), data)) is None:
                    break
                if sink in self._deaf:
                    self.lost_bytes += len(data)
                else:
                    sink.sendall(data)
        hang_up(source, sink)


def hang_up(*connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
