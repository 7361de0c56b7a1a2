"""A TCP proxy in front of a test's own PostgreSQL, which can lose the reply to a commit or fall silent."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit

_IDLE = b"Z\0\0\0\x05I"


class Proxy:
    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.url += f"{'&' if '?' in url else '?'}sslmode=disable"
        self.lose_reply = None
        """"close" or "hang": what becomes of the connection on which a leader's next commit lands."""
        self.cut_at = None
        """Requests with these bytes in them lose their end, and nothing passes afterwards."""
        self.lost = self.requests = 0
        self.passing = threading.Event()
        self.passing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        _hang_up(*self._sockets)
        self._listener.close()
        self.passing.set()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self._port))
            except OSError:
                client.close()
                continue
            self._sockets += [client, server]
            fenced = threading.Event()
            for each in client, server:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for ends in (client, server, fenced, False), (server, client, fenced, True):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, fenced, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                self.passing.wait()
                if not is_reply:
                    self.requests += 1
                    if b"SELECT fence(" in data:
                        fenced.set()
                    if self.cut_at and self.cut_at in data:
                        self.passing.clear()
                        # Without its Sync message the statement runs, and its transaction stays open.
                        data = data[:-5]
                elif self.lose_reply and fenced.is_set() and _tells_of_commit(data):
                    how, self.lose_reply = self.lose_reply, None
                    self.lost += 1
                    if how == "hang":
                        continue
                    break
                target.sendall(data)
        self.passing.wait()
        _hang_up(source, target)
        source.close()


def _tells_of_commit(reply):
    return reply.endswith((b"SELECT 1\0" + _IDLE, b"COMMIT\0" + _IDLE))


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
