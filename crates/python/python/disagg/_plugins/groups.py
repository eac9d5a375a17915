"""Joins an engine's groups of ranks into one."""

from typing import Any

import msgspec

from disagg import RankGroup
from disagg.torch import TorchGroup


def group_of(tensor: Any, *outer: Any) -> RankGroup:
    """The arguments are group coordinators, which both engines have, from the innermost on."""
    group: RankGroup = TorchGroup(tensor.cpu_group)
    for coordinator in outer:
        if coordinator.world_size > 1:
            group = NestedGroup(group, TorchGroup(coordinator.cpu_group))
    return group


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
