"""A TCP relay that can be cut, which stands in for a network that fails."""

import socket
import threading
from contextlib import suppress


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Relay:
    def __init__(self, target, enter=lambda: None):
        """`enter` moves the thread that connects to `target` into its network namespace."""
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._open = set()
        self._cut = False
        self.poison = None
        """A connection breaks just before these bytes."""
        self.met_poison = threading.Event()
        threading.Thread(target=self._serve, args=[target, enter], daemon=True).start()

    def cut(self):
        self._cut = True
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._cut = False
        self.poison = None
        self.met_poison.clear()

    def close(self):
        self.cut()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _serve(self, target, enter):
        enter()
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    if self._cut:
                        raise ConnectionError
                    far = socket.create_connection(target)
                except OSError:
                    near.close()
                    continue
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._open.add(pair[0])
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while chunk := source.recv(1 << 18):
                poison = self.poison
                if poison and poison in chunk:
                    self.met_poison.set()
                    sink.sendall(chunk.partition(poison)[0])
                    break
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        self._open.discard(source)
        source.close()
