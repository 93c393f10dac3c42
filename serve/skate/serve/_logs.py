"""The loggers of a replica."""

from __future__ import annotations

import json
import logging
from datetime import datetime

from skate.serve.context import get_request_id
from skate.serve.schema import LoggingConfig

_LOGGERS = ("skate.serve", "ray.serve")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


class _Formatter(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": timestamp(record.created),
            "level": record.levelname,
            "request_id": get_request_id(),
            "message": super().format(record),
        }
        return json.dumps(fields) if self._is_json else " ".join(filter(None, fields.values()))


def configure(config: LoggingConfig) -> None:
    """They write to standard error at their own level, whatever the level of the program that deployed them."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(config.encoding == "JSON"))
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers = [other for other in logger.handlers if not isinstance(other.formatter, _Formatter)]
        logger.addHandler(handler)
        logger.setLevel(config.level)
        logger.propagate = False
