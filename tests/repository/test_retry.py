"""How long a failing call is retried."""

from unittest import mock

import pytest

from wdcp.errors import UnavailableError
from wdcp.repository import progress, retry


@pytest.mark.parametrize(("failures", "outcome"), [(2, "stored"), (99, "given up")])
def test_long_progress_between_failures_renews_the_timeout_a_few_times(
    monkeypatch, failures, outcome
):
    clock, tries = mock.Mock(now=1.0), []
    clock.monotonic = lambda: clock.now
    for module in (retry, progress):
        monkeypatch.setattr(module, "time", clock)

    def upload(attempt):
        for _ in range(4):
            clock.now += 100
            attempt.advance()
        tries.append(attempt)
        if len(tries) <= failures:
            raise UnavailableError("given up")
        return "stored"

    try:
        result = retry.Retrier("the run", 300).call(upload)
    except UnavailableError as error:
        result = str(error)

    assert (result, len(tries)) == (outcome, min(failures + 1, 5))
