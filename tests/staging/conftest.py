import pytest

from tests.staging.links import link_to


@pytest.fixture
def fast(tmp_path):
    """A staging folder."""
    return tmp_path / "fast"


@pytest.fixture
def link(folder):
    with link_to(folder) as link:
        yield link
