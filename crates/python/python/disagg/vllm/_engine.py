"""What the offers and the loads of one scheduler share."""

import re
from collections import OrderedDict
from typing import Any, TypeVar

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from disagg import RequestParams

from ._first_token import can_hand_over, sampling_digest
from ._messages import Introduction, Order
from ._metrics import Stats
from ._options import Options
from ._prompts import Prompts

# The sequences of one call arrive within moments of each other.
_MOST_REMEMBERED = 16384

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Engine:
    # vLLM gives these after it has made the connector.
    scheduler: Any
    manager: KVCacheManager
    cache: Introduction
    address: RequestParams

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, transfer: KVTransferConfig) -> None:
        self.config = config
        self.cache_config = cache_config
        self.transfer = transfer
        self.options = Options.read(transfer.kv_connector_extra_config)
        self.prompts = Prompts(config)
        self.stats = Stats()
        self.orders: list[Order] = []
        # vLLM makes each data-parallel engine of a dense model think that it is alone, but for its id.
        self.is_one_of_several = bool(re.search(r"_dp\d+$", transfer.engine_id or ""))
        self._hands_over = can_hand_over(config) and not self.prompts.unfinished_tokens

    def sampling(self, request: Request) -> str | None:
        """How the request draws its first token; `None` if that cannot be handed over."""
        return sampling_digest(self.config, request) if self._hands_over else None

    def tag(self, request: Request, tokens: int) -> str:
        """A decoder that cannot step back to the prompt's last token must take the first token that it is given."""
        must_take_token = tokens == request.num_prompt_tokens and not self.cache.keeps_every_token
        return self.prompts.tag(request, tokens, self.sampling(request) if must_take_token else None)


def remember(recent: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MOST_REMEMBERED:
        recent.popitem(last=False)
