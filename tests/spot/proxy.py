"""A TCP proxy on loopback, which makes the server behind it seem away or slow."""

import contextlib
import re
import socket
import socketserver
import threading
import time
import urllib.parse


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = "127.0.0.1", urllib.parse.urlparse(endpoint).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_away, self.delay = False, 0.0  # The delay is for each block of a checkpoint's file.
        self.requests = []  # As "PUT /data/run/train.log".
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_checkpoint = False
        with socket.create_connection(self.server.target) as upstream:
            for side in (upstream, self.request):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pump, args=(upstream, self.request), daemon=True).start()
            self.pump(self.request, upstream)

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while (block := source.recv(1 << 18)) and not self.server.is_away:
                if found := re.match(rb"((?:GET|PUT|POST|DELETE|HEAD) /\S*) HTTP", block):
                    self.server.requests.append(found[1].decode())
                    self.is_checkpoint = b"/checkpoint-" in found[1]
                time.sleep(self.server.delay * self.is_checkpoint)
                sink.sendall(block)
        for side in (source, sink):
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)
