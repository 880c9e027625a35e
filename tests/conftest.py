import os
import tempfile
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

# Before any SDK loads: tests talk to loopback only, and never ask a cloud who they are.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(os.path.dirname(__file__), "startup"), os.getenv("PYTHONPATH")])
)

import hypothesis
import pytest

from benchmarks.servers import Server
from tests import s3_server
from tests.helpers import verified
from tests.stored_runs.write import write
from wdcp.repository.retry import Retrier
from wdcp.repository.url import open_repository

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Compile every kernel first, or a server doing so could outlast a test's short timeout."""
    if not hasattr(session.config, "workerinput"):
        for tolerance in (0, 0.25):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), tolerance)
                verified(Path(folder, "run"))


@dataclass(frozen=True)
class Place:
    """A new run: `url` is what a user gives, and `files` is where its files really are."""

    url: str
    files: str


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """The URL of a bucket on a real S3 server. Its address and keys are in the environment."""
    if not s3_server.PROGRAM.exists():
        reason = "no S3 server: `make test` installs one if micromamba, mamba or conda is there"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with s3_server.running(tmp_path_factory.mktemp("s3")) as url:
        yield url


def _place(request, tmp_path):
    name = f"run-{uuid.uuid4().hex}"
    if request.param == "server":
        server = request.getfixturevalue("server")
        return Place(server.url(name), f"{server.store}/{name}")
    root = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    return Place(f"{root}/{name}", f"{root}/{name}")


@pytest.fixture(params=["folder", "server", "s3"])
def anywhere(request, tmp_path):
    return _place(request, tmp_path)


@pytest.fixture(params=["folder", "server"])
def on_disk(request, tmp_path):
    return _place(request, tmp_path)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def repository(anywhere):
    with closing(open_repository(anywhere.url)) as opened:
        yield opened


@pytest.fixture
def no_retries(monkeypatch):
    """Any failure outlasts the timeout. A short timeout would also trip on a busy machine."""
    call = Retrier.call
    monkeypatch.setattr(
        Retrier, "call", lambda *given, **options: call(*given, **options | {"retry_for": 0})
    )
