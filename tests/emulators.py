"""Emulators of Google Cloud Storage and Azure Blob Storage, each behind a proxy on loopback."""

import base64
import http.client
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

import fsspec
import pytest

from tests.isolated import has_only_loopback
from tests.s3_server import BUCKET, free_ports

TOOLS = Path(__file__).parents[1] / ".tools"
GCS = TOOLS / "gcs/bin/gcp-storage-emulator"
AZURITE = TOOLS / "azure/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "wdcp", base64.b64encode(b"not-a-secret").decode()


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


class Reply(NamedTuple):
    status: int
    headers: tuple = ()
    body: bytes = b""


class Proxy(ThreadingHTTPServer):
    """Forwards requests to an emulator. A test may replace `hook`, to see them or inject faults."""

    request_queue_size = 128

    def __init__(self, scheme, emulator_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme, self.url = scheme, f"{scheme}://{BUCKET}"
        self.address = f"127.0.0.1:{self.server_port}"
        self.emulator_port = emulator_port

    def hook(self, request):
        return self.forward(request)

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.emulator_port)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            return Reply(reply.status, tuple(reply.getheaders()), reply.read())
        finally:
            connection.close()


class GcsProxy(Proxy):
    """Enforces `ifGenerationMatch=0` as Google documents it, because the emulator ignores it."""

    _one_at_a_time = threading.Lock()

    def forward(self, request):
        with self._one_at_a_time:
            if request.query.get("ifGenerationMatch") == "0":
                path = urlsplit(request.target).path.removeprefix("/upload")
                if name := request.query.get("name"):
                    path += f"/{quote(name, safe='')}"
                lookup = Request("GET", path.removesuffix("/compose"), {}, b"")
                if super().forward(lookup).status == 200:
                    return Reply(412)
            if request.query.get("uploadType") == "media" and not request.body:
                request = _as_multipart(request)
            return super().forward(request)


def _as_multipart(empty_upload):
    """The same upload in another form. The emulator crashes on a request that has no body."""
    body = b"--x\r\n\r\n{}\r\n--x\r\n\r\n\r\n--x--"
    target = empty_upload.target.replace("uploadType=media", "uploadType=multipart")
    return Request("POST", target, {"Content-Type": "multipart/related; boundary=x"}, body)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return  # The client died.
        reply = self.server.hook(Request(self.command, self.path, dict(self.headers), body))
        headers = {name.lower(): value for name, value in reply.headers}
        headers.pop("transfer-encoding", None)
        headers.pop("connection", None)
        headers.setdefault("content-length", str(len(reply.body)))
        self.send_response_only(reply.status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


@contextmanager
def gcs(folder):
    (port,) = free_ports(1)
    command = [GCS, "start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--quiet"]
    command.append(f"--default-bucket={BUCKET}")
    with _running(command, GcsProxy("gs", port), folder) as (proxy, patch):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://{proxy.address}")
        # Look for no credentials, in this process or in those that it starts.
        patch.setenv("FSSPEC_GS_TOKEN", "anon")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield proxy


@contextmanager
def azure(folder):
    (port,) = free_ports(1)
    command = ["env", f"AZURITE_ACCOUNTS={ACCOUNT}:{KEY}", AZURITE, "--blobHost=127.0.0.1"]
    command += [f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, Proxy("az", port), folder) as (proxy, patch):
        from azure.storage.blob import BlobServiceClient

        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection := connection_string(proxy))
        BlobServiceClient.from_connection_string(connection).create_container(BUCKET)
        yield proxy


def connection_string(proxy, credential=f"AccountKey={KEY}"):
    return f"AccountName={ACCOUNT};{credential};BlobEndpoint=http://{proxy.address}/{ACCOUNT}"


@contextmanager
def _running(command, proxy, folder):
    assert has_only_loopback(), "Run these tests with `make test-clouds`."
    with (
        proxy,
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            _wait_for_port(proxy.emulator_port, process, folder / "log")
            yield proxy, patch
        finally:
            proxy.shutdown()
            process.kill()


def _wait_for_port(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(f"The emulator did not start:\n{log.read_text()[-3000:]}")
