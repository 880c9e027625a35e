"""A server as a team would run it: TLS, tokens, metrics and a log of every call."""

import json
from contextlib import contextmanager
from pathlib import Path

import grpc

from benchmarks.servers import Server
from tests.server.certificates import Authority
from wdcp_server.auth.tokens import add_token


class Guarded(Server):
    def __init__(self, folder, log):
        self.authority, self.tokens, self.log = Authority(folder), folder / "tokens", Path(log.name)
        self.issued = []
        self.admin = self.token("admin", "", write=True)
        flags = "--tokens", str(self.tokens), "--metrics", "127.0.0.1:0", "--memory", "64MiB"
        super().__init__(folder / "store", *self.authority.issue("server").flags, *flags, log=log)

    def token(self, name, *prefixes, write=False):
        self.issued.append(add_token(self.tokens, name, list(prefixes), write=write))
        return self.issued[-1]

    def revoke(self, name):
        lines = self.tokens.read_text().splitlines(keepends=True)
        self.tokens.write_text("".join(line for line in lines if f'"{name}"' not in line))

    def channel(self):
        trusted = Path(self.authority.certificate).read_bytes()
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(trusted))

    def log_in(self, monkeypatch, token):
        monkeypatch.setenv("WDCP_CA_FILE", self.authority.certificate)
        monkeypatch.setenv("WDCP_TOKEN", token)

    def logged(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]


@contextmanager
def running(folder):
    """In the end, its log must be JSON lines that hold no token."""
    with open(folder / "log", "a") as log, Guarded(folder, log) as server:
        yield server
    assert all({"time", "level", "message"} <= line.keys() for line in server.logged())
    written = server.log.read_text()
    assert not [token for token in server.issued if token in written]
