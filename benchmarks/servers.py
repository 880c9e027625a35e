"""A real `wdcp-server` and a real S3 server on loopback, for the benchmarks and the tests."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Self

from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(
        self, store: str | os.PathLike[str], *flags: str, log: IO[str] | None = None
    ) -> None:
        """Start a server. It logs every call to `log`, or without one prints only warnings."""
        self.store, self._flags, self._log = os.fspath(store), flags, log
        self.address, self.metrics_address = "127.0.0.1:0", ""
        self.start()

    def start(self) -> None:
        """Start it, or start it again on the same port."""
        command = [sys.executable, "-m", "wdcp_server", "--store", self.store]
        command += ["--listen", self.address, "--log-level", "debug" if self._log else "warning"]
        self.process = subprocess.Popen(
            [*command, *self._flags], stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        lines = iter(self.process.stdout or ())
        if not (ready := next(lines, "")).startswith("listening on "):
            self.kill()
            raise RuntimeError("The server did not start.")
        self.address = ready.split()[-1]
        if "--metrics" in self._flags:
            self.metrics_address = next(lines).split()[-1]

    def url(self, run: str) -> str:
        return f"wdcp{'s' if '--tls-cert' in self._flags else ''}://{self.address}/{run}"

    def metric(self, name: str, **labels: str) -> float:
        """Sum the samples of `wdcp_NAME` that have these labels. The server needs `--metrics`."""
        with closing(HTTPConnection(self.metrics_address)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"wdcp_{name}" and labels.items() <= sample.labels.items()
        )

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop the process. The kernel still accepts connections, but nothing answers them."""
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


@contextmanager
def loopback_bucket() -> Iterator[str]:
    """Start the tests' S3 server, put its address in the environment, and yield a bucket's URL."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # Importing it by name keeps the tests out of type checking.
    s3_server = importlib.import_module("tests.s3_server")
    if not s3_server.PROGRAM.exists():
        sys.exit("There is no S3 server. Install one with `make test-programs`.")
    with tempfile.TemporaryDirectory() as folder, s3_server.running(Path(folder)) as url:
        yield url
