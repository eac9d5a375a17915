"""The workers of one engine, and this one's place among them. Under data parallelism the world has several engines."""

from dataclasses import dataclass

import msgspec
from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group

from disagg import RankGroup
from disagg.torch import TorchGroup


@dataclass(frozen=True)
class Ranks:
    group: RankGroup
    tensor: tuple[int, int]
    """This worker's rank in tensor parallelism, and their number."""
    context: tuple[int, int] = (0, 1)
    """The same among the workers that deal out the cache's tokens."""

    @classmethod
    def of_this_worker(cls) -> "Ranks":
        tensor, context = get_tp_group(), get_dcp_group()
        group: RankGroup = TorchGroup(tensor.cpu_group)
        for outer in get_pcp_group(), get_pp_group():
            if outer.world_size > 1:
                group = NestedGroup(group, TorchGroup(outer.cpu_group))
        return cls(group, (tensor.rank_in_group, tensor.world_size), (context.rank_in_group, context.world_size))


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
