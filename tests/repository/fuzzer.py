"""Mutates a run's records and chunks, puts the digests right, and reads the result.

`python -m tests.repository.fuzzer FOLDER ROUNDS SEED` does so under a memory cap, and prints how
often each target ended in each way. Anything but a `WdcpError` ends it with a traceback.
"""

import copy
import json
import logging
import random
import resource
import sys
import uuid
from collections import Counter, OrderedDict, deque
from functools import partial

import fsspec
import msgspec
import numpy as np
import psutil
import zstandard

import wdcp
from tests.helpers import files, tiny, verified
from tests.repository.runs import BareWriter
from wdcp.format.part import LENGTH
from wdcp.format.records import Hasher, digest_of
from wdcp.repository.url import open_repository

HEADROOM = 1 << 30
ODD = [
    *(None, True, 0, 1, -1, 7, 255, 1 << 20, 1 << 31, 1 << 40, (1 << 63) - 1, (1 << 64) - 1),
    *(0.5, float("nan"), "", "tensor", "float64", "adam", "whole", "range", b"", bytes(16)),
    *([], {}, [[]], ["list"], ["tensor", "x"], msgspec.msgpack.Ext(1, b"")),
]
LENGTHS = [bytes([code]) + b"\x7f\xff\xff\xff" for code in (0xC6, 0xDB, 0xDD, 0xDF)]


def sealed(packed=None, frame=None):
    content = b"wdcp\x01" + (frame or zstandard.compress(packed))
    return content + Hasher(content).digest()


def unpacked(record):
    return msgspec.msgpack.decode(zstandard.decompress(record[5:-16]))


def packed(value):
    return sealed(msgspec.msgpack.encode(value))


def places(value):
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated_bytes(dice, data):
    at = dice.randrange(len(data))
    new = dice.choice([dice.randbytes(1), bytes([data[at] ^ 1 << dice.randrange(8)]), *LENGTHS])
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def mutated_value(dice, value, within=lambda value: value):
    value = copy.deepcopy(value)
    found = list(places(within(value)))
    (holder, key), (other, other_key) = dice.choice(found), dice.choice(found)
    match dice.randrange(5):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copy.deepcopy(other[other_key])
        case 2 if type(holder[key]) is int:
            holder[key] += dice.choice([-1, 1, 1000])
        case 3 if type(holder[key]) is bytes and holder[key]:
            holder[key] = mutated_bytes(dice, holder[key])
        case _:
            holder[key] = dice.choice(ODD)
    return value


def mutated_record(dice, record, within=lambda value: value):
    match dice.randrange(8):
        case 0:
            return sealed(frame=mutated_bytes(dice, record[5:-16]))
        case 1:
            return sealed(mutated_bytes(dice, zstandard.decompress(record[5:-16])))
    return packed(mutated_value(dice, unpacked(record), within))


def mutate_commit(dice, run):
    path = max(path for path in run if path.startswith("commits/"))
    run[path] = mutated_record(dice, run[path])


def mutate_lease(dice, run):
    parts = [path.removeprefix("parts/") for path in run if path.startswith("parts/")]
    run[f"leases/{10**11}-{'a' * 16}.lease"] = mutated_record(dice, packed({"parts": parts}))


def mutate_part(section, dice, run):
    commit = max(path for path in run if path.startswith("commits/"))
    catalog = unpacked(run[commit])
    name = dice.choice(list(catalog["parts"])[-1:] if section == "tree" else list(catalog["parts"]))
    data = run[f"parts/{name}"]
    summary = unpacked(data[-4 - LENGTH.unpack(data[-4:])[0] : -4])
    body, index = (
        data[: summary["body_size"]],
        data[summary["body_size"] :][: summary["index_size"]],
    )
    if section == "chunks":
        # Most bytes are plain planes. What steers the decoder lies at the start of a chunk.
        chunks = [
            one for _, all_ in unpacked(index)["bundles"] for one in all_ if one and not one[1]
        ]
        _, _, at, size, _ = dice.choice(chunks)
        end = at + dice.choice([min(size, 16), size])
        body = body[:at] + mutated_bytes(dice, body[at:end]) + body[end:]
    elif section != "summary":
        index = mutated_record(dice, index, lambda value: value.get(section, value))
    summary |= {"body_digest": Hasher(body).digest()}
    summary |= {"index_size": len(index), "index_digest": digest_of(index)}
    tail = mutated_record(dice, packed(summary)) if section == "summary" else packed(summary)
    data = run[f"parts/{name}"] = body + index + tail + LENGTH.pack(len(tail))
    catalog["parts"][name][:2] = len(data), digest_of(tail)
    run[commit] = packed(catalog)


TARGETS = {"commit": mutate_commit, "lease": mutate_lease} | {
    section: partial(mutate_part, section)
    for section in ("summary", "index", "recipes", "bundles", "tree", "chunks")
}


def save_on_top(url):
    BareWriter(open_repository(url), window=1, keep_older=1).save(10)


def outcomes(run):
    url, memory = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    memory.pipe({f"{url}/{path}": data for path, data in run.items()})
    for read in (wdcp.load, verified, save_on_top):
        try:
            read(url)
            yield "read"
        except wdcp.WdcpError:
            yield "refused"
    memory.rm(url, recursive=True)


def make_run(folder):
    training = tiny("amp-clip")
    weights = list(training.state["model"].parameters())[2:5]
    optimizer = type(training.state["optimizer"])(weights)
    plain = [{1: (2.5, None)}, {3}, deque("ab", 4), OrderedDict(a=b"b"), range(3), 1 << 70, 1j]
    state = {"plain": plain, "frozen": np.arange(9000), "weights": weights, "optimizer": optimizer}
    with wdcp.Checkpointer(folder, state, window=3, max_replay=2) as checkpoints:
        for _ in checkpoints.steps(6):
            training.step()
            for weight in weights:
                weight.grad = weight.detach().sin()
            optimizer.step()
    return files(folder)


def main(folder, rounds, seed):
    logging.disable()
    original = make_run(folder)
    assert set(outcomes(original)) == {"read"}
    cap = psutil.Process().memory_info().vms + HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    counts = {target: Counter() for target in TARGETS}
    for number in range(int(rounds)):
        for target, mutate in TARGETS.items():
            run = dict(original)
            mutate(random.Random(f"{seed} {number} {target}"), run)
            try:
                counts[target].update(outcomes(run))
            except Exception as error:
                error.add_note(f"In round {number}, on {target}.")
                raise
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
