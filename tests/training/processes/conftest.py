import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress

import pytest

from benchmarks.servers import Server
from tests.helpers import ROOT

# No torch, which takes seconds to import.
PRELUDE = """
import os, signal, sys
import numpy as np
import wdcp

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
url, state = sys.argv[1], {"weights": np.arange(1 << 20, dtype=np.float32)}
"""


class Script:
    """A user's program in a process of its own, with both of its outputs in one stream."""

    def __init__(self, source, url):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(source), str(url)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(command, cwd=ROOT, text=True, process_group=0, **pipes)
        self.output = ""

    def expect(self, text):
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return
        pytest.fail(f"The script ended without printing {text!r}:\n{self.output}")

    def proceed(self):
        """Answer its `input()`."""
        print(file=self.process.stdin, flush=True)

    def signal_group(self, number):
        """Signal the script and every process that it has started, as a scheduler does."""
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.signal_group(signal.SIGKILL)

    def finish(self, within=60):
        status = self.process.wait(within)
        self.output += self.process.stdout.read()
        return status


@pytest.fixture
def script():
    with ExitStack() as stack:

        def start(source, url):
            started = Script(source, url)
            stack.enter_context(started.process)
            stack.callback(started.kill)
            return started

        yield start


@pytest.fixture
def own_server(tmp_path):
    """A server that a test may kill or freeze."""
    with Server(tmp_path / "store") as running:
        yield running
