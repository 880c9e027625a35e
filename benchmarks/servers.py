"""A real `wdcp-server` process on loopback, for the benchmarks and the tests."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class Server:
    def __init__(self, store: str | os.PathLike[str], *flags: str) -> None:
        self.store, self._flags = os.fspath(store), flags
        self.address = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        """Start it, or start it again on the same port."""
        command = [sys.executable, "-m", "wdcp_server", "--store", self.store]
        self.process = subprocess.Popen(
            [*command, "--listen", self.address, *self._flags], stdout=subprocess.PIPE, text=True
        )
        ready = next(iter(self.process.stdout or ()), "")
        if not ready.startswith("listening on "):
            self.kill()
            raise RuntimeError("The server did not start.")
        self.address = ready.split()[-1]

    def url(self, run: str) -> str:
        return f"wdcp://{self.address}/{run}"

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile the kernel still accepts connections, and nothing answers them."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
