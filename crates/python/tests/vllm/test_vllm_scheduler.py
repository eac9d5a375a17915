"""The connector under vLLM's real scheduler, with real transceivers between the engines."""

import socket
from types import SimpleNamespace

import pytest
from engines import DONE, FAILED, FULL, HYBRID, WINDOW, attention, call_at_once, hand_over, outcome, prompt, run, settle

# isort: split
from vllm.v1.request import RequestStatus

from disagg import KvSlice

LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS
either_cache = pytest.mark.parametrize("windows", [FULL, HYBRID], ids=["full", "hybrid"])


def last_token(windows):
    """A stock router does not vouch for the first token, so a decoder that could not step back gets none."""
    return 0 if windows == FULL else 1


def tokens_asked(generation):
    """Counts, from now on, the tokens that the engine's scheduler tells its workers to load."""
    asked, side = [], generation.workers[0].worker
    load = side._load
    side._load = lambda order: (asked.append(len(order.tokens)), load(order))
    return asked


def test_an_offer_does_not_wait_for_the_steps_that_are_queued_behind_its_own(start, monkeypatch):
    context, generation = start("kv_producer"), start("kv_consumer")
    monkeypatch.setattr("disagg.vllm._streaming.queued_work", pytest.fail)
    monkeypatch.setattr("disagg.vllm._worker.queued_work", pytest.fail)
    slices = []
    monkeypatch.setattr("disagg.vllm._streaming.KvSlice", lambda **keys: slices.append(keys) or KvSlice(**keys))
    assert outcome(generation, hand_over(context, generation, prompt(40))) == (DONE, 0)
    assert [keys["ready"] for keys in slices] == [True]


@either_cache
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ({}, {}),
        ({"prefixes": False}, {"prefixes": False}),
        ({"tp": 3}, {"tp": 2}),
        ({"tp": 1}, {"tp": 12}),
        ({"tp": 2, "pp": 3}, {"pp": 2}),
        ({"block_size": 32, "layout": "BLHNC"}, {"block_size": 16, "layout": "LBNHC"}),
        ({"block_size": 16, "transports": "tcp"}, {"block_size": 64, "layout": "LBHNC", "transports": "tcp"}),
    ],
    ids=str,
)
def test_the_decoder_computes_at_most_the_last_token_of_each_prompt(start, windows, sender, receiver):
    context = start("kv_producer", windows=windows, **sender)
    generation = start("kv_consumer", windows=windows, **receiver)
    # With 48 tokens, the last one's window begins on the last token of a block.
    prompts = [prompt(length, seed=length) for length in (1, 2, 16, 17, 48, 49, 150)]
    requests = [generation.add(tokens, context.prefill(tokens)) for tokens in prompts]
    settle(context, generation)
    assert [outcome(generation, request) for request in requests] == [(DONE, 1)] + [(DONE, last_token(windows))] * 6


def test_a_hybrid_model_has_several_cache_groups(start):
    groups = start("kv_both", windows=HYBRID).scheduler.kv_cache_config.kv_cache_groups
    assert sorted(group.sliding_window_reach for group in groups) == [0, WINDOW - 1, WINDOW - 1]


def test_groups_may_differ_in_block_size_after_a_prefix_hit_too(start):
    keys = {"layers": [attention(None, block_size=32), attention(WINDOW, block_size=16)]}
    context, generation = start("kv_producer", **keys), start("kv_consumer", **keys)
    requests = [hand_over(context, generation, prompt(length)) for length in (65, 120)]
    assert [(request.status, generation.computed[request.request_id]) for request in requests] == [(DONE, 1)] * 2


def test_a_prefill_stops_at_its_first_token_whatever_the_router_asks(start):
    context, generation = start("kv_producer", windows=HYBRID), start("kv_consumer", windows=HYBRID)
    # Decoding would move the windows on, and free the blocks that are wanted.
    prefill = context.add(prompt(100), {"do_remote_decode": True}, max_tokens=50)
    run(prefill.is_finished, context)
    request = generation.add(prompt(100), context.answers[prefill.request_id])
    settle(context, generation)
    assert (request.status, prefill.num_output_tokens) == (DONE, 1)


def test_the_model_notices_a_wrong_byte(start):
    context, generation = start("kv_producer"), start("kv_consumer")
    params = context.prefill(prompt(40))
    next(iter(context.ranks[0].tensors.values()))[:, 5, 3, 7] *= -1
    generation.add(prompt(40), params)
    with pytest.raises(AssertionError, match="reads wrong bytes"):
        settle(context, generation)


def test_one_engine_can_send_and_receive(start):
    first, second = start("kv_both"), start("kv_both")
    there = second.add(prompt(70, seed=1), first.prefill(prompt(70, seed=1)))
    back = first.add(prompt(90, seed=2), second.prefill(prompt(90, seed=2)))
    settle(first, second)
    assert (second.computed[there.request_id], first.computed[back.request_id]) == (0, 0)


@either_cache
@pytest.mark.parametrize("length", [120, 66, 65])
def test_only_what_follows_a_prefix_hit_is_loaded(start, windows, length):
    context, generation = start("kv_producer", windows=windows, tp=2), start("kv_consumer", windows=windows, tp=3)
    hand_over(context, generation, prompt(65))
    asked = tokens_asked(generation)
    request = hand_over(context, generation, prompt(length))
    loaded = length - 64 - last_token(windows)
    assert (outcome(generation, request), asked) == ((DONE, last_token(windows)), [loaded] if loaded else [])


def test_a_block_that_the_window_cuts_through_serves_no_later_prompt(start):
    context, generation = start("kv_producer", windows=HYBRID), start("kv_consumer", windows=HYBRID)
    # Tokens 16 to 19 are out of its window and do not move, but a prompt that hits 48 tokens needs them.
    hand_over(context, generation, prompt(53))
    request = generation.add(prompt(48) + prompt(10, seed=1))
    settle(generation)
    assert request.status == DONE


def test_offered_blocks_stay_held_until_they_are_received(start):
    context, generation = start("kv_producer", blocks=20), start("kv_consumer")
    params = context.prefill(prompt(64))
    others = [context.add(prompt(200, seed=seed)) for seed in (1, 2)]
    run(lambda: all(other.is_finished() for other in others), context)
    assert context.held_blocks == context.stats.data["held_blocks"] == 4
    request = generation.add(prompt(64), params)
    settle(context, generation)
    assert request.status == DONE


def test_an_offer_that_nobody_claims_ends_with_its_lease(start, log):
    context = start("kv_producer", lease_ms=100, tp=2)
    context.prefill(prompt(65))
    settle(context)
    assert "lease" in log.text
    assert (context.stats.data["expired_leases"], context.stats.data["failed_offers"]) == (1, 0)


def test_a_request_that_queues_for_blocks_outlasts_the_lease(start):
    context, generation = start("kv_producer", lease_ms=1500), start("kv_consumer", blocks=18)
    running = generation.add(prompt(200, seed=1), max_tokens=50)
    run(lambda: running.num_output_tokens, generation)
    queued = generation.add(prompt(160), context.prefill(prompt(160)))
    generation.step()
    context.prefill(prompt(16, seed=2))
    assert (queued.status, context.held_blocks) == (RequestStatus.WAITING, 11)
    # The later offer, which nobody claims, shows when a lease has passed.
    run(lambda: context.held_blocks < 11, context)
    settle(context, generation)
    assert (queued.status, generation.computed[queued.request_id]) == (DONE, 0)


@either_cache
@pytest.mark.parametrize(
    "when", ["before scheduling", "while queued", "while loading", "once loaded", "while decoding"]
)
def test_an_abort_on_the_decoder_frees_both_sides(start, windows, when):
    context, generation = start("kv_producer", windows=windows, tp=3), start("kv_consumer", windows=windows, tp=2)
    request = generation.add(prompt(100), context.prefill(prompt(100)), max_tokens=100)
    match when:
        case "while queued":
            generation.scheduler.max_num_active_reqs = 0
            generation.step()
            assert request.status == RequestStatus.WAITING
        case "while loading":
            run(lambda: request.status == LOADING, generation)
        case "once loaded":
            run(lambda: request.status == LOADING, generation)
            generation.scheduler.max_num_active_reqs = 0
            run(lambda: generation.scheduler.finished_recving_kv_req_ids, context, generation)
        case "while decoding":
            run(lambda: request.num_output_tokens > 1, context, generation)
    generation.abort(request)
    settle(context, generation)
    assert request.status == RequestStatus.FINISHED_ABORTED


def test_a_request_that_the_decoders_server_rejects_frees_the_prefill(start):
    context, generation = start("kv_producer"), start("kv_consumer")
    # This is how vLLM's server tells the connector.
    generation.abort(generation.add([0], context.prefill(prompt(100))))
    assert context.held_blocks > 0
    settle(context, generation)


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_during_prefill_offers_nothing(start, steps):
    context = start("kv_producer")
    request = context.add(prompt(200), {"do_remote_decode": True}, max_tokens=1)
    for _ in range(steps):
        context.step()
    context.abort(request)
    assert context.held_blocks == 0
    settle(context)


@pytest.mark.parametrize("finished", [False, True])
def test_a_router_can_withdraw_its_prefill_and_no_other(start, finished):
    context, generation = start("kv_producer", tp=2), start("kv_consumer")
    kept, named = context.prefill(prompt(50, seed=1)), {"disagg": {"disagg_request_id": 7}}
    request = context.add(prompt(200), {"do_remote_decode": True} | named, max_tokens=1)
    run(request.is_finished if finished else lambda: request.num_computed_tokens, context)
    context.add([0], {"withdraw": True} | named, max_tokens=1)
    other = generation.add(prompt(50, seed=1), kept)
    settle(context, generation)
    assert other.status == DONE


class Unfenced:
    """A session whose peer has not said that it has stopped."""

    def __init__(self, session):
        self.session, self.fenced = session, False

    def __getattr__(self, name):
        return getattr(self.session, name)

    def status(self):
        status = self.session.status()
        return SimpleNamespace(error=status.error, released=status.released and self.fenced, bytes=0, path=None)


@pytest.mark.parametrize(
    ("policy", "aborted", "status"),
    [("fail", True, RequestStatus.FINISHED_ABORTED), ("fail", False, FAILED), ("recompute", False, DONE)],
)
def test_a_failed_load_ends_at_once_but_its_blocks_wait_for_every_workers_release(start, policy, aborted, status):
    context, generation = start("kv_producer"), start("kv_consumer", tp=2, policy=policy)
    # The prefill takes no step, so the load cannot end.
    _, request = call_at_once(context, generation, prompt(64))
    run(lambda: request.status == LOADING, generation)
    (granted,) = generation.scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    granted, loads = list(granted), generation.workers[1].worker._loads
    loads[request.request_id].session = session = Unfenced(loads[request.request_id].session)

    generation.abort(request) if aborted else context.shutdown()
    run(lambda: not generation.scheduler.requests, generation)
    assert (request.status, generation.held_blocks) == (status, 4)
    assert [block.ref_cnt for block in granted] == [1] * 4
    session.fenced = True
    settle(generation)


def test_a_failed_offers_blocks_wait_for_every_workers_release(start):
    context, generation = start("kv_producer", tp=2), start("kv_consumer")
    params, offers = context.prefill(prompt(64)), context.workers[1].worker._offers
    run(lambda: offers, context)
    (name,) = offers
    offers[name].session = session = Unfenced(offers[name].session)

    generation.abort(generation.add(prompt(64), params))
    run(lambda: session.session.status().released and not context.workers[0].worker._offers, context, generation)
    for _ in range(3):
        context.step()
    assert context.held_blocks == 4
    session.fenced = True
    settle(context, generation)


@either_cache
def test_a_preempted_request_is_recomputed_and_not_loaded_again(start, windows):
    context = start("kv_producer", windows=windows)
    generation = start("kv_consumer", windows=windows, blocks=20 if windows == FULL else 42)
    prompts, asked = [prompt(60, seed=seed) for seed in range(3)], tokens_asked(generation)
    requests = [generation.add(tokens, context.prefill(tokens), max_tokens=150) for tokens in prompts]
    settle(context, generation)
    assert any(request.num_preemptions for request in requests)
    assert ([request.status for request in requests], asked) == ([DONE] * 3, [60 - last_token(windows)] * 3)


@either_cache
def test_a_preempted_prefill_offers_the_blocks_that_it_ends_with(start, windows):
    context, generation = start("kv_producer", windows=windows), start("kv_consumer", windows=windows)
    prefill = context.add(prompt(200), {"do_remote_decode": True}, max_tokens=1)
    context.step()
    assert context.scheduler.reset_prefix_cache(reset_running_requests=True)
    run(prefill.is_finished, context)
    request = generation.add(prompt(200), context.answers[prefill.request_id])
    settle(context, generation)
    assert (prefill.num_preemptions, outcome(generation, request)) == (1, (DONE, last_token(windows)))


@either_cache
@pytest.mark.parametrize(("policy", "status", "computed"), [("fail", FAILED, 0), ("recompute", DONE, 100)])
@pytest.mark.parametrize("fault", ["one sender dies", "another prompt", "another salt", "a longer prompt"])
def test_a_failed_load_follows_the_policy(start, log, windows, policy, status, computed, fault):
    context = start("kv_producer", windows=windows, tp=2)
    generation = start("kv_consumer", windows=windows, tp=2, policy=policy)
    prefilled = {"another prompt": prompt(100, seed=1), "a longer prompt": prompt(101)}.get(fault, prompt(100))
    request = generation.add(prompt(100), context.prefill(prefilled), cache_salt=fault if "salt" in fault else None)
    if fault == "one sender dies":
        context.workers[1].worker.transceiver.shutdown()
    settle(context, generation)
    assert (request.status, generation.computed[request.request_id]) == (status, computed)
    assert "was not loaded" in log.text
    assert ("the request's tag is" in log.text) == (fault != "one sender dies")
    assert generation.stats.data["failed_loads"] == 1


def test_a_repeated_call_is_computed_by_the_decoder(start):
    context, generation = start("kv_producer"), start("kv_consumer", tp=2)
    params = context.prefill(prompt(100))
    requests = [generation.add(prompt(100), params, cache_salt=salt) for salt in (None, "no prefix hit")]
    settle(context, generation)
    assert [outcome(generation, request) for request in requests] == [(DONE, 0), (DONE, 100)]


def test_a_request_that_scores_its_prompt_computes_it_and_frees_the_prefill(start):
    context, generation = start("kv_producer"), start("kv_consumer")
    request = hand_over(context, generation, prompt(100), prompt_logprobs=1)
    assert (request.status, generation.computed[request.request_id]) == (DONE, 100)


def test_bad_parameters_fail_only_their_own_request(start, log):
    context, generation = start("kv_producer"), start("kv_consumer", allowed_endpoints=["127.0.0.1"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        named = {"disagg_request_id": 1}
        for keys, complaint in [
            (None, "must be an object"),
            ([1], "must be an object"),
            ({}, "disagg_request_id"),
            (named, "ctx_info_endpoint"),
            ({"disagg_request_id": -1}, "must be a whole number"),
            ({"version": 99}, "version 99"),
            ({"tag": b"bytes"}, "bad kv_transfer_params"),
            ({"tag": "x" * (2 << 20)}, "1 MiB"),
            (named | {"ctx_info_endpoint": "no port"}, "not host:port"),
            (named | {"ctx_info_endpoint": f"127.0.0.2:{deaf.getsockname()[1]}"}, "allowed_endpoints"),
            (named | {"ctx_info_endpoint": f"127.0.0.1:{deaf.getsockname()[1]}"}, "was not loaded"),
        ]:
            log.clear()
            tokens = prompt(40, seed=len(generation.answers) + 1)
            bad = generation.add(prompt(40), {"do_remote_prefill": True, "disagg": keys})
            good = hand_over(context, generation, tokens)
            assert (bad.status, good.status) == (FAILED, DONE)
            assert complaint in log.text
            assert "bad kv_transfer_params" in log.text or "was not loaded" in log.text


@pytest.mark.parametrize(
    ("role", "params", "complaint"),
    [
        ("kv_producer", {"do_remote_decode": True, "disagg": 5}, "must be an object"),
        ("kv_producer", {"withdraw": True, "disagg": {}}, "disagg_request_id"),
        ("kv_consumer", "text", "must be an object"),
        ("kv_producer", {"do_remote_prefill": True}, "ask nothing of a kv_producer"),
        ("kv_consumer", {"do_remote_decode": True}, "ask nothing of a kv_consumer"),
    ],
)
def test_a_request_that_asks_for_no_load_is_served_whole_whatever_its_parameters(start, log, role, params, complaint):
    engine = start(role)
    request = engine.add(prompt(40), params)
    settle(engine)
    assert (engine.computed[request.request_id], engine.answers[request.request_id]) == (40, None)
    assert complaint in log.text
