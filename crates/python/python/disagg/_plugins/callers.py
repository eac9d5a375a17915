"""Finds objects that an engine does not hand to a plug-in, among the callers of one of its hooks."""

import inspect
from typing import Any


def caller_with(method: str) -> Any | None:
    """The nearest `self` on the stack that has this method."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if caller is not None and hasattr(caller, method):
            return caller
        frame = frame.f_back
    return None
