"""The plugin that stands in for the usual conftest, which imports torch."""

import sys

import pytest


@pytest.fixture
def url(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def _no_torch_and_no_unexpected_warning(caplog):
    """A test that expects a warning of wdcp's checks it, and then clears `caplog`."""
    yield
    assert "torch" not in sys.modules
    warnings = [one.getMessage() for one in caplog.get_records("call") if one.name == "wdcp"]
    assert [one for one in warnings if "waiting for earlier saves" not in one] == []
