"""The workers of one engine, and this one's place among them. Under data parallelism the world has several engines."""

from dataclasses import dataclass

from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group

from disagg import RankGroup
from disagg._plugins.groups import group_of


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
        group = group_of(tensor, get_pcp_group(), get_pp_group())
        return cls(group, (tensor.rank_in_group, tensor.world_size), (context.rank_in_group, context.world_size))
