"""The check of a release finds each kind of break, and lets additions pass."""

import sys
from types import ModuleType

import grpc
import pytest
from typer.main import get_command

from tests.release import record
from wdcp import errors

LIBRARY = """
from dataclasses import dataclass
__all__ = ["load", "Error", "Missing", "Saver", "Stats"]

def load(url, step=None, *, rank=0): ...
class Error(Exception): ...
class Missing(Error): ...

class Saver:
    def __init__(self, state): ...
    def __enter__(self): ...
    def save(self, number): ...
    @property
    def durable(self): ...

@dataclass
class Stats:
    saves: int = 0
"""
PROGRAM = """
from typing import Annotated, Literal
import typer
app = typer.Typer(add_completion=False)

@app.command()
def pin(url: str, step: int = 1): ...

@app.command()
def show(
    output: Annotated[str, typer.Option("--output", "-o", envvar="OUTPUT")] = "",
    level: Literal["info", "debug"] = "info",
    force: bool = False,
): ...
"""


def assert_found(before, after, expected):
    """`expected` is the start of one break, or None if the change is compatible."""
    found = record.breaks(before, after)
    assert before != after
    assert any(one.startswith(expected) for one in found) if expected else not found, found


@pytest.fixture
def module(monkeypatch):
    def from_source(source):
        monkeypatch.setitem(sys.modules, "lib", made := ModuleType("lib"))
        exec(source, vars(made))
        return made

    return from_source


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"load", ', "", "lib.load is gone"),
        ("rank=0", "shard=0", "lib.load > rank is gone"),
        ("rank=0", "rank=1", "lib.load > rank was"),
        ("rank=0", "rank", "lib.load > rank was"),
        ("rank=0", "rank=0, into", "lib.load > into is new and required"),
        ("step=None, *", "*, step=None", "lib.load > step was"),
        ("url, ", "url, /, ", "lib.load > url was"),
        ("url, ", "url, into=None, ", "lib.load > step was"),
        ("Missing(Error)", "Missing(Exception)", "lib.Missing > base lib.Error is gone"),
        ("self, state", "self, state, url", "lib.Saver > url is new and required"),
        ("__enter__", "enter", "lib.Saver.__enter__ is gone"),
        ("def save", "def _save", "lib.Saver.save is gone"),
        ("number", "step", "lib.Saver.save > number is gone"),
        ("    @property\n", "", "lib.Saver.durable was"),
        ("saves", "count", "lib.Stats.saves is gone"),
        ('"load", ', '"load", "dataclass", ', None),
        ("step=None, *, ", "step=None, into=None, *, strict=True, ", None),
        ("Missing(Error)", "Missing(Error, KeyError)", None),
        ("    @property", "    def report(self, loss): ...\n    @property", None),
        ("saves: int = 0", "saves: int = 0\n    lag: int = 0", None),
    ],
)
def test_a_change_to_the_library(module, old, new, expected):
    before = dict(record.describe_module(module(LIBRARY)))
    after = dict(record.describe_module(module(LIBRARY.replace(old, new))))

    assert_found(before, after, expected)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("def pin", "def keep", "tool pin is gone"),
        ("url: str, ", "", "tool pin > argument 0 is gone"),
        ("url: str", "url: str, name: str", "tool pin > argument 1 is new and required"),
        ("step", "at", "tool pin > --step is gone"),
        ("int = 1", "int = 2", "tool pin > --step was"),
        (', "-o"', "", "tool show > -o is gone"),
        (', envvar="OUTPUT"', "", "tool show > --output > OUTPUT is gone"),
        ('"debug"', '"trace"', "tool show > --level > debug is gone"),
        ("bool = False", "int = False", "tool show > --force was"),
        ("int = 1", "int = 1, json: bool = False", None),
        ('"debug"', '"debug", "trace"', None),
        ("def pin", "def gc(url: str): ...\n@app.command()\ndef pin", None),
    ],
)
def test_a_change_to_a_command(module, old, new, expected):
    before, after = (
        dict(record.describe_command("tool", get_command(module(source).app)))
        for source in (PROGRAM, PROGRAM.replace(old, new))
    )

    assert_found(before, after, expected)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("file.package = 'other'", "rpc"),
        ("file.service[0].method.remove(rpc)", "rpc"),
        ("rpc.client_streaming = not rpc.client_streaming", "rpc"),
        ("rpc.server_streaming = not rpc.server_streaming", "rpc"),
        ("rpc.output_type = '.Other'", "rpc"),
        ("message.field.remove(field)", "message"),
        ("field.name = 'other'", "message"),
        ("field.number = 99", "message"),
        ("field.type = field.TYPE_SFIXED32", "message"),
        ("field.label = field.LABEL_REPEATED", "message"),
        ("message.field.add(name='added', number=99, type=field.TYPE_BOOL)", None),
        ("file.service[0].method.add(name='Added')", None),
    ],
)
def test_a_change_to_the_rpcs(change, expected):
    file = record.proto_file()
    before, message = dict(record.describe_proto(file)), file.message_type[0]
    rpc, field = file.service[0].method[0], message.field[0]
    exec(change, {"file": file, "rpc": rpc, "message": message, "field": field})

    assert_found(before, dict(record.describe_proto(file)), expected)


def test_a_renamed_error_or_a_new_status_code_is_a_break(monkeypatch):
    before, codes = dict(record.protocol()), record.import_file("wire").STATUS_CODES
    renamed = type("NeedsBaseError", (errors.WdcpError,), {})
    monkeypatch.setitem(codes, renamed, codes[errors.BaseRequiredError])
    monkeypatch.delitem(codes, errors.BaseRequiredError)
    monkeypatch.setitem(codes, errors.ConflictError, grpc.StatusCode.INTERNAL)

    assert record.breaks(before, dict(record.protocol())) == [
        "error BaseRequiredError is gone",
        "error ConflictError was [ABORTED] and is now [INTERNAL]",
    ]
