"""Keeps errors and log lines short, however long the names and values that they quote."""

import logging
import re

MAX_MESSAGE_LENGTH = 2000
_MAX_WORD_LENGTH = 200
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{_MAX_WORD_LENGTH + 1},}}")
_GAP = "[...]"


def shorten(message: str) -> str:
    """Cut the middle out of a long message, whose start says what failed and whose end says why.

    Its longest words are cut first, which usually leaves all of our own sentences whole.
    """
    if len(message) > MAX_MESSAGE_LENGTH:
        message = _LONG_WORD.sub(lambda word: _cut(word[0], _MAX_WORD_LENGTH), message)
    return _cut(message, MAX_MESSAGE_LENGTH)


def shorten_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that shortens a record's message, and lets every record through."""
    if len(message := record.getMessage()) > MAX_MESSAGE_LENGTH:
        record.msg, record.args = shorten(message), ()
    return True


def _cut(text: str, length: int) -> str:
    kept = (length - len(_GAP)) // 2
    return text if len(text) <= length else text[:kept] + _GAP + text[-kept:]
