"""Mistakes that would give wrong bytes raise, and the programs next to them run. The Rust tests have every variant."""

import json
import pickle

import numpy as np
import pytest
from pair import MODEL, PATIENCE, Rank

import disagg


def offer(context, params, tokens=8):
    tx = context.transceiver.send(params, context.prefill(tokens))
    tx.send()
    tx.finish()
    return tx


def fetch(generation, params, tokens=8):
    received = generation.transceiver.receive(params, generation.cache.allocate(tokens)).wait(PATIENCE)
    assert generation.wrong_tokens(received.pages) == []


def test_an_id_is_offered_again_only_with_a_nonce_of_its_own():
    context, generation = Rank(), Rank()
    params = context.new_params()
    first = offer(context, params)
    fetch(generation, first.params)
    first.released().wait(PATIENCE)
    with pytest.raises(disagg.DuplicateError, match="offered before"):
        offer(context, params)

    assert params.with_nonce() != params.with_nonce() and params.with_nonce(5) == params.with_nonce(5)
    second = offer(context, params.with_nonce())
    with pytest.raises(disagg.MissingError):
        fetch(generation, first.params)
    fetch(generation, pickle.loads(pickle.dumps(second.params)))


def test_a_request_can_be_tied_to_its_prompt():
    context, generation = Rank(), Rank()
    params = context.new_params().generation_first()
    _tx = offer(context, params.with_prompt([1, 2, 3]))
    with pytest.raises(disagg.MismatchError, match="prompt hash"):
        fetch(generation, params.with_prompt([1, 2, 4]))
    fetch(generation, params.next_attempt().with_prompt(np.array([1, 2, 3])))
    with pytest.raises(disagg.InvalidError, match="at most"):
        params.with_prompt(range(2**32 - 1))


@pytest.mark.parametrize("request_id", [7, 2**53 - 1, 2**63 + 12345])
def test_an_answer_survives_a_hop_that_makes_doubles_of_its_numbers(request_id):
    context, generation = Rank(), Rank()
    tx = offer(context, context.transceiver.params().with_id(request_id))
    arrived = disagg.RequestParams(json.loads(tx.params.to_json(), parse_int=float))
    assert arrived == tx.params
    fetch(generation, arrived)


def test_a_page_that_is_in_use_is_not_granted():
    rank, other = Rank(), Rank()
    receive = rank.transceiver.receive
    first = receive(other.new_params(), disagg.Pages(8, [[3, 4]]))
    with pytest.raises(disagg.InvalidError, match=f"page 4 of layer group 0: it is granted to request {first.id}"):
        receive(other.new_params(), disagg.Pages(8, [[4, 5]]))
    with pytest.raises(disagg.InvalidError, match="another KvCacheManager"):
        receive(other.new_params(), other.cache.allocate(8))
    first.cancel()
    first.released().wait(PATIENCE)
    receive(other.new_params(), disagg.Pages(8, [[4, 5]])).cancel()


def test_views_may_interleave_but_not_share_a_byte():
    model = disagg.Model.attention(1, 2, 8, "fp32")
    pool = np.zeros((6, 4, 5, 8), np.float32)

    def register(keys, values):
        return disagg.KvCache(model, [disagg.BufferTensor(0, "key", keys), disagg.BufferTensor(0, "value", values)])

    register(pool[:, 0::2], pool[:, 1::2])
    with pytest.raises(disagg.InvalidError, match="layer 0 key and layer 0 value share bytes"):
        register(pool[:, :2, :3], pool[:, :2, 2:])


def test_a_rank_can_keep_a_layer_whole_under_context_parallelism():
    holding = disagg.Holding.of(MODEL, "cp2", 1).keep_whole([2])
    cache = disagg.KvCacheManager(MODEL, holding, capacity_tokens=64, block_tokens=4)
    blocks = cache.allocate(16).blocks
    held = [[block is not None for block in blocks[cache.group(layer, "key")]] for layer in (0, 2)]
    assert held == [[False, True, False, True], [True] * 4]


def test_block_ids_need_an_order_but_layers_do_not():
    for blocks in {0: 9, 1: 2}, {9, 2}:
        with pytest.raises(TypeError, match="sequence"):
            disagg.Pages(8, [blocks])
    assert disagg.Holding({1, 0}) == disagg.Holding(range(2))
