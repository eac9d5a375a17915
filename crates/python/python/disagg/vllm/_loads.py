"""What a scheduler receives: a prompt's cache on a decoder, and a conversation's history on a prefill.

A request is claimed when it arrives, which keeps the sender's lease alive, and is loaded once vLLM has given it blocks.
It loads once. After a failure or a preemption it is computed here.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager, SlidingWindowManager
from vllm.v1.request import Request, RequestStatus

from disagg import RequestParams

from . import _releases
from ._engine import Engine, remember
from ._first_token import HandedToken, hand_over
from ._messages import CancelLoad, Claim, Decline, Ending, Load, Reports
from ._routing import Answer, Sequence, params_in


@dataclass
class _Load:
    request: Request
    tokens: int
    is_history: bool = False
    endings: list[Ending] = field(default_factory=list)


@dataclass
class _Pin:
    """Our own reference to a load's blocks. It lets vLLM fail or recompute the request before they are safe."""

    blocks: list[KVCacheBlock]
    workers: int


class Loads:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queued: dict[str, _Load] = {}
        self._loading: dict[str, _Load] = {}
        self._loaded: list[_Load] = []
        self._claimed: OrderedDict[str, None] = OrderedDict()
        self._leaders: dict[str, str] = {}
        """For a prompt, the sample that loads it first."""
        self._pins: dict[int, _Pin] = {}
        self._pin_numbers = itertools.count()
        self.held_blocks = 0

    @property
    def under_way(self) -> int:
        return len(self._loading)

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def claim_prompt(self, request: Request, keys: dict[str, Any]) -> None:
        engine = self._engine
        name = request.request_id
        # Queued first, so that with bad parameters its load fails.
        load = self._queued[name] = _Load(request, engine.prompts.movable_tokens(request, False, held_back=1))
        answer = Answer.read(keys)
        if request.abort_immediately:
            # This stands for a whole call that the server has rejected.
            engine.orders += [Decline(place.params(answer.params).to_json()) for place in answer.places]
            del self._queued[name]
            return
        place = Sequence.of(name).place
        params = place.params(answer.params)
        # An offer can be claimed once, so a repeated call is computed here.
        if not answer.offers(place) or params.to_json() in self._claimed:
            del self._queued[name]
            return
        can_take_token = answer.has_first_token and engine.sampling(request) is not None
        # With both calls at once there is no answer to go by, and a prefill of the same settings chooses as we do.
        is_whole = can_take_token if answer.is_at_once else answer.has_first_token
        held_back = engine.prompts.held_back if answer.is_at_once else answer.held_back
        load.tokens = engine.prompts.movable_tokens(request, is_whole, held_back)
        if is_whole and not can_take_token and not engine.cache.keeps_every_token:
            # The cache is of no use here. The claim is then cancelled, which frees the prefill.
            load.tokens = 0
        engine.orders.append(Claim(name, params.with_tag(engine.tag(request, load.tokens)).to_json()))
        remember(self._claimed, params.to_json(), None)

    def claim_history(self, request: Request, keys: dict[str, Any]) -> None:
        engine = self._engine
        offer = params_in(keys, "disagg_history")
        if offer.to_json() in self._claimed:
            return
        remember(self._claimed, offer.to_json(), None)
        tokens = self._reusable_tokens(request, offer)
        if not tokens:
            engine.orders.append(Decline(offer.to_json()))
            return
        tag = engine.prompts.history_tag(request, offer.history_tokens or 0)
        params = offer.with_tag(tag).with_prompt(list(request.all_token_ids[:tokens]))
        self._queued[request.request_id] = _Load(request, tokens, is_history=True)
        engine.orders.append(Claim(request.request_id, params.to_json()))

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """`None` while another sample loads the same prompt, since this one can then share its blocks."""
        name = request.request_id
        leader = self._leaders.get(Sequence.of(name).prompt)
        if leader not in (None, name) and self._engine.manager.enable_caching:
            return None
        load = self._queued.get(name)
        if load is None:
            return 0
        tokens = max(0, load.tokens - cached_tokens)
        return 0 if load.is_history and tokens < self._engine.options.least_history_tokens else tokens

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        engine = self._engine
        name = request.request_id
        load = self._queued.pop(name, None)
        if load is None:
            # It is about to run, so what it has loaded is in the prefix cache.
            self._stop_leading(name)
            return
        if tokens_to_load == 0:
            engine.orders.append(CancelLoad(name))
            return
        pin = self._pin([block for group in blocks.blocks for block in group if not block.is_null])
        self._keep_cut_blocks_private(name, load.tokens)
        self._loading[name] = load
        if not load.is_history:
            self._leaders.setdefault(Sequence.of(name).prompt, name)
        tokens = range(load.tokens - tokens_to_load, load.tokens)
        needs_zeroing = engine.cache_config.needs_kv_cache_zeroing
        engine.orders.append(Load(name, pin, tokens, blocks.get_block_ids(), needs_zeroing, load.is_history))

    def finish(self, request: Request) -> None:
        name = request.request_id
        self._stop_leading(name)
        if self._queued.pop(name, None) or name in self._loading:
            self._engine.orders.append(CancelLoad(name))

    def note(self, reports: Reports, ended: Iterable[str]) -> None:
        """Takes some workers' reports, and the requests of which all have reported."""
        for ending in reports.loads:
            self._loading[ending.request].endings.append(ending)
        for number, workers in reports.released_pins.items():
            self._unpin(number, workers)
        for name in ended:
            if load := self._loading.pop(name, None):
                self._end(load)

    def hand_over_first_tokens(self) -> list[HandedToken]:
        """Call it after vLLM has heard of the loads that ended."""
        engine = self._engine
        handed = []
        for load in self._loaded:
            request, token = load.request, load.endings[0].first_token
            if request.is_finished() or load.tokens < request.num_prompt_tokens:
                continue
            taken = token and hand_over(engine.scheduler, request, token, engine.sampling(request))
            if taken:
                handed.append(taken)
                engine.stats.count("first_tokens")
            elif not engine.cache.keeps_every_token:
                self._compute_instead(request)
        self._loaded.clear()
        return handed

    def _reusable_tokens(self, request: Request, offer: RequestParams) -> int:
        if request.prompt_embeds is not None or _releases.scores_its_prompt(request):
            return 0
        shared = offer.shared_prefix(list(request.all_token_ids[: request.num_prompt_tokens - 1]))
        return shared if shared == offer.history_tokens or self._engine.cache.keeps_every_token else 0

    def _end(self, load: _Load) -> None:
        self._engine.stats.count_load(load.endings, load.is_history)
        if not any(ending.error for ending in load.endings):
            self._loaded.append(load)
        elif load.is_history:
            self._compute_instead(load.request)

    def _compute_instead(self, request: Request) -> None:
        """What vLLM does with a failed load under its `recompute` policy."""
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            request.num_computed_tokens = 0
            self._engine.scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def _stop_leading(self, name: str) -> None:
        prompt = Sequence.of(name).prompt
        if self._leaders.get(prompt) == name:
            del self._leaders[prompt]

    def _pin(self, blocks: list[KVCacheBlock]) -> int:
        number = next(self._pin_numbers)
        self._engine.manager.block_pool.touch(blocks)
        self._pins[number] = _Pin(blocks, self._engine.config.parallel_config.world_size)
        self.held_blocks += len(blocks)
        return number

    def _unpin(self, number: int, workers: int) -> None:
        pin = self._pins[number]
        pin.workers -= workers
        if pin.workers == 0:
            del self._pins[number]
            self._engine.manager.block_pool.free_blocks(reversed(pin.blocks))
            self.held_blocks -= len(pin.blocks)

    def _keep_cut_blocks_private(self, name: str, tokens: int) -> None:
        """A load fills a window's oldest block only from the window's start, so it must not become a cached prefix."""
        for group in self._engine.manager.coordinator.single_type_managers:
            if isinstance(group, SlidingWindowManager | ChunkedLocalAttentionManager):
                first_whole = cdiv(group.get_num_skipped_tokens(tokens), group.block_size)
                group.num_cached_block[name] = max(group.num_cached_block.get(name, 0), first_whole)
