"""Awaits a `Pending` in asyncio. A loop needs one descriptor, however many of its tasks wait."""

import asyncio
import itertools
from typing import TypeVar

from ._native import Pending, _Doorbell

T = TypeVar("T")

_keys = itertools.count()
# Only the loops in which something waits.
_loops: dict[asyncio.AbstractEventLoop, tuple[_Doorbell, dict[int, asyncio.Event]]] = {}


async def result(pending: Pending[T]) -> T:
    loop, key = asyncio.get_running_loop(), next(_keys)
    if loop not in _loops:
        _loops[loop] = _Doorbell(), {}
        loop.add_reader(_loops[loop][0].fileno(), _answer, *_loops[loop])
    bell, waits = _loops[loop]
    news = waits[key] = asyncio.Event()
    try:
        while not bell.watch(pending, key):
            await news.wait()
            news.clear()
        return pending.wait()
    finally:
        bell.forget(key)
        del waits[key]
        if not waits:
            del _loops[loop]
            if not loop.is_closed():
                loop.remove_reader(bell.fileno())


def _answer(bell: _Doorbell, waits: dict[int, asyncio.Event]) -> None:
    for key in bell.answer():
        if key in waits:
            waits[key].set()
