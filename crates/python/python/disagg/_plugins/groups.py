"""Joins an engine's groups of ranks into one."""

import msgspec

from disagg import RankGroup


class NestedGroup:
    """All ranks of several `inner` groups, where `outer` joins the ranks that have the same place in each."""

    def __init__(self, inner: RankGroup, outer: RankGroup) -> None:
        self._inner = inner
        self._outer = outer
        self.rank = outer.rank * inner.size + inner.rank
        self.size = outer.size * inner.size

    def all_gather(self, value: bytes, timeout: float) -> list[bytes]:
        ours = msgspec.msgpack.encode(self._inner.all_gather(value, timeout))
        everyones = self._outer.all_gather(ours, timeout)
        return [value for packed in everyones for value in msgspec.msgpack.decode(packed)]
