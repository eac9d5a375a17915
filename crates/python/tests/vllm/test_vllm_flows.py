"""Both calls at once, the first token, calls of several sequences, and a conversation's next turn."""

import time
from types import SimpleNamespace

import pytest
from engines import (
    DONE,
    FAILED,
    FULL,
    HYBRID,
    Engine,
    call_at_once,
    continued,
    hand_over,
    layer_name,
    outcome,
    prompt,
    run,
    settle,
)

# isort: split
import msgspec
from made_up import STALE
from vllm.v1.request import RequestStatus

from disagg.vllm._first_token import first_token_of
from disagg.vllm._prompts import Prompts

LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS
either_cache = pytest.mark.parametrize("windows", [FULL, HYBRID], ids=["full", "hybrid"])


def pair(start, **keys):
    return start("kv_producer", **keys), start("kv_consumer", **keys)


# Both calls at once


@either_cache
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [({}, {}), ({"tp": 2, "pp": 2}, {"tp": 3}), ({"transports": "tcp"}, {"block_size": 32, "transports": "tcp"})],
    ids=str,
)
def test_with_both_calls_at_once_the_decoder_computes_none_of_the_prompt(start, windows, sender, receiver):
    context = start("kv_producer", windows=windows, **sender)
    generation = start("kv_consumer", windows=windows, **receiver)
    lengths = 2, 16, 17, 48, 49, 150
    calls = [call_at_once(context, generation, prompt(length, seed=length)) for length in lengths]
    settle(context, generation)
    # The second round hits both prefix caches.
    calls += [call_at_once(context, generation, prompt(length + 20, seed=length)) for length in lengths]
    settle(context, generation)
    assert [outcome(generation, request) for _, request in calls] == [(DONE, 0)] * 12
    assert all(context.answers[prefill.request_id]["at_once"] for prefill, _ in calls)
    assert generation.stats.data["first_tokens"] == 12


def test_a_layer_arrives_while_the_next_is_computed(start, monkeypatch):
    monkeypatch.setattr("disagg.vllm._streaming._LEAST_SLICE_BYTES", 1)
    context, generation = pair(start)
    _, request = call_at_once(context, generation, prompt(32))
    run(lambda: request.status == LOADING, generation)
    block = generation.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0][0]

    def has_arrived(name):
        return not (generation.ranks[0].pages(name)[block] == STALE).any()

    seen = []

    def after_layer(name):
        run(lambda: has_arrived(name))
        seen.append([has_arrived(layer_name(layer)) for layer in range(4)].count(True))

    context.after_layer = after_layer
    settle(context, generation)
    assert (seen, outcome(generation, request)) == ([1, 2, 3, 4], (DONE, 0))


@either_cache
@pytest.mark.parametrize("keys", [{"first_token": False}, {"min_tokens": 1}], ids=str)
def test_calls_go_at_once_without_the_first_token_too(start, windows, keys):
    context, generation = pair(start, windows=windows)
    _, request = call_at_once(context, generation, prompt(100), **keys)
    settle(context, generation)
    assert outcome(generation, request) == (DONE, 1)


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_of_either_call_frees_both_sides(start, side, steps):
    context, generation = pair(start)
    prefill, request = call_at_once(context, generation, prompt(200))
    for _ in range(steps):
        context.step()
        generation.step()
    context.abort(prefill) if side == "prefill" else generation.abort(request)
    settle(context, generation)
    assert request.status == (FAILED if side == "prefill" else RequestStatus.FINISHED_ABORTED)
    assert generation.stats.data.get("failed_loads", 0) == 0


def check_falls_back_to_turns(context, generation, prefill, early):
    run(lambda: prefill.is_finished() and early.is_finished(), context, generation)
    answer = context.answers[prefill.request_id]
    assert (early.status, "at_once" in answer) == (FAILED, False)
    request = generation.add(early.prompt_token_ids, answer)
    settle(context, generation)
    assert outcome(generation, request) == (DONE, 0)


@either_cache
def test_a_prefill_that_is_preempted_as_it_streams_is_offered_in_turn(start, windows):
    context, generation = pair(start, windows=windows)
    prefill, early = call_at_once(context, generation, prompt(200))
    generation.step()
    context.step()
    assert context.scheduler.reset_prefix_cache(reset_running_requests=True)
    check_falls_back_to_turns(context, generation, prefill, early)


def test_a_stale_address_fails_the_early_call_and_the_answer_has_the_new_one(start):
    context, generation = pair(start)
    former = start("kv_producer")
    _, early = call_at_once(former, generation, prompt(100))
    former.shutdown()
    keys = early.kv_transfer_params | {"do_remote_prefill": False, "do_remote_decode": True}
    check_falls_back_to_turns(context, generation, context.add(prompt(100), keys, max_tokens=1), early)


def test_a_decoder_that_is_full_of_a_queued_prefill_lets_an_earlier_request_by(start, monkeypatch):
    monkeypatch.setattr("disagg.vllm._offers._MOST_SECONDS_QUEUED", 0.2)
    context, generation = pair(start, blocks=20)
    # Each side has room for one of the two, and has given it to another one.
    earlier = context.prefill(prompt(200, seed=1))
    prefill, early = call_at_once(context, generation, prompt(200))
    run(lambda: early.status == LOADING, generation)
    request = generation.add(prompt(200, seed=1), earlier)
    check_falls_back_to_turns(context, generation, prefill, early)
    assert outcome(generation, request) == (DONE, 0)


def test_a_loaded_request_is_scheduled_in_the_very_next_step(model):
    context, generation = Engine(model, "kv_producer", overlap=True), Engine(model, "kv_consumer", overlap=True)
    request = generation.add(prompt(40), context.prefill(prompt(40)))
    generation.step()
    # The offer needs no further step of the prefill's.
    generation.workers[0].worker._loads[request.request_id].session.released().wait(30)
    generation.step()
    assert (request.status, len(generation.tokens_of(request))) == (RequestStatus.RUNNING, 1)
    context.shutdown()
    generation.shutdown()


# The first token


@pytest.mark.parametrize(
    ("keys", "status"),
    [({"max_tokens": 1}, DONE), ({"stop_token_ids": continued(prompt(40), 41)[-1:]}, RequestStatus.FINISHED_STOPPED)],
    ids=["length", "stop"],
)
def test_a_first_token_that_ends_the_answer_needs_no_step(start, keys, status):
    context, generation = pair(start, bidirectional_kv_xfer=True, kv_recompute_threshold=1)
    request = hand_over(context, generation, prompt(40), **keys)
    (output,) = generation.outputs[request.request_id]
    assert (outcome(generation, request), output.finished) == ((status, 0), True)
    later = generation.add(prompt(40), max_tokens=1)
    settle(generation)
    assert generation.computed[later.request_id] == 40 - 32


@pytest.mark.parametrize(("least", "result"), [(0, (RequestStatus.FINISHED_STOPPED, 0)), (2, (DONE, 1))])
def test_a_stock_routers_prefill_of_at_least_one_token_may_sample_an_end_token(start, least, result):
    context, generation = pair(start)
    ends = {"stop_token_ids": continued(prompt(40), 41)[-1:]}
    prefill = context.add(prompt(40), {"do_remote_decode": True}, max_tokens=1, min_tokens=1, **ends)
    run(prefill.is_finished, context)
    assert (prefill.sampling_params.min_tokens, str(context.outputs[prefill.request_id][0].finish_reason)) == (
        0,
        "length",
    )
    request = generation.add(prompt(40), context.answers[prefill.request_id], min_tokens=least, **{} if least else ends)
    settle(context, generation)
    assert outcome(generation, request) == result


def test_the_first_token_comes_with_its_log_probabilities_and_the_prompts_counts(start):
    context, generation = pair(start)
    prefill, request = call_at_once(context, generation, prompt(40), logprobs=1)
    settle(context, generation)
    sampled, handed = context.outputs[prefill.request_id][0], generation.outputs[request.request_id][0]
    for ours, theirs in zip(sampled.new_logprobs[:3], handed.new_logprobs[:3], strict=True):
        assert ours.tolist() == theirs.tolist()
    assert (handed.prefill_stats.num_external_cached_tokens, handed.prefill_stats.num_computed_tokens) == (40, 0)


@pytest.mark.parametrize(
    "ours", [{"temperature": 0.5}, {"seed": 1}, {"logit_bias": {3: 1.0}}, {"logprobs": 1}, {"min_tokens": 2}], ids=str
)
def test_a_token_that_was_sampled_in_another_way_is_not_taken(start, ours):
    context, generation = pair(start)
    assert outcome(generation, hand_over(context, generation, prompt(40), **ours)) == (DONE, 1)


@pytest.mark.parametrize(("ours", "result"), [({"temperature": 0.5}, (FAILED, 0)), ({"min_tokens": 2}, (DONE, 100))])
def test_a_router_that_vouches_wrongly_gets_no_wrong_answer(start, ours, result):
    context, generation = pair(start, windows=HYBRID)
    request = generation.add(prompt(100), context.prefill(prompt(100), first_token=True), **ours)
    settle(context, generation)
    assert outcome(generation, request) == result


@pytest.mark.parametrize(
    "damage",
    [
        lambda details: b"\x91" * 60_000,
        lambda details: msgspec.msgpack.encode([details[0], [-5, 2**31 - 1], *details[2:]]),
        lambda details: msgspec.msgpack.encode([*details[:2], 0.5, 1]),
        lambda details: msgspec.msgpack.encode(details[:1]),
    ],
    ids=["deep", "no such words", "no list", "no log-probabilities"],
)
def test_a_token_whose_details_are_damaged_is_not_taken(start, monkeypatch, damage):
    def damaged(*arguments):
        token = first_token_of(*arguments)
        token.details = damage(msgspec.msgpack.decode(token.details))
        return token

    monkeypatch.setattr("disagg.vllm._offers.first_token_of", damaged)
    context, generation = pair(start)
    _, request = call_at_once(context, generation, prompt(40), logprobs=1)
    settle(context, generation)
    assert outcome(generation, request) == (DONE, 1)


def test_a_prefill_that_was_cut_short_does_not_end_its_answer_with_a_guess(start):
    context = start("kv_producer", windows=HYBRID)
    prefill = context.add(prompt(40), {"do_remote_decode": True}, stop_token_ids=continued(prompt(39), 40)[-1:])
    run(prefill.is_finished, context)
    assert prefill.status == RequestStatus.FINISHED_STOPPED
    assert str(context.outputs[prefill.request_id][0].finish_reason) == "length"


@pytest.mark.parametrize(("reader", "computed"), [(0, 2), (1, 1)], ids=["prefill", "decode"])
def test_a_draft_that_reads_ahead_on_one_side_only_still_pairs(start, monkeypatch, reader, computed):
    engines = []
    for side, role in enumerate(["kv_producer", "kv_consumer"]):
        with monkeypatch.context() as patch:
            if side == reader:
                patch.setattr(
                    "disagg.vllm._engine.Prompts", lambda _: Prompts(SimpleNamespace(num_prefill_lookahead_tokens=3))
                )
            engines.append(start(role))
    assert outcome(engines[1], hand_over(*engines, prompt(40))) == (DONE, computed)


# Several samples and prompts


def sequences(engine, call, prompts, samples, params, only=None, **keys):
    """vLLM's engine requests for one call, by prompt and sample."""
    return {
        (at, sample): engine.add(tokens, params, name=f"{sample}_" * (samples > 1) + f"cmpl-{call}-{at}", **keys)
        for at, tokens in enumerate(prompts)
        for sample in range(samples)
        if only is None or (at, sample) in only
    }


def prefill_call(context, prompts, samples, call="ours", **keys):
    requests = sequences(context, call, prompts, samples, {"do_remote_decode": True}, max_tokens=1, **keys)
    run(lambda: all(request.is_finished() for request in requests.values()), context)
    return context.answers[next(iter(requests.values())).request_id]


@pytest.mark.parametrize("prefixes", [True, False])
@either_cache
def test_every_sample_of_every_prompt_is_loaded(start, windows, prefixes):
    context, generation = pair(start, windows=windows, prefixes=prefixes, blocks=256)
    prompts = [prompt(70), prompt(1, seed=1), prompt(90, seed=2), prompt(70)]
    requests = sequences(generation, "theirs", prompts, 2, prefill_call(context, prompts, 2))
    settle(context, generation)
    last = 0 if windows == FULL else 1
    assert [outcome(generation, request) for request in requests.values()] == [
        (DONE, 1 if at == 1 else last) for at, _ in requests
    ]


def test_a_prompts_samples_share_one_prefill_and_one_copy(start):
    context, generation = pair(start)
    sequences(generation, "theirs", [prompt(100)], 3, prefill_call(context, [prompt(100)], 3))
    settle(context, generation)
    assert sum(context.computed.values()) == 100 + 2 * 4
    sizes = [size for _, _, size, _ in generation.stats.data["transfers"]]
    assert [size * 100 // sizes[0] for size in sizes] == [100, 4, 4]


def test_a_router_may_prefill_only_one_sample(start):
    context, generation = pair(start)
    requests = sequences(generation, "theirs", [prompt(100)], 2, prefill_call(context, [prompt(100)], 1))
    settle(context, generation)
    assert [outcome(generation, request) for request in requests.values()] == [(DONE, 0), (DONE, 4)]


@pytest.mark.parametrize(("engine_id", "computed"), [("one", 0), ("one_dp1", 50)])
def test_a_prompt_that_the_answer_does_not_list_is_loaded_unless_another_engine_may_have_it(start, engine_id, computed):
    context = start("kv_producer", adjust=lambda config: setattr(config.kv_transfer_config, "engine_id", engine_id))
    generation = start("kv_consumer")
    prompts = [prompt(40), prompt(50, seed=1)]
    answer = prefill_call(context, prompts, 1, only=[(0, 0)])
    if not computed:
        prefill_call(context, prompts, 1, only=[(1, 0)])
    requests = sequences(generation, "theirs", prompts, 1, answer)
    settle(context, generation)
    assert [outcome(generation, request) for request in requests.values()] == [(DONE, 0), (DONE, computed)]


def test_a_call_that_the_decoders_server_rejects_frees_all_its_sequences(start):
    context, generation = pair(start)
    answer = prefill_call(context, [prompt(40), prompt(50, seed=1)], 2)
    scheduler = generation.scheduler
    add = scheduler.add_request
    scheduler.add_request = lambda request: (setattr(request, "abort_immediately", True), add(request))
    generation.abort(generation.add([0], answer))
    settle(context, generation)


# The next turn

KEEPS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 8}


def first_turn(context, generation, length=60):
    """Returns the conversation so far, and the decoder's offer of it."""
    request = generation.add(prompt(length), context.prefill(prompt(length)), max_tokens=40)
    run(lambda: request.is_finished() and context.is_idle(), context, generation)
    return list(request.all_token_ids), generation.answers[request.request_id]


def next_turn(context, generation, tokens, offer):
    """Returns how many tokens the prefill computed."""
    prefill = context.add(tokens, offer, max_tokens=1)
    run(prefill.is_finished, context, generation)
    request = generation.add(tokens, context.answers[prefill.request_id], max_tokens=1)
    settle(context, generation)
    assert outcome(generation, request)[0] == DONE
    return context.computed[prefill.request_id]


@either_cache
def test_the_next_turns_prefill_computes_only_the_new_tokens(start, windows):
    context = start("kv_producer", windows=windows, tp=2, **KEEPS)
    generation = start("kv_consumer", windows=windows, **KEEPS)
    history, offer = first_turn(context, generation)
    # The answer's last token is new too, and a hybrid's prefill stops one short.
    assert next_turn(context, generation, history + prompt(30, seed=1), offer) == (31 if windows == FULL else 30)


@pytest.mark.parametrize(("windows", "computed"), [(FULL, 40), (HYBRID, 119)], ids=["full", "hybrid"])
def test_a_conversation_that_was_edited_takes_what_it_shares(start, windows, computed):
    context = start("kv_producer", windows=windows, prefixes=False, **KEEPS)
    generation = start("kv_consumer", windows=windows, **KEEPS)
    history, offer = first_turn(context, generation)
    assert next_turn(context, generation, history[:85] + prompt(35, seed=1), offer) == computed


def test_a_history_that_has_expired_is_computed_whatever_the_policy(start):
    context = start("kv_producer", prefixes=False, **KEEPS)
    generation = start("kv_consumer", lease_ms=200, decoder_kv_blocks_ttl=1, **KEEPS)
    history, offer = first_turn(context, generation)
    began = time.monotonic()
    settle(generation)
    assert time.monotonic() - began > 0.5
    assert next_turn(context, generation, [*history, 1, 2], offer) == len(history) + 2
    assert context.stats.data["failed_loads"] == generation.stats.data["expired_leases"] == 0


def test_another_salts_history_is_not_loaded(start):
    context, generation = pair(start, prefixes=False, **KEEPS)
    history, offer = first_turn(context, generation)
    prefill = context.add([*history, 1, 2], offer, max_tokens=1, cache_salt="another tenant")
    run(prefill.is_finished, context, generation)
    assert context.computed[prefill.request_id] == len(history) + 2


@pytest.mark.parametrize(("length", "answer"), [(240, 4), (20, 220)], ids=["a long prompt", "a long answer"])
def test_a_history_gives_way_to_a_request_that_needs_its_blocks(start, length, answer):
    context, generation = start("kv_producer"), start("kv_consumer", blocks=18, **KEEPS)
    first_turn(context, generation)
    assert generation.held_blocks == 7
    request = generation.add(prompt(length, seed=1), max_tokens=answer)
    settle(generation)
    assert (request.status, request.num_preemptions) == (DONE, 0)


def test_no_history_is_kept_by_default(start):
    context, generation = pair(start)
    assert first_turn(context, generation)[1] is None
    settle(generation)
