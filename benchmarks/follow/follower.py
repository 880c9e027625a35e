"""A follower without torch, which prints each step that it gets."""

import sys
from collections.abc import Iterator

from wdcp.reader.following.loop import updates
from wdcp.reader.following.mirror import read_header
from wdcp.reader.following.source import Request
from wdcp.repository.client import Run

REQUEST = Request(("model",), "bfloat16")


def decoded_steps(url: str) -> Iterator[int]:
    return (update.record.step for update in updates(url, REQUEST))


def received_steps(url: str) -> Iterator[int]:
    """Make the same calls to the server, but throw the tensors away."""
    with Run.open(url) as run:
        cursor = ""
        while news := run.follow(REQUEST.only, REQUEST.dtype, REQUEST.rank, cursor):
            if news.pushes:
                header = read_header(news.pushes[-1])
                cursor = header.cursor
                yield header.record.step


if __name__ == "__main__":
    url, work = sys.argv[1:]
    for step in {"decode": decoded_steps, "receive": received_steps}[work](url):
        print(step, flush=True)
