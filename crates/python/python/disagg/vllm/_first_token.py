"""Hands the token that a prefill sampled to the decoder, which saves that a step before it can answer.

Whether a token is taken must not depend on the token, or the answers' distribution would change. So it is taken if
both requests sample alike. A decoder that does not take it must step back and compute the prompt's last token, which
only a cache that keeps every token allows. So the prefill computes the whole prompt and sends its token in these cases:

| The router                                       | The cache keeps every token | It has windows or state |
|--------------------------------------------------|-----------------------------|-------------------------|
| says `first_token`: both calls will sample alike | Yes                         | Yes                     |
| says nothing, and calls in turn                  | Yes                         | No                      |
| says nothing, and calls at once                  | No                          | No                      |
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request

from . import _releases
from ._messages import FirstToken

# They travel in a transfer's aux, whose size is limited.
_MOST_LOGPROBS = 1000

# These say when an answer ends or how it is shown. Every other field counts, so that a new one is safe.
_NO_BEARING_ON_THE_TOKEN = {
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection"),
    *("_eos_token_id", "_all_stop_token_ids", "_stop_token_ids_set"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "stream_interval", "output_text_buffer_length", "flat_logprobs", "_detokenize_logprobs"),
    *("skip_clone", "extra_args"),
}


class _Details(msgspec.Struct, array_like=True):
    """What comes with the token."""

    sampling: str
    likely_tokens: list[int] = []
    """The token itself and then the likeliest ones, if the request asks for log-probabilities."""
    logprobs: list[float] = []
    rank: int = 0


@dataclass(frozen=True)
class HandedToken:
    """What a client is to get for a token that came with its cache."""

    client: int
    output: EngineCoreOutput
    logprobs: LogprobsLists | None


def can_hand_over(config: VllmConfig) -> bool:
    """These features keep state of their own from token to token, or add to each token's output."""
    model = config.model_config
    has_more_state = model.logits_processors or model.return_sampling_mask or config.watermark_config
    return _releases.admits_requests_with_output(config) and not has_more_state


def sampling_digest(config: VllmConfig, request: Request) -> str | None:
    """It is equal for requests that draw their first token alike, and `None` if that token cannot be handed over."""
    params = request.sampling_params
    if params is None or params.min_tokens or request.use_structured_output:
        return None
    if not 0 <= (params.num_logprobs or 0) <= _MOST_LOGPROBS:
        return None
    fields = {name: getattr(params, name) for name in params.__struct_fields__ if name not in _NO_BEARING_ON_THE_TOKEN}
    extras = {key: value for key, value in (params.extra_args or {}).items() if key != "kv_transfer_params"}
    chosen = [(name, value) for name, value in sorted(fields.items()) if value is not None]
    return hashlib.sha256(ascii((chosen, extras, config.model_config.logprobs_mode)).encode()).hexdigest()[:32]


def allow_an_end_token(request: Request) -> None:
    """Stock routers ask a prefill for at least one token, though they discard it. That would rule out an end token."""
    if request.sampling_params and request.sampling_params.min_tokens == 1:
        request.sampling_params.min_tokens = 0


def first_token_of(request: Request, client: EngineCoreOutputs, index: int, sampling: str) -> FirstToken:
    """`index` is the place of the request's output among its client's."""
    details = _Details(sampling)
    if _logprobs_asked(request):
        found = _releases.logprobs_of(client, index)
        # The step's arrays are as wide as its most demanding request asks.
        details.likely_tokens = found.logprob_token_ids[0, : _logprobs_asked(request)].tolist()
        details.logprobs = found.logprobs[0, : _logprobs_asked(request)].tolist()
        details.rank = int(found.sampled_token_ranks[0])
    return FirstToken(client.outputs[index].new_token_ids[0], msgspec.msgpack.encode(details))


def hand_over(scheduler: Any, request: Request, token: FirstToken, sampling: str | None) -> HandedToken | None:
    """Adds the token to a request whose load has just ended, as a step would have.

    It does nothing if the token was drawn in another way than the request asks.
    """
    model = scheduler.vllm_config.model_config
    try:
        details = msgspec.msgpack.decode(token.details, type=_Details)
    except (ValueError, RecursionError):
        return None
    words = model.get_vocab_size()
    is_whole = len(details.likely_tokens) == len(details.logprobs) == _logprobs_asked(request)
    is_sound = all(0 <= id < words for id in (token.id, *details.likely_tokens)) and 0 <= details.rank <= words
    if details.sampling != sampling or not is_whole or not is_sound:
        return None
    logprobs = LogprobsLists(
        np.array([details.likely_tokens], np.int32),
        np.array([details.logprobs], np.float32),
        np.array([details.rank], np.int32),
    )

    request.record_event(EngineCoreEventType.SCHEDULED)
    request.append_output_token_ids(token.id)
    scheduler.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
    prefill_stats = request.take_prefill_stats()
    if prefill_stats is not None:
        prefill_stats.finalize(scheduler.kv_cache_manager.estimate_cached_tokens(request))
    waiting = request.status
    if check_stop(request, model.max_model_len):
        # `check_stop` has marked it finished, and `finish_requests` would pass over such a request.
        finished = request.status
        request.status = waiting
        scheduler.finish_requests(request.request_id, finished)
    output = EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[token.id],
        finish_reason=request.get_finished_reason(),
        stop_reason=request.stop_reason,
        events=request.take_events(),
        prefill_stats=prefill_stats,
        trace_headers=request.trace_headers,
    )
    return HandedToken(request.client_index, output, logprobs if details.logprobs else None)


def _logprobs_asked(request: Request) -> int:
    """The sampled token's own counts too."""
    others = request.sampling_params.num_logprobs if request.sampling_params else None
    return 0 if others is None else 1 + others
