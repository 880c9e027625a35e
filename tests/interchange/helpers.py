"""Helpers for the tests of import, restore and copy."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import torch
from typer.testing import CliRunner

from wdcp.cli import app
from wdcp.repository.client import Run


def run(*arguments):
    """Run a command in this process and return its JSON. Its errors are raised."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_without_torch(*commands):
    script = (
        "import json, sys; sys.modules['torch'] = None; from wdcp.cli import app\n"
        "for arguments in json.loads(sys.argv[1]): app(arguments, standalone_mode=False)"
    )
    listed = json.dumps(commands, default=os.fspath)
    subprocess.run([sys.executable, "-c", script, listed], check=True, timeout=300)


@contextmanager
def bytes_read():
    """Yield a list that gets the size of each range that this process reads from a run's parts."""
    sizes, read = [], Run.read

    def counted(self, part, ranges):
        sizes.extend(size for _, size in ranges)
        return read(self, part, ranges)

    with mock.patch.object(Run, "read", counted):
        yield sizes


def every_kind():
    """Return tensors of many dtypes, with random bits, and one that spans several chunks."""
    bits = torch.randint(256, (6, 64), dtype=torch.uint8)
    names = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int64"]
    return {name: bits.clone().view(getattr(torch, name)) for name in names} | {
        "mask": bits > 99,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "läng.weight": torch.randn(600, 500),
    }
