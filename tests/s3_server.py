"""SeaweedFS as an S3 server on loopback."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / ".tools/s3/bin/weed"
KEY, SECRET, READER_KEY = "writer", "not-a-secret", "reader"
BUCKET = "checkpoints"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def _identity(key, *actions):
    credentials = [{"accessKey": key, "secretKey": SECRET}]
    return {"name": key, "credentials": credentials, "actions": actions}


@contextmanager
def running(folder):
    identities = [
        _identity(KEY, "Admin", "Read", "Write", "List"),
        _identity(READER_KEY, "Read", "List"),
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    flags = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [
        *(PROGRAM, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64"),
        *("-volume.minFreeSpace=0", "-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        try:
            _make_bucket(process, folder / "log")
            yield f"s3://{BUCKET}"
        finally:
            process.kill()


def _make_bucket(process, log):
    import s3fs

    filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    deadline = time.monotonic() + 120
    while True:
        try:
            filesystem.makedirs(BUCKET, exist_ok=True)
            # The second write stalls while a new master waits for volume servers. Get that over.
            for _ in range(3):
                filesystem.pipe_file(f"{BUCKET}/ready", b"ready" * 1000)
            return
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The S3 server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.3)
