"""Launches an SGLang server for `sglang_handover.py`, with two changes that hold for every back end.

It shuffles its free tokens at each flush while the file `SHUFFLE_IF` names exists, which stands in for a pool that has been
in use. And its clock for a transfer starts before the call that sends, rather than after it.

SGLang's scheduler processes import this module again, and so have the same changes.
"""

import os
import runpy
import time
from pathlib import Path
from typing import Any

import torch
from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.observability.req_time_stats import SchedulerReqTimeStats

_clear = TokenToKVPoolAllocator.clear
_send = SchedulerDisaggregationPrefillMixin.send_kv
_start_clock = SchedulerReqTimeStats.set_prefill_transfer_queue_entry_time
_last_sent_at = 0.0


def _clear_and_shuffle(allocator: Any) -> None:
    _clear(allocator)
    if Path(os.environ["SHUFFLE_IF"]).exists():
        order = torch.randperm(len(allocator.free_pages), generator=torch.Generator().manual_seed(os.getpid()))
        allocator.free_pages = allocator.free_pages[order.to(allocator.free_pages.device)]


def _note_and_send(*arguments: Any, **named: Any) -> None:
    global _last_sent_at
    _last_sent_at = time.perf_counter()
    _send(*arguments, **named)


TokenToKVPoolAllocator.clear = _clear_and_shuffle
SchedulerDisaggregationPrefillMixin.send_kv = _note_and_send
SchedulerReqTimeStats.set_prefill_transfer_queue_entry_time = lambda stats: _start_clock(stats, _last_sent_at)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
