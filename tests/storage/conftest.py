from contextlib import closing

import pytest

from wdcp.repository.location import open_repository
from wdcp.repository.patience import Patience


@pytest.fixture
def repository(anywhere):
    with closing(open_repository(anywhere.url)) as opened:
        yield opened


@pytest.fixture
def no_retries(monkeypatch):
    """Any failure outlasts the timeout. A short timeout would also trip on a busy machine."""
    call = Patience.call
    monkeypatch.setattr(
        Patience, "call", lambda *given, **options: call(*given, **options | {"retry_for": 0})
    )
