"""S3 servers on loopback, and a proxy in front of one that counts, fails and cuts off."""

import http.client
import json
import logging
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",  # so that the retries under test are prebake's
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@contextmanager
def moto():
    from moto import backends
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        # It would look through its own folders for every request, which takes longer than the request.
        services = list(backends.list_of_moto_modules())
        with mock.patch.object(backends, "list_of_moto_modules", return_value=services):
            yield server.get_host_and_port()[1]
    finally:
        server.stop()
        server._server.server_close()


@contextmanager
def seaweed(program, folder):
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    user = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    flags |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0, "s3.iam": "false"}
    flags |= {"s3.localSocket": folder / "s3.sock", "filer.localSocket": folder / "filer.sock"}
    flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 50, "volume.minFreeSpace": 0}
    command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, (folder / "log").read_text()[-2000:]
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.1)
            yield ports["s3.port"]
        finally:
            process.kill()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            fault = proxy.fault(self.command, self.path, self.headers)
        if isinstance(fault, int):
            code = {501: "NotImplemented", 403: "AccessDenied"}.get(fault, "InternalError")
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", len(content))]
        else:
            status, headers, content = self._ask(body)
        if fault == "flip" and content:
            content = content[:-1] + bytes([content[-1] ^ 1])
        if fault == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        with proxy.lock:
            proxy.requests.append((self.command, self.path, len(content), fault))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    def _ask(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        finally:
            connection.close()
        dropped = ["connection", "transfer-encoding"]
        if self.command != "HEAD":
            dropped.append("content-length")
        headers = [pair for pair in reply.getheaders() if pair[0].lower() not in dropped]
        if self.command != "HEAD" or reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        return reply.status, headers, content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    """`fault` takes a request and gives None, a status, "cut" or "flip"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.lock, self.url = upstream, threading.Lock(), f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.fault = [], lambda *_: None

    def handle_error(self, *_):
        pass  # a client that hangs up

    def fetched(self, part=""):
        return sum(size for method, path, size, _ in self.requests if method == "GET" and part in path)
