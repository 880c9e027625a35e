"""Writes logs as one JSON object per line, so that a client's text cannot forge a line."""

import json
import logging
from datetime import UTC, datetime

from wdcp.messages import shorten, shorten_log_record

logger = logging.getLogger("wdcp.server")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        traceback = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            "traceback": "\n".join(map(shorten, traceback)) or None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    handler.addFilter(shorten_log_record)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("wdcp").setLevel(level.upper())
