"""The scheduler's half: decides what moves, and keeps blocks from reuse while a peer can reach them.

All of a prompt moves but its last token, which the generation side computes to sample from.
"""

import hashlib
import itertools
import secrets
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from disagg import Error, InvalidError, RequestParams

from ._adapters import Adapters
from ._messages import Blocks, Cancel, Claim, Load, Offer, Order, Orders, Releases, Withdraw

_log = init_logger("vllm.disagg")

_PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Pin:
    """Our own reference to a load's blocks. It lets vLLM fail or recompute the request before they are safe."""

    blocks: list[KVCacheBlock]
    workers: int


class SchedulerSide:
    address: RequestParams
    manager: KVCacheManager

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, role: KVTransferConfig) -> None:
        self._config, self._cache_config, self._role = config, cache_config, role
        self._adapters = Adapters()
        self._orders: list[Order] = []
        self._prefilling: dict[str, RequestParams] = {}
        self._queued: set[str] = set()
        self._loading: set[str] = set()
        self._pins: dict[int, _Pin] = {}
        self._pin_numbers = itertools.count()

    def add(self, request: Request) -> None:
        keys, role = request.kv_transfer_params or {}, self._role
        try:
            if not isinstance(keys, dict):
                # vLLM's own scheduler would die of them.
                request.kv_transfer_params = None
                raise InvalidError("they must be an object")
            if keys.get("do_remote_prefill") and role.is_kv_consumer:
                # Queued first, so that with bad parameters its load fails.
                self._queued.add(request.request_id)
                params = _parse(keys).with_tag(self._tag(request, _movable_tokens(request)))
                self._orders.append(Claim(request.request_id, params.to_json()))
            elif keys.get("do_remote_decode") and role.is_kv_producer:
                # 53 bits survive any JSON library.
                self._begin_prefill(request, _parse(keys).id if "disagg" in keys else secrets.randbits(53))
            elif keys.get("withdraw") and role.is_kv_producer:
                self._withdraw(_parse(keys).id)
            elif keys:
                _log.warning("Request %s: its kv_transfer_params ask nothing of a %s", request.request_id, role.kv_role)
        except Error as error:
            _log.error("Request %s has bad kv_transfer_params: %s", request.request_id, error)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int:
        return max(0, _movable_tokens(request) - cached_tokens) if request.request_id in self._queued else 0

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        name = request.request_id
        if name not in self._queued:
            return
        # A request loads once. After a failure or a preemption it is recomputed here.
        self._queued.remove(name)
        if tokens_to_load == 0:
            self._orders.append(Cancel(name))
            return
        pin, tokens = next(self._pin_numbers), _movable_tokens(request)
        cached_tokens = tokens - tokens_to_load
        written = [
            block
            for group, held in zip(self._cache_config.kv_cache_groups, blocks.blocks, strict=True)
            for block in held[cached_tokens // group.block_size :]
        ]
        self.manager.block_pool.touch(written)
        self._pins[pin] = _Pin(written, self._config.parallel_config.world_size)
        self._keep_cut_blocks_private(name, tokens)
        self._loading.add(name)
        self._orders.append(Load(name, pin, tokens, cached_tokens, self._with_holes(blocks.get_block_ids())))

    def finish(self, request: Request, blocks: Sequence[list[int]]) -> dict[str, Any] | None:
        """If the request's blocks go on offer, returns the `kv_transfer_params` that claim them."""
        name = request.request_id
        if name in self._queued or name in self._loading:
            self._queued.discard(name)
            self._orders.append(Cancel(name))
        params = self._prefilling.pop(name, None)
        if params is None or request.status not in _PREFILLED:
            return None
        tokens = request.num_prompt_tokens
        tagged = params.with_tag(self._tag(request, tokens))
        self._orders.append(Offer(name, tagged.to_json(), tokens, self._with_holes(blocks)))
        return {"do_remote_prefill": True, "disagg": params.to_dict()}

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, []
        return Orders(orders)

    def loads_ended(self, requests: Iterable[str]) -> None:
        self._loading.difference_update(requests)

    def released(self, releases: Releases) -> None:
        for number, workers in releases.pins.items():
            self._pins[number].workers -= workers
            if self._pins[number].workers == 0:
                self.manager.block_pool.free_blocks(reversed(self._pins.pop(number).blocks))

    def needs_steps(self) -> bool:
        return bool(self._orders or self._pins)

    def _begin_prefill(self, request: Request, id: int) -> None:
        if _movable_tokens(request) == 0:
            return
        # The answer leaves before the workers hear of the offer, so the nonce is drawn here.
        self._prefilling[request.request_id] = self.address.with_id(id).with_nonce()
        assert request.prompt_token_ids and self._cache_config.hash_block_size
        # Prefill must stop short too, and not decode, or vLLM frees the oldest block in the last token's window.
        del request.prompt_token_ids[-1], request._all_token_ids[-1]
        request.num_prompt_tokens -= 1
        request.max_tokens = 1
        request.truncate_block_hashes(self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens)

    def _withdraw(self, id: int) -> None:
        self._prefilling = {name: params for name, params in self._prefilling.items() if params.id != id}
        self._orders.append(Withdraw(id))

    def _keep_cut_blocks_private(self, name: str, tokens: int) -> None:
        """A load fills a window's oldest block only from the window's start, so it must not become a cached prefix."""
        for group in self.manager.coordinator.single_type_managers:
            first_whole = cdiv(group.get_num_skipped_tokens(tokens), group.block_size)
            group.num_cached_block[name] = max(group.num_cached_block[name], first_whole)

    def _tag(self, request: Request, tokens: int) -> str:
        """Each side hashes its own prompt, so that no caller can put one prompt's cache under another's prefix."""
        adapter = request.lora_request and self._adapters.fingerprint(request.lora_request)
        media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
        digest = hashlib.sha256(ascii((adapter, request.cache_salt, media)).encode())
        digest.update(array("i", request.all_token_ids[:tokens]))
        return f"prompt {digest.hexdigest()}"

    def _with_holes(self, blocks: Sequence[list[int]]) -> Blocks:
        null = self.manager.block_pool.null_block.block_id
        return [[None if block == null else block for block in group] for group in blocks]


def _parse(keys: dict[str, Any]) -> RequestParams:
    if not isinstance(keys.get("disagg"), dict):
        raise InvalidError('"disagg" must be an object')
    return RequestParams(keys["disagg"])


def _movable_tokens(request: Request) -> int:
    """None of a prompt that may grow, is scored, is not all tokens, or ends in an image or the like."""
    tokens: int = request.num_prompt_tokens - 1
    ends_in_media = any(item.mm_position.offset + item.mm_position.length > tokens for item in request.mm_features)
    if request.resumable or request.skip_reading_external_kv or request.prompt_embeds is not None or ends_in_media:
        return 0
    return tokens
