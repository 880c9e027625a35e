"""A program written against a release keeps working: its interface may grow, but not change."""

import json
from pathlib import Path

import pytest

from tests.release.record import SECTIONS, breaks, parse_choice

RELEASES = ["0.1.0"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "section",
    ["library", "commands", "protocol", pytest.param("integrations", marks=pytest.mark.extra)],
)
def test_nothing_that_a_release_offered_is_removed_or_changed(release, section):
    recorded = json.loads(Path(__file__).with_name(f"{release}.json").read_text())[section]
    # An option may stop listing its choices in order to take more spellings of them.
    choices = {item: facts for item, facts in recorded.items() if facts == "choice"}

    assert recorded
    assert breaks(recorded, dict(SECTIONS[section]()) | choices) == []
    assert [parse_choice(one) for one in choices] == [one.split(" > ")[2] for one in choices]
