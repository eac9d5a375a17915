"""Hands the token that a prefill sampled to the decoder, which saves that a step before it can answer.

Whether a token is taken must not depend on the token, or the answers' distribution would change.
"""

import hashlib
import json
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request

from . import _releases
from ._messages import FirstToken

# They must fit a transfer's 64 KiB of aux.
_MOST_LOGPROBS = 1000

# These say when an answer ends or how it is shown. Every other field counts, so that a new one is safe.
_NO_BEARING_ON_THE_TOKEN = {
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection"),
    *("_eos_token_id", "_all_stop_token_ids", "_stop_token_ids_set"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "stream_interval", "output_text_buffer_length", "flat_logprobs", "_detokenize_logprobs"),
    *("skip_clone", "extra_args"),
}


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


def let_it_end_at_once(request: Request) -> None:
    """Stock routers ask a prefill for at least one token, though they discard it. That would rule out an end token."""
    if request.sampling_params and request.sampling_params.min_tokens == 1:
        request.sampling_params.min_tokens = 0


def first_token_of(output: EngineCoreOutput, sampling: str) -> FirstToken:
    found = output.new_logprobs
    logprobs = found and [found.logprob_token_ids[0].tolist(), found.logprobs[0].tolist(), int(found[2][0])]
    return FirstToken(output.new_token_ids[0], json.dumps([sampling, logprobs]).encode())


def hand_over(scheduler: Any, request: Request, token: FirstToken, sampling: str | None) -> EngineCoreOutput | None:
    """Adds the token to a request whose load has just ended, as a step would have. Returns what the client gets.

    It does nothing if the token was drawn in another way than the request asks.
    """
    model = scheduler.vllm_config.model_config
    try:
        sampled_by, found = json.loads(token.details)
        logprobs = found and LogprobsLists(
            np.array([found[0]], np.int32), np.array([found[1]], np.float32), np.array([found[2]], np.int32)
        )
    except (ValueError, TypeError, LookupError, OverflowError):
        return None
    if sampling is None or sampled_by != sampling or token.id >= model.get_vocab_size():
        return None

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
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[token.id],
        new_logprobs=logprobs,
        finish_reason=request.get_finished_reason(),
        stop_reason=request.stop_reason,
        events=request.take_events(),
        prefill_stats=prefill_stats,
        trace_headers=request.trace_headers,
    )
