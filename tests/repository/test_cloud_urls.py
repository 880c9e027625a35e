"""What is said about a bucket's URL before any cloud's library is loaded."""

import re
import sys

import pytest

import wdcp
from wdcp.repository.stores import azure, gcs
from wdcp.repository.url_hints import certain_mistake


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("gs", "gcs"), ("gcs", "gcs"), ("az", "azure"), ("abfs", "azure"), ("abfss", "azure")],
)
def test_a_missing_extra_gives_the_command_that_installs_it(scheme, extra, monkeypatch):
    for module in ("gcsfs", "gcsfs.core", "adlfs"):
        monkeypatch.setitem(sys.modules, module, None)
    for store in (gcs, azure):
        store.filesystem_class.cache_clear()
    with pytest.raises(wdcp.UsageError, match=re.escape(f'`pip install "wdcp[{extra}]"`')):
        wdcp.load(f"{scheme}://bucket/run")


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("https://storage.googleapis.com/bucket/run", "gs://bucket/run"),
        ("https://me.blob.core.windows.net/box/run", "az://box@me.blob.core.windows.net/run"),
        ("azure://box/run", "az://box/run"),
        ("wasbs://box@me.blob.core.windows.net/run", "az://box@me.blob.core.windows.net/run"),
        ("abfss:/box/run", "abfss://box/run"),
    ],
)
def test_another_spelling_of_a_bucket_gets_the_right_one(url, meant):
    assert f"Did you mean {meant}?" in certain_mistake(url)
    assert certain_mistake(meant) is None


@pytest.mark.parametrize("root", ["az://box", "https://me.blob.core.windows.net/box"])
def test_a_sas_token_in_the_url_is_refused_and_not_shown(root):
    message = certain_mistake(f"{root}/run?sv=1&sig=s3cret")
    assert "AZURE_STORAGE_SAS_TOKEN" in message
    assert "s3cret" not in message
