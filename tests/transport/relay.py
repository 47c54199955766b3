"""A slow or frozen network in front of a server, and a directory of such servers."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

from ps.layout import Layout
from ps.protocol.transport import Endpoint
from ps.protocol.view import ShardInfo, View
from ps.transport.addresses import join_address, split_address

_PIECE = 16 << 10


class Relay:
    """Listens on the server's ports at another loopback address, since a proof names its port."""

    def __init__(self, endpoint, *, host="127.0.0.2", bytes_per_second=None):
        self.frozen = False
        self._pause = _PIECE / bytes_per_second if bytes_per_second else 0
        self._sockets = []
        addresses = [self._listen(host, each) for each in endpoint[:2] if each]
        self.endpoint = Endpoint(*addresses)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _listen(self, host, address):
        target = split_address(address)
        listener = socket.create_server((host, target[1]))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _PIECE)
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()
        return join_address(host, target[1])

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(_PIECE)) and not self.frozen:
                sink.sendall(data)
                time.sleep(self._pause * len(data) / _PIECE)


def directory_of(endpoints):
    members = tuple(ShardInfo(endpoint, 1) for endpoint in endpoints)
    view = View("cluster", Layout.even(len(members)), members, {})
    return SimpleNamespace(view=view, refresh=lambda _: None)
