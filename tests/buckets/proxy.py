"""Stands between a client and the server, counts what passes, and fails as it is told to."""

import http.client
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_LONGEST_STALL = 60


class Request(NamedTuple):
    method: str
    path: str
    sent: int


class Proxy(ThreadingHTTPServer):
    """`fault` is asked about each request. It gives None, a status with or without a body, or one of these:

    "drop" closes the connection, "lose" does so after the server has acted, "cut" in the midst of the
    answer, and "stall" sends nothing until the proxy is `released`.
    """

    request_queue_size = 128

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = server_port, self.server_address[1]
        self.fault = lambda request: None
        self.requests, self.answers = [], []
        self.released = threading.Event()

    @property
    def downloaded(self):
        return sum(self.answers)

    @property
    def uploaded(self):
        return sum(request.sent for request in self.requests)

    def forget(self):
        self.requests.clear()
        self.answers.clear()

    def handle_error(self, request, client_address):
        pass  # A client has hung up.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, self.path, len(body)))
        fault = self.server.fault(request) if len(body) == size else "drop"
        if fault == "stall":
            self.server.released.wait(_LONGEST_STALL)
        if fault in ("drop", "stall"):
            return self.hang_up()
        if isinstance(fault, int | tuple):
            status, data = fault if isinstance(fault, tuple) else (fault, b"")
            return self.answer(status, [("Content-Length", len(data))], data)
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=_LONGEST_STALL)
        try:
            upstream.request(self.command, self.path, body or None, dict(self.headers))
            response = upstream.getresponse()
            data = response.read()
        finally:
            upstream.close()
        if fault == "lose":
            return self.hang_up()
        headers = [pair for pair in response.getheaders() if pair[0].lower() != "transfer-encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        self.server.answers.append(len(data))
        self.answer(response.status, headers, data[: len(data) // 2] if fault == "cut" else data)
        return self.hang_up() if fault == "cut" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *arguments):
        pass


@contextmanager
def proxy_for(server_port):
    with Proxy(server_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.released.set()
            proxy.shutdown()
