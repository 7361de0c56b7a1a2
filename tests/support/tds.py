"""Just enough of SQL Server's wire protocol, TDS, for a real driver to log in, send batches and cancel one.

It runs no SQL. A SELECT gets the one row (42,), and a WAITFOR gets no answer until it is cancelled.
"""

import socketserver
import struct
import threading

BATCH, ATTENTION, LOGIN, PRELOGIN = 1, 6, 16, 18


def done(status=0, rows=0):
    return struct.pack("<BHHQ", 0xFD, status, 0, rows)


def token(kind, body):
    return struct.pack("<BH", kind, len(body)) + body


def short_text(text):
    return bytes([len(text)]) + text.encode("utf-16-le")


def error(message):
    text = struct.pack("<H", len(message)) + message.encode("utf-16-le")
    return token(0xAA, struct.pack("<IBB", 50000, 1, 16) + text + short_text("") * 2 + struct.pack("<I", 1)) + done(2)


VERSION_WITHOUT_ENCRYPTION = struct.pack(">BHHBHHB", 0, 11, 6, 1, 17, 1, 0xFF) + bytes([16, 0, 0, 0, 0, 0, 2])
LOGGED_IN = token(0xAD, b"\x01\x74\x00\x00\x04" + short_text("stand-in") + bytes([16, 0, 0, 0])) + done()
ONE_ROW = struct.pack("<BHIHB", 0x81, 1, 0, 0, 0x38) + short_text("n") + struct.pack("<Bi", 0xD1, 42) + done(0x10, 1)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        message = b""
        while len(header := self.rfile.read(8)) == 8:
            kind, last, length = struct.unpack_from(">BBH", header)
            message += self.rfile.read(length - 8)
            if last & 1:
                if (reply := self.reply_to(kind, message)) is not None:
                    self.wfile.write(struct.pack(">BBHHBB", 4, 1, len(reply) + 8, 51, 1, 0) + reply)
                message = b""

    def reply_to(self, kind, message):
        if kind == PRELOGIN:
            return VERSION_WITHOUT_ENCRYPTION
        if kind == LOGIN:
            self.server.logins.append(message)
            return LOGGED_IN
        if kind == ATTENTION:
            if self.server.waiting.is_set():
                self.server.cancelled.set()
            return done(0x20)
        sql = message[int.from_bytes(message[:4], "little") :].decode("utf-16-le")
        self.server.batches.append(sql)
        if sql.startswith("WAITFOR"):
            self.server.waiting.set()
            return None
        if sql.startswith("THROW"):
            return error("thrown on purpose")
        return ONE_ROW if sql.startswith("SELECT") else done()


class TdsServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"mssql://loader:tds-Pw-51c0@127.0.0.1:{self.server_address[1]}/sales"
        self.logins, self.batches = [], []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
