"""Counts a transceiver's fallbacks for an engine's metrics."""

import time

from disagg import Transceiver


class Fallbacks:
    def __init__(self, transceiver: Transceiver) -> None:
        self._transceiver = transceiver
        self._taken = 0
        self._next_look = 0.0

    def take_new(self) -> int:
        """A snapshot lists every open request, so this looks at most once a second."""
        if time.monotonic() < self._next_look:
            return 0
        self._next_look = time.monotonic() + 1
        before, self._taken = self._taken, self._transceiver.snapshot()["fallbacks"]
        return int(self._taken - before)
