"""A follower without torch, which prints each step that it gets."""

import os
import sys

from wdcp.reader.following.loop import updates
from wdcp.reader.following.source import Request

if __name__ == "__main__":
    url, niceness = sys.argv[1:]
    os.nice(int(niceness))
    for update in updates(url, Request(("model",), "bfloat16")):
        print(update.record.step, flush=True)
