"""Senders and receivers on SGLang's real pools, called as its schedulers call them."""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ranks import on_ranks
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from disagg import MismatchError, Transceiver
from disagg._plugins.errors import UnsupportedError
from disagg._plugins.weights import Weights
from disagg.sglang._aux import AuxRows
from disagg.sglang._cache import Place, register
from disagg.sglang._manager import Manager
from disagg.sglang._rank import Rank
from disagg.sglang._receiver import Receiver
from disagg.sglang._sender import Sender

LAYERS, HEADS, SLOTS, ROOM = 4, 4, 256, 2**62 + 5
PROMPT = list(range(100, 170))
UNTOUCHED = 0xEE


def new_pool(kind, page, dtype, heads, layers, **keys):
    common = {"layer_num": len(layers), "start_layer": layers.start, "device": "cpu", "enable_memory_saver": False}
    if kind == "mla":
        return MLATokenToKVPool(SLOTS, page, dtype, 32, 8, **common)
    return MHATokenToKVPool(SLOTS, page, dtype, heads, 16, v_head_dim=8, **common, **keys)


class Server:
    """Its ranks go by pipeline stage, then attention-DP group, then tensor rank."""

    def __init__(self, kind="mha", page=16, dtype=torch.bfloat16, tp=1, dp=1, pp=1, scale=None, hidden=64):
        def start(group):
            stage, dp_rank, tp_rank = np.unravel_index(group.rank, (pp, dp, tp))
            layers = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
            heads = 1 if kind == "mla" else max(HEADS // tp, 1)
            pool = new_pool(kind, page, dtype, heads, layers)
            tensors = [pool.kv_buffer] if kind == "mla" else [pool.k_buffer, pool.v_buffer]
            rows = {
                (layer, role): tensor.view(torch.uint8)
                for role, of_role in enumerate(tensors)
                for layer, tensor in zip(layers, of_role, strict=True)
            }
            for tensor in rows.values():
                tensor.fill_(UNTOUCHED)
            attention = dict.fromkeys(layers, SimpleNamespace(k_scale_float=scale, v_scale_float=scale))
            cache = register(pool, Place(LAYERS, HEADS, (tp_rank, tp), dp_rank), attention, "model", {})
            metadata = MetadataBuffers(4, hidden, torch.float32, 16)
            manager = Manager.__new__(Manager)
            manager.prefill_info_table, manager.granted = {}, {}
            manager.rank = Rank(Transceiver(cache, group), True, page, AuxRows(metadata), None)
            first_head = 0 if kind == "mla" else tp_rank * HEADS // tp
            heads = slice(first_head, first_head + heads)
            return SimpleNamespace(manager=manager, rows=rows, heads=heads, metadata=metadata, dp_rank=dp_rank)

        self.page = page
        self.ranks = on_ranks(pp * dp * tp, start)
        self.address = self.ranks[0].manager.rank.transceiver.params().to_dict()["ctx_info_endpoint"]
        self.pages = 1 + np.random.default_rng(page + tp).permutation(SLOTS // page)[: -(-len(PROMPT) // page)]
        self.slots = (self.pages[:, None] * page + np.arange(page)).flatten()[: len(PROMPT)]

    def group(self, dp_rank):
        return [rank for rank in self.ranks if rank.dp_rank == dp_rank]

    def shutdown(self):
        for rank in self.ranks:
            rank.manager.rank.transceiver.shutdown()


@pytest.fixture
def start():
    with ExitStack() as servers:

        def start(**keys):
            server = Server(**keys)
            servers.callback(server.shutdown)
            return server

        yield start


def content(rank, place):
    """The bytes that a prefill gives this rank's heads of one layer's keys or values."""
    width = rank.rows[place].shape[-1]
    whole = np.random.default_rng(place).integers(0, 200, (len(PROMPT), HEADS, width), np.uint8)
    return torch.from_numpy(whole)[:, rank.heads]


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
        receiver.send_metadata(decode.pages[-(-cached // decode.page) :].astype(np.int32), 2, [], cached)
    return senders, receivers


def run_prefill(prefill, senders, chunks=((0, 32), (32, 64), (64, 70)), dp_rank=0):
    for rank, sender in zip(prefill.group(dp_rank), senders, strict=True):
        sender.init(len(prefill.pages), 1)
        rank.metadata.output_ids[1, 0] = 42
        rank.metadata.output_hidden_states[1] = 0.5
        for first, end in chunks:
            for place, rows in rank.rows.items():
                rows[prefill.slots[first:end]] = content(rank, place)[first:end]
            sender.send(prefill.pages[first // prefill.page : -(-end // prefill.page)], None, end - first)


@pytest.mark.parametrize(
    ("theirs", "ours", "cached"),
    [
        ({"page": 1}, {"page": 16}, 32),
        ({"page": 32}, {"page": 1}, 37),
        ({"page": 16}, {"page": 1}, 70),
        ({"tp": 8}, {"tp": 2}, 0),
        ({"pp": 2, "tp": 2}, {"tp": 4}, 0),
        ({"dp": 2, "tp": 2}, {"dp": 2}, 16),
        ({"kind": "mla", "tp": 4}, {"kind": "mla", "page": 1}, 0),
        ({"kind": "mla"}, {"kind": "mla", "tp": 2}, 16),
        ({"dtype": torch.float8_e4m3fn, "scale": 0.5}, {"dtype": torch.float8_e4m3fn, "scale": 0.5, "tp": 2}, 0),
    ],
    ids=str,
)
def test_every_byte_lands_in_its_slot_and_no_other_page_is_touched(start, theirs, ours, cached):
    prefill, decode = start(**theirs), start(**ours)
    last_group = theirs.get("dp", 1) - 1
    senders, receivers = open_both(prefill, decode, cached, last_group)
    until(KVPoll.WaitingForInput, senders)
    run_prefill(prefill, senders, dp_rank=last_group)
    until(KVPoll.Success, senders + receivers)
    for rank in decode.group(0):
        for place, rows in rank.rows.items():
            assert torch.equal(rows[decode.slots[cached:]], content(rank, place)[cached:])
            rows[: SLOTS + decode.page].unflatten(0, (-1, decode.page))[decode.pages[cached // decode.page :]] = (
                UNTOUCHED
            )
            assert (rows == UNTOUCHED).all()
        assert rank.metadata.output_ids[:, 0].tolist() == [0, 0, 42, 0]
        assert (rank.metadata.output_hidden_states[2] == 0.5).all()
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
    run_prefill(prefill, senders, chunks=[(0, 32)])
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
        ({"dtype": torch.float8_e4m3fn, "scale": 0.5}, {"dtype": torch.float8_e4m3fn}, "scale"),
        ({"dtype": torch.float16}, {}, "fp16"),
        ({"hidden": 16}, {}, "'output_hidden_states' has 64 bytes on the prefill, and 256 here"),
    ],
)
def test_servers_that_differ_fail_the_request_by_name(start, theirs, ours, reason):
    prefill, decode = start(**theirs), start(**ours)
    senders, receivers = open_both(prefill, decode)
    run_prefill(prefill, senders)
    until(KVPoll.Failed, receivers)
    with pytest.raises(KVTransferError, match=reason):
        receivers[0].failure_exception()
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
    run_prefill(prefill, [sender], chunks=[(0, 32)])
    threading.Timer(0.2, receiver.fail, [MismatchError("its decoder has failed")]).start()
    began = time.monotonic()
    sender.clear()
    # The lease is 30 s.
    assert time.monotonic() - began < 20
    assert prefill.ranks[0].manager.rank.transceiver.census()["pinned_pages"] == 0


def test_what_cannot_be_carried_is_refused_by_name():
    pool = new_pool("mha", 16, torch.bfloat16, HEADS, range(LAYERS), kv_cache_layout="hnd")
    with pytest.raises(UnsupportedError, match="the cache layout hnd"):
        register(pool, Place(LAYERS, HEADS), {}, "model", {})
    pool.__class__ = type("IndexedPool", (MHATokenToKVPool,), {})
    with pytest.raises(UnsupportedError, match="SGLang's IndexedPool"):
        register(pool, Place(LAYERS, HEADS), {}, "model", {})
    with pytest.raises(UnsupportedError, match="bytes of metadata"):
        AuxRows(MetadataBuffers(4, 1 << 14, torch.float32, 16))
