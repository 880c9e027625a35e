"""Errors can cross between processes, and no text makes an error or a log line long."""

import copy
import json
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest

import wdcp
from tests.helpers import catalog
from tests.repository.runs import train
from wdcp.messages import MAX_MESSAGE_LENGTH, shorten
from wdcp_server.logs import _JsonLines

WORD, PROSE = "k" * 1_000_000, "so on " * 200_000


def subclasses(kind):
    return [kind, *(one for child in kind.__subclasses__() for one in subclasses(child))]


def copies(error):
    return pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)


def test_every_kind_of_error_can_be_copied_and_made_from_a_message():
    kinds = subclasses(wdcp.WdcpError)
    assert "DamagedPartError" in [kind.__name__ for kind in kinds]
    for kind in kinds:
        for error in kind("It failed."), kind(WORD):
            assert {(type(one), str(one)) for one in copies(error)} == {(kind, str(error))}


def test_an_error_for_damage_keeps_its_part_when_it_is_copied(on_disk):
    train(on_disk.url, [1])
    (part,) = catalog(on_disk.url).parts
    Path(on_disk.files, "parts", part).unlink()
    with pytest.raises(wdcp.DamagedError) as caught:
        wdcp.load(on_disk.url)
    for one in copies(caught.value):
        assert (str(one), one.part, one.problem) == (str(caught.value), part, "it is missing")


def save(url, state, metrics=None, **options):
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        checkpoints.save(1, metrics)


MISTAKES = {
    "key": lambda url, text: save(url, {"x": {text: object()}}),
    "tensor": lambda url, text: save(url, {"x": {text: np.zeros(1)}}),
    "class": lambda url, text: save(url, {"x": type(text, (), {})()}),
    "metric": lambda url, text: save(url, {"x": 1}, {text: 1}),
    "value": lambda url, text: save(url, {"x": 1}, {"loss": text}),
    "option": lambda url, text: save(url, {"x": 1}, on_error=text),
    "setting": lambda url, text: save(url, {"x": 1}, window=text),
    "step": lambda url, text: wdcp.load(url, text),
    "url": lambda url, text: wdcp.load(f"{url}/{text}"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_long_text_gives_a_short_error(on_disk, caplog, mistake):
    for text in WORD, PROSE:
        with pytest.raises(wdcp.WdcpError) as caught:
            MISTAKES[mistake](on_disk.url, text)
        assert max(map(len, [str(caught.value), *caplog.messages])) <= MAX_MESSAGE_LENGTH


def test_shortening_keeps_the_sentences_around_long_words_and_leaves_short_messages():
    short = shorten(f"Cannot store {WORD}: it is a {WORD}. Leave it out.")
    assert short.replace("k", "") == "Cannot store [...]: it is a [...]. Leave it out."
    assert shorten(f"Cannot store {PROSE}. Leave it out.").endswith(". Leave it out.")
    assert shorten(WORD[:MAX_MESSAGE_LENGTH]) == WORD[:MAX_MESSAGE_LENGTH]


def test_log_lines_are_shortened(caplog):
    logging.getLogger("wdcp").warning("%s is 100%% odd.", WORD)
    assert caplog.messages == [shorten(f"{WORD} is 100% odd.")]

    record = logging.makeLogRecord({"exc_info": (KeyError, KeyError(WORD), None)})
    assert json.loads(_JsonLines().format(record))["traceback"] == shorten(f"KeyError: {WORD!r}")
