"""Senders and receivers on SGLang's real pools, called as its schedulers call them."""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from processes import wait_for
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_context
from sglang_pools import LAYERS, PROMPT, UNTOUCHED, WINDOW_TAIL, Pools, Server, Shape

from disagg import MismatchError
from disagg._plugins.errors import UnsupportedError
from disagg._plugins.weights import Weights
from disagg.sglang import _options, _release, _samples
from disagg.sglang._aux import AuxRows
from disagg.sglang._cache import Cache
from disagg.sglang._receiver import Receiver
from disagg.sglang._sender import Sender

ROOM = 2**62 + 5
# The window begins in the second.
CHUNKS = range(64), range(64, 128), range(128, len(PROMPT))
FP8 = torch.float8_e4m3fn


@pytest.fixture
def start():
    with ExitStack() as servers:

        def start(device="cpu", **keys):
            server = Server(Shape(**keys), device)
            servers.callback(server.shutdown)
            return server

        yield start


def until(state, transfers):
    """SGLang goes by the least of its ranks' polls."""
    deadline = time.monotonic() + 30
    while (least := min(transfer.poll() for transfer in transfers)) != state:
        assert least != KVPoll.Failed, [transfer.error for transfer in transfers]
        assert time.monotonic() < deadline, least
        time.sleep(0.001)


def open_both(prefill, decode, cached=0, dp_rank=0):
    senders = [Sender(rank.manager, ROOM) for rank in prefill.group(dp_rank)]
    receivers = [Receiver(rank.manager, prefill.address, ROOM) for rank in decode.group(0)]
    for transfer in senders + receivers:
        transfer.open(PROMPT)
    for receiver in receivers:
        assert receiver.kv_mgr.try_ensure_parallel_info(prefill.address)
        receiver.init(0)
        receiver.send_metadata(decode.pages[cached // decode.shape.page :], 2, decode.state_ids(cached), cached)
    return senders, receivers


def run_prefill(prefill, senders, chunks=CHUNKS, dp_rank=0):
    page = prefill.shape.page
    for rank, sender in zip(prefill.group(dp_rank), senders, strict=True):
        sender.init(len(prefill.pages), 1)
        rank.metadata.output_ids[1, 0] = 42
        rank.metadata.output_top_logprobs_val[1] = -0.5
        rank.metadata.output_hidden_states[1] = 0.5
        for chunk in chunks:
            for rows in rank.rows:
                prefill.write(rows, rows.memory, chunk)
            if rank.rows[0].memory.is_cuda:
                sender._next_send_wait_event = torch.cuda.current_stream().record_event()
            state_ids = prefill.state_ids() if chunk.stop == len(PROMPT) else None
            sender.send(prefill.pages[chunk.start // page : -(-chunk.stop // page)], state_ids, len(chunk))


@pytest.mark.parametrize(
    ("theirs", "ours", "cached"),
    [
        ({"page": 1}, {"page": 16}, 32),
        ({"page": 32}, {"page": 1}, 37),
        ({"page": 16}, {"page": 1}, 150),
        ({"tp": 8}, {"tp": 2}, 0),
        ({"pp": 2, "tp": 2}, {"tp": 4}, 0),
        ({"tp": 2}, {"pp": 2}, 0),
        ({"dp": 2, "tp": 2}, {"dp": 2}, 16),
        ({"dtype": FP8, "scale": 0.5}, {"dtype": FP8, "scale": 0.5, "tp": 2}, 0),
        ({"top_logprobs": 100_000}, {"top_logprobs": 100_000}, 0),
        ({"kind": "mla", "tp": 4}, {"kind": "mla", "page": 1}, 0),
        ({"kind": "mla"}, {"kind": "mla", "tp": 2}, 16),
        ({"kind": "window", "page": 1}, {"kind": "window", "page": 32, "tp": 4}, 64),
        ({"kind": "window", "page": 64, "pp": 2}, {"kind": "window", "page": 1}, 120),
        ({"kind": "mamba2", "tp": 4}, {"kind": "mamba2", "tp": 2, "page": 1}, 64),
        ({"kind": "mamba2", "groups": 1, "pp": 2}, {"kind": "mamba2", "groups": 1, "tp": 2}, 0),
        ({"kind": "delta_net", "tp": 2}, {"kind": "delta_net"}, 0),
        ({"kind": "kda"}, {"kind": "kda", "tp": 4}, 0),
        ({"kind": "unknown_state", "tp": 2}, {"kind": "unknown_state", "tp": 2}, 0),
        ({"kind": "sparse", "page": 64, "pp": 2}, {"kind": "sparse", "page": 64, "tp": 2}, 64),
        ({"kind": "sparse", "page": 64, "dtype": FP8, "tp": 2}, {"kind": "sparse", "page": 64, "dtype": FP8}, 0),
        ({"has_draft": True, "pp": 2}, {"has_draft": True, "tp": 4, "page": 1}, 16),
        ({"kind": "delta_net", "has_draft": True}, {"kind": "delta_net", "has_draft": True, "tp": 2}, 0),
        ({"has_draft": True}, {}, 0),
        ({}, {"has_draft": True}, 0),
    ],
    ids=str,
)
def test_every_byte_lands_in_its_slot_and_no_other_is_touched(start, device, theirs, ours, cached):
    prefill, decode = start(device, **theirs), start(device, **ours)
    last_group = prefill.shape.dp - 1
    senders, receivers = open_both(prefill, decode, cached, last_group)
    until(KVPoll.WaitingForInput, senders)
    run_prefill(prefill, senders, dp_rank=last_group)
    until(KVPoll.Success, senders + receivers)
    end = len(PROMPT)
    moved = {
        "all": range(cached, end),
        "window": range(max(cached, end - WINDOW_TAIL), end),
        "state": range(end),
        "draft": range(cached, end) if prefill.shape.has_draft else range(0),
    }
    hidden_state = 0.5 if prefill.shape.has_draft == decode.shape.has_draft else 0
    for rank in decode.group(0):
        for rows in rank.rows:
            expected = torch.full_like(rows.memory, UNTOUCHED)
            decode.write(rows, expected, moved[rows.keeps])
            assert torch.equal(rows.memory, expected), rows.keeps
        assert rank.metadata.output_ids[:, 0].tolist() == [0, 0, 42, 0]
        assert (rank.metadata.output_top_logprobs_val[2] == -0.5).all()
        assert (rank.metadata.output_hidden_states[2] == hidden_state).all()
    for transfer in senders + receivers:
        transfer.clear()
    assert not any(rank.manager.granted for rank in decode.ranks)


def test_a_prefill_waits_until_the_decoder_has_pages(start):
    prefill, decode = start(), start()
    sender, receiver = Sender(prefill.ranks[0].manager, ROOM), Receiver(decode.ranks[0].manager, prefill.address, ROOM)
    sender.open(PROMPT)
    receiver.open(PROMPT)
    assert receiver.poll() == KVPoll.Bootstrapping
    receiver.kv_mgr.try_ensure_parallel_info(prefill.address)
    receiver.init(0)
    time.sleep(0.2)
    assert (sender.poll(), receiver.poll()) == (KVPoll.Bootstrapping, KVPoll.WaitingForInput)
    receiver.send_metadata(decode.pages, 0, [], 0)
    until(KVPoll.WaitingForInput, [sender])


def test_after_one_ranks_abort_every_rank_fails_and_is_released(start):
    prefill, decode = start(tp=2), start(tp=2)
    senders, receivers = open_both(prefill, decode)
    until(KVPoll.WaitingForInput, senders)
    run_prefill(prefill, senders, chunks=CHUNKS[:1])
    assert not any(receiver.kv_mgr.is_abort_release_safe(ROOM, 0) for receiver in receivers)
    receivers[0].abort()
    for side in receivers, senders:
        until(KVPoll.Failed, side)
        for transfer in side:
            with pytest.raises(KVTransferError):
                transfer.failure_exception()
    deadline = time.monotonic() + 30
    while not all(receiver.kv_mgr.is_abort_release_safe(ROOM, 0) for receiver in receivers):
        assert time.monotonic() < deadline
    for rank in prefill.ranks + decode.ranks:
        assert rank.manager.rank.transceiver.census()["pinned_pages"] == 0


@pytest.mark.parametrize(
    ("theirs", "ours", "reason"),
    [
        ({"dtype": FP8, "scale": 0.5}, {"dtype": FP8}, "scale"),
        ({"kind": "unknown_state"}, {"kind": "unknown_state", "tp": 2}, "tp[12]"),
        ({"dtype": torch.float16}, {}, "fp16"),
        ({"top_logprobs": 16}, {}, "'output_top_logprobs_idx' has 64 bytes on the prefill, and 512 here"),
    ],
)
def test_servers_that_differ_fail_the_request_by_name(start, theirs, ours, reason):
    prefill, decode = start(**theirs), start(**ours)
    senders, receivers = open_both(prefill, decode)
    run_prefill(prefill, senders)
    until(KVPoll.Failed, receivers)
    with pytest.raises(KVTransferError, match=reason):
        next(receiver for receiver in receivers if receiver.error).failure_exception()
    assert not decode.ranks[0].metadata.output_ids.any()


@pytest.mark.parametrize(
    ("room", "prompt", "reason"), [(None, PROMPT, "bootstrap_room"), (ROOM, [1, -1], "id"), (ROOM, [2**32], "id")]
)
def test_a_bad_room_or_token_fails_its_request_and_raises_nothing(start, room, prompt, reason):
    server = start()
    manager = server.ranks[0].manager
    sender, receiver = Sender(manager, room), Receiver(manager, server.address, room)
    sender.open(prompt)
    receiver.open(prompt)
    manager.try_ensure_parallel_info(server.address)
    receiver.init(0)
    for transfer in sender, receiver:
        assert transfer.poll() == KVPoll.Failed
        with pytest.raises(KVTransferError, match=reason):
            transfer.failure_exception()


@pytest.mark.parametrize("updated", [0, 1], ids=["prefill", "decoder"])
def test_a_request_that_is_open_during_a_weight_update_fails(start, updated):
    servers = start(), start()
    weights = Weights(torch.nn.Linear(2, 2), (), "vouch for them")
    manager = servers[updated].ranks[0].manager
    manager.rank = replace(manager.rank, weights=weights)
    senders, receivers = open_both(*servers)
    weights.note_reload()
    run_prefill(servers[0], senders)
    until(KVPoll.Failed, receivers)
    assert "weights have changed" in str(receivers[0].error)


def test_a_stage_that_is_cleared_while_it_sends_keeps_nothing_for_a_retry(start):
    prefill, decode = start(), start()
    (sender,), (receiver,) = open_both(prefill, decode)
    until(KVPoll.WaitingForInput, [sender])
    run_prefill(prefill, [sender], chunks=CHUNKS[:1])
    threading.Timer(0.2, receiver.fail, [MismatchError("its decoder has failed")]).start()
    began = time.monotonic()
    sender.clear()
    # The lease is 30 s.
    assert time.monotonic() - began < 20
    assert prefill.ranks[0].manager.rank.transceiver.census()["pinned_pages"] == 0


def test_a_decoders_stage_reports_a_failure_only_once_its_pages_are_released(start, monkeypatch):
    prefill, decode = start(), start()
    senders, (receiver,) = open_both(prefill, decode)
    until(KVPoll.WaitingForInput, senders)
    entry = SimpleNamespace(req=SimpleNamespace(rid="ours"), kv_receiver=receiver)
    queue = SimpleNamespace(queue=SimpleNamespace(items=lambda: [entry]), gloo_group=None)
    # An earlier stage has failed it, and this stage's other rank is still exposed.
    scheduler = SimpleNamespace(_pp_pd_get_decode_transferred_ids=lambda: {"ours": True, "another": False})
    other_rank = SimpleNamespace(is_released=False)
    monkeypatch.setattr(_release, "all_reduce_flags", lambda flags, *_: [f and other_rank.is_released for f in flags])
    _release.wait_for_release(scheduler, queue)
    assert scheduler._pp_pd_get_decode_transferred_ids() == {"another": False}
    assert receiver.poll() == KVPoll.Failed
    other_rank.is_released = True
    wait_for(lambda: scheduler._pp_pd_get_decode_transferred_ids().get("ours"), "the failure", 30)
    assert receiver.kv_mgr.is_abort_release_safe(ROOM, 0)


def test_samples_get_rooms_of_their_own_in_their_prompts_group():
    rooms = list(islice(_samples._rooms_after(ROOM), 100))
    assert len({ROOM, *rooms}) == 101 and all(0 < room < 2**63 for room in rooms)
    assert all(room % groups == ROOM % groups for room in rooms for groups in (2, 3, 8, 64, 72))


def test_what_cannot_be_carried_is_refused_by_name():
    def check(source, reason):
        with pytest.raises(UnsupportedError, match=reason):
            Cache(source, None, "model", {})

    source = Pools(Shape(), "cpu", range(LAYERS), 0).source(0)
    source.kv_args.state_data_ptrs.append([4096])
    check(source, "1 of the tensors that SGLang moves")
    source.runner.token_to_kv_pool.kv_cache_layout = "vectorized_5d"
    check(source, "the cache layout vectorized_5d")
    source.runner.token_to_kv_pool.__class__ = type("IndexedPool", (MHATokenToKVPool,), {})
    check(source, "SGLang's IndexedPool")
    source.kv_args.state_types.append(StateType.DRAFT_RING)
    check(source, "the state `draft_ring`")
    decoder = {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True}
    with get_context().override_server_args(**decoder):
        _options.check_window(page_tokens=16)
        with pytest.raises(UnsupportedError, match="pages of one token"):
            _options.check_window(page_tokens=1)
    with pytest.raises(UnsupportedError, match="bytes of metadata"):
        AuxRows(MetadataBuffers(4, 1 << 18, torch.float32, 16))
