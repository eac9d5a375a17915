"""Says how much of a prompt moves, and what ties a transfer to that very prompt."""

import hashlib
from array import array

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from . import _releases
from ._adapters import Adapters


class Prompts:
    def __init__(self, config: VllmConfig) -> None:
        self._adapters = Adapters()
        # A draft of several modules reads ahead, so its cache of the last tokens is not final after prefill.
        self.unfinished_tokens = max(0, config.num_prefill_lookahead_tokens - 1)
        self.held_back = max(1, self.unfinished_tokens)
        """How many of a prompt's last tokens a prefill leaves to a decoder that must sample from them."""

    def movable_tokens(self, request: Request, with_first_token: bool, held_back: int) -> int:
        """Nothing moves of a prompt that may grow, is scored, or ends in an image or the like."""
        short: int = request.num_prompt_tokens - held_back
        ends_in_media = any(item.mm_position.offset + item.mm_position.length > short for item in request.mm_features)
        if short <= 0 or ends_in_media or request.resumable or _releases.scores_its_prompt(request):
            return 0
        return request.num_prompt_tokens if with_first_token else short

    def tag(self, request: Request, tokens: int, sampling: str | None) -> str:
        """Each side hashes its own prompt, so that no caller can put one prompt's cache under another's prefix."""
        digest = hashlib.sha256(self.history_tag(request, tokens).encode())
        digest.update(array("i", request.all_token_ids[:tokens]))
        if request.prompt_embeds is not None:
            digest.update(request.prompt_embeds[:tokens].cpu().contiguous().view(torch.uint8).numpy().tobytes())
            digest.update(bytes((request.prompt_is_token_ids or [])[:tokens]))
        return f"prompt {digest.hexdigest()}" + (f", sampling {sampling}" if sampling else "")

    def history_tag(self, request: Request, tokens: int) -> str:
        """All that shapes the cache but the tokens, which the transceiver compares by itself for a history."""
        adapter = request.lora_request and self._adapters.fingerprint(request.lora_request)
        media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
        earlier_media = [(identifier, offset) for identifier, offset in media if offset < tokens]
        return "context " + hashlib.sha256(ascii((adapter, request.cache_salt, earlier_media)).encode()).hexdigest()


def stop_after(request: Request, tokens: int) -> None:
    """Has a prefill compute `tokens` and no more. Another step would overwrite its state, or move its windows on."""
    request.max_tokens = 1
    if tokens == request.num_prompt_tokens:
        return
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    _releases.rehash(request)
