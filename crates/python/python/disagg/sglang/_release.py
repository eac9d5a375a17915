"""Keeps a decoder from freeing a failed request's pages while a sender can still write them."""

import math
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.utils import all_reduce_flags
from torch.distributed import ReduceOp

from ._receiver import Receiver

_Outcomes = dict[str, bool]
"""Whether it has failed, for each request that has ended."""


def wait_for_release(scheduler: Any, queue: Any) -> None:
    """`queue` is the decoder's queue of transfers."""
    # SGLang would free them after 30 s, though a frozen sender can still write them.
    queue.enable_deferred_kv_release = True
    queue.deferred_kv_release_timeout = math.inf
    outcomes = scheduler._pp_pd_get_decode_transferred_ids
    scheduler._pp_pd_get_decode_transferred_ids = lambda: _released_only(outcomes, queue)


def _released_only(outcomes_so_far: Callable[[], _Outcomes], queue: Any) -> _Outcomes:
    """Pipeline stages must free pages in the same step, or they would go on to admit different requests.

    They agree on a request's end, but not on its release. So a stage reports a failure only once its ranks are released.
    """
    outcomes = outcomes_so_far()
    failed = [entry for entry in queue.queue.items() if outcomes.get(entry.req.rid)]
    released = [not isinstance(entry.kv_receiver, Receiver) or entry.kv_receiver.give_up() for entry in failed]
    for entry, is_released in zip(failed, all_reduce_flags(released, queue.gloo_group, ReduceOp.MIN), strict=True):
        if not is_released:
            del outcomes[entry.req.rid]
    return outcomes
