"""A program written against a release keeps working: its interface may grow, but not change."""

import json
from pathlib import Path

import pytest

from tests.release.record import SECTIONS, breaks

RELEASES = ["0.1.0"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "section",
    ["library", "commands", "protocol", pytest.param("integrations", marks=pytest.mark.extra)],
)
def test_nothing_that_a_release_offered_is_removed_or_changed(release, section):
    recorded = json.loads(Path(__file__).with_name(f"{release}.json").read_text())[section]

    assert recorded
    assert breaks(recorded, dict(SECTIONS[section]())) == []
