"""The ranks of one instance, as threads."""

import threading
from concurrent.futures import ThreadPoolExecutor


class ThreadGroup:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def all_gather(self, value, timeout):
        self._slots[self.rank] = value
        self._barrier.wait(timeout)
        values = list(self._slots)
        self._barrier.wait(timeout)
        return values


def on_ranks(size, call):
    """Calls `call` with each rank's group, all at once."""
    slots, barrier = [None] * size, threading.Barrier(size)
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(call, [ThreadGroup(rank, slots, barrier) for rank in range(size)]))
