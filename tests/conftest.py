import os
import socket
import sys
import tempfile
import uuid
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Set before any SDK loads, so that none of them contacts a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
# Importing bitsandbytes or TRL would otherwise contact the Hugging Face Hub.
os.environ["HF_HUB_OFFLINE"] = "1"
# Accelerate imports DeepSpeed wherever it is installed, but that may run only in `tests.isolated`.
os.environ["DS_ACCELERATOR"] = "cpu"
if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.modules["deepspeed"] = None
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(os.path.dirname(__file__), "startup"), os.getenv("PYTHONPATH")])
)

import hypothesis
import pytest

from benchmarks.servers import Server
from tests import emulators, s3_server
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


# These tests give other processes short timeouts, which compiling a kernel would exceed.
NEED_COMPILED_KERNELS = (
    "tests/server/",
    "tests/training/distributed/",
    "tests/training/processes/",
)


@cache
def compile_kernels():
    """Fill Numba's cache on disk, by writing and verifying runs that use every codec mode."""
    for tolerance in (0, 0.25):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), tolerance)
            verified(Path(folder, "run"))


def pytest_addoption(parser):
    parser.addoption(
        "--clouds", action="store_true", help="run the tests marked cloud, and no others"
    )


def pytest_collection_modifyitems(config, items):
    # Those tests need a network namespace, so they never share a session with the others.
    items[:] = [
        item for item in items if bool(item.get_closest_marker("cloud")) == config.option.clouds
    ]


def pytest_itemcollected(item):
    if "bucket" in item.fixturenames or item.nodeid.startswith("tests/integrations/"):
        item.add_marker(pytest.mark.extra)


def pytest_runtest_setup(item):
    if item.nodeid.startswith(NEED_COMPILED_KERNELS):
        compile_kernels()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skip_under_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_under_ci((yield))


def fail_skip_under_ci(report):
    """Turn a skip into a failure if CI is set, unless the test needs a GPU."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if "needs a GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"Under CI, only tests that need a GPU may skip. {reason}"
    return report


@dataclass(frozen=True)
class Place:
    """A new run: `url` is what a user gives, and `files` is where its files really are."""

    url: str
    files: str


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    compile_kernels()
    with Server(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """The URL of a bucket on a real S3 server. Its address and keys are in the environment."""
    if not s3_server.PROGRAM.exists():
        pytest.skip("no S3 server: `make test-all` installs one with micromamba, mamba or conda")
    with s3_server.running(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    """The proxy of an emulator of Google Cloud Storage. Its `url` is that of a bucket."""
    with emulators.gcs(tmp_path_factory.mktemp("gcs")) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    """The proxy of an emulator of Azure Blob Storage. Its `url` is that of a container."""
    if not emulators.AZURITE.exists():
        pytest.skip("no Azure emulator: `make test-clouds` installs one with npm")
    with emulators.azure(tmp_path_factory.mktemp("azure")) as proxy:
        yield proxy


def _place(request, tmp_path):
    name = f"run-{uuid.uuid4().hex}"
    if request.param == "server":
        server = request.getfixturevalue("server")
        return Place(server.url(name), f"{server.store}/{name}")
    root = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    if request.param in ("gcs", "azure"):
        root = request.getfixturevalue(request.param).url
    return Place(f"{root}/{name}", f"{root}/{name}")


@pytest.fixture(
    params=[
        "folder",
        "server",
        pytest.param("s3", marks=pytest.mark.extra),
        pytest.param("gcs", marks=pytest.mark.cloud),
        pytest.param("azure", marks=pytest.mark.cloud),
    ]
)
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
    """Raise the first failure. A short timeout would too, but can expire on a busy machine."""
    call = Retrier.call
    monkeypatch.setattr(
        Retrier, "call", lambda *given, **options: call(*given, **options | {"retry_for": 0})
    )
