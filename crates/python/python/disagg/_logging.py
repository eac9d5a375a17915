"""Passes the library's log to Python's `logging`."""

import logging
import socket
import threading

from ._native import _divert_log

_LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}
_LONGEST_LINE = 1 << 16

_logger = logging.getLogger("disagg")


def log_to(logger: logging.Logger) -> None:
    """Sends the library's log to `logger` from now on, instead of to stderr. `DISAGG_LOG` still says how much."""
    global _logger
    _logger = logger
    descriptor = _divert_log()
    if descriptor is not None:
        lines = socket.socket(fileno=descriptor)
        lines.settimeout(None)
        threading.Thread(target=_forward, args=[lines], name="disagg-log", daemon=True).start()


def _forward(lines: socket.socket) -> None:
    while True:
        _time, level, message = lines.recv(_LONGEST_LINE).decode(errors="replace").split(maxsplit=2)
        _logger.log(_LEVELS.get(level, logging.DEBUG), "%s", message.rstrip())
