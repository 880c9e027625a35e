"""Restores and copies a run over a slow link: `python -m benchmarks.slow_link [s3://BUCKET]`.

It measures a server, or S3 if a bucket is named. AWS_ENDPOINT_URL must then be a plain HTTP
address on loopback. It fails if a command fails, warns, or returns other bits.

With `--transfer`, it limits each connection to S3 instead of the link, and times one large upload
and read. It fails if either gets less than four connections' worth. Unless a bucket is named, it
starts an S3 server.
"""

import argparse
import asyncio
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import nullcontext, suppress
from typing import Self

import numpy as np
from safetensors.numpy import load_file

import wdcp
from benchmarks.servers import Server, loopback_bucket
from wdcp.repository import progress
from wdcp.repository.stores import open_store

_BLOCK_BYTES = 1 << 16
_MIN_CONNECTIONS = 4
_REQUEST = re.compile(rb"(GET|PUT|POST|DELETE|HEAD) (\S+) HTTP/1.1\r\n")


class SlowLink:
    """Forwards `address` to a port on loopback, at `rate` bytes a second in each direction.

    All connections share that rate, unless it is `per_connection`. Each connection queues up to
    `queue_bytes` in each direction. Nothing passes while `down`. `requests` counts HTTP requests
    by method, with S3's listings as LIST, and `received` counts the bytes that came back.
    """

    def __init__(
        self,
        target: str,
        rate: float = 20e6,
        round_trip: float = 0.03,
        queue_bytes: int = 4 << 20,
        *,
        per_connection: bool = False,
    ) -> None:
        self.down, self.requests, self.received = False, Counter[str](), 0
        self._port, self._rate, self._delay = int(target.rpartition(":")[2]), rate, round_trip / 2
        self._per_connection = per_connection
        self._queue_blocks = queue_bytes // _BLOCK_BYTES
        self._busy_until = {"out": 0.0, "back": 0.0}
        self._ready, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._listen()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.join()

    async def _listen(self) -> None:
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._ready.set()
        while not self._closed:
            await asyncio.sleep(0.05)
        server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._forward(reader, far_writer, "out"), self._forward(far_reader, writer, "back")
            )

    async def _forward(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: str
    ) -> None:
        queue = asyncio.Queue[tuple[float, bytes]](self._queue_blocks)
        busy_until = {way: 0.0} if self._per_connection else self._busy_until

        async def receive() -> None:
            with suppress(OSError):
                while data := await reader.read(_BLOCK_BYTES):
                    self._count(data, way)
                    start = max(busy_until[way], time.monotonic())
                    busy_until[way] = sent = start + len(data) / self._rate
                    await queue.put((sent + self._delay, data))
            await queue.put((0, b""))

        receiving = asyncio.create_task(receive())
        try:
            with suppress(OSError):
                while (block := await queue.get())[1]:
                    await asyncio.sleep(block[0] - time.monotonic())
                    while self.down:
                        await asyncio.sleep(0.05)
                    writer.write(block[1])
                    await writer.drain()
        finally:
            receiving.cancel()
            writer.close()

    def _count(self, data: bytes, way: str) -> None:
        if way == "back":
            self.received += len(data)
        elif request := _REQUEST.match(data):
            self.requests["LIST" if b"list-type" in request[2] else request[1].decode()] += 1


def _measure(label: str, direct: str, slow: str, size: int, environment: dict[str, str]) -> None:
    """`direct` and `slow` are the same root, without the link and through it."""
    noise = np.random.default_rng(0).integers(1 << 32, size=size // 4, dtype=np.uint32)
    with wdcp.Checkpointer(f"{direct}/run", {"noise": noise}) as checkpoints:
        checkpoints.save(1)
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/restored.safetensors"
        restore = "restore", f"{slow}/run", "-o", output
        for command in (restore, ("copy", f"{slow}/run", f"{slow}/copy")):
            start = time.monotonic()
            result = subprocess.run(
                [sys.executable, "-m", "wdcp", *command],
                capture_output=True,
                text=True,
                env=os.environ | environment,
            )
            if result.returncode or result.stderr:
                sys.exit(f"{label}: {command[0]} failed or warned:\n{result.stderr}")
            print(f"{label}: {command[0]} took {time.monotonic() - start:.0f} s", flush=True)
        for found in (load_file(output), wdcp.load(f"{direct}/copy")):
            if not np.array_equal(found["noise"], noise):
                sys.exit(f"{label}: other bits came back.")


def _measure_transfer(root: str, size: int, rate: float) -> None:
    """Time an upload and a read of `size` bytes, with each connection held to `rate`."""
    data = np.random.default_rng(0).bytes(size)
    with SlowLink(os.environ["AWS_ENDPOINT_URL"], rate, per_connection=True) as link:
        store = open_store(root, {"endpoint_url": f"http://{link.address}"})
        store.names("")  # This connects.
        start = time.monotonic()
        store.stream("file", progress.slices(data))
        uploaded = time.monotonic()
        found = store.read("file", [(0, size)])
        times = {"upload": uploaded - start, "read": time.monotonic() - uploaded}
        store.delete("file")
    for name, seconds in times.items():
        print(f"S3: {name} took {seconds:.1f} s, {size / seconds / rate:.1f} connections' worth")
    if found != data:
        sys.exit("S3: other bits came back.")
    if size / max(times.values()) / rate < _MIN_CONNECTIONS:
        sys.exit(f"S3: a transfer got less than {_MIN_CONNECTIONS} connections' worth.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bucket", nargs="?", help="Measure this bucket instead of a server.")
    parser.add_argument("--transfer", action="store_true", help="Time parallel transfers.")
    parser.add_argument("--megabytes", type=float, help="100, or 400 with --transfer.")
    parser.add_argument("--rate", type=float, help="In MB/s: 2, or 10 with --transfer.")
    given = parser.parse_args()
    megabytes, rate = (400, 10.0) if given.transfer else (100, 2.0)
    size, rate = int((given.megabytes or megabytes) * 1e6), (given.rate or rate) * 1e6
    name = f"slow-link-{secrets.token_hex(4)}"
    if given.transfer:
        with nullcontext(given.bucket) if given.bucket else loopback_bucket() as bucket:
            _measure_transfer(f"{bucket}/{name}", size, rate)
        return
    if given.bucket:
        root = f"{given.bucket}/{name}"
        with SlowLink(os.environ["AWS_ENDPOINT_URL"], rate) as link:
            _measure("S3", root, root, size, {"AWS_ENDPOINT_URL": f"http://{link.address}"})
        return
    with (
        tempfile.TemporaryDirectory() as store,
        Server(store) as server,
        SlowLink(server.address, rate) as link,
    ):
        _measure("Server", f"wdcp://{server.address}", f"wdcp://{link.address}", size, {})


if __name__ == "__main__":
    main()
