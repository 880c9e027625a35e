"""Staging in front of a real S3 server."""

import os
import uuid

from benchmarks.slow_link import SlowLink
from tests.helpers import steps, verified
from tests.repository.runs import Trainer, assert_restores
from tests.staging.links import stage
from wdcp.staging import forwarder


def test_a_save_takes_under_one_request_and_none_is_on_its_path(bucket, fast, monkeypatch):
    monkeypatch.setattr(forwarder, "INTERVAL_SECONDS", 1e6)  # So that the machine's speed is moot.
    url = f"{bucket}/{uuid.uuid4().hex}"
    with SlowLink(os.environ["AWS_ENDPOINT_URL"], round_trip=0) as link:
        options = {"endpoint_url": f"http://{link.address}"}
        with Trainer(url, staging=fast, storage_options=options) as trainer:
            trainer.store(1)
            link.down = True
            stage(trainer, *range(2, 101))
            link.down = False

        assert 0 < link.requests.total() < 100
    assert steps(url)[-1] == 100
    assert_restores(url, *steps(url))
    assert not verified(url).damaged
