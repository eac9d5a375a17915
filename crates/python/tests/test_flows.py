"""One prefill for several decoders, and a decoder's cache for the next prefill."""

import pytest
from pair import PATIENCE, Rank

import disagg


def offered(tx):
    tx.send()
    tx.finish(disagg.Aux([7, 8]))
    return tx


def test_one_decoders_refusal_leaves_the_request_to_the_others():
    prefill, declining, *decoders = (Rank(block_tokens=size) for size in (4, 4, 6, 16))
    tx = offered(prefill.transceiver.send(prefill.new_params().for_receivers(3), prefill.prefill(21)))
    declining.transceiver.decline(tx.params)
    for decoder in decoders:
        pages = decoder.cache.allocate(21)
        assert decoder.transceiver.receive(tx.params, pages).wait(PATIENCE).aux.first_tokens == [7, 8]
        assert decoder.wrong_tokens(pages) == []
    tx.wait(PATIENCE)
    receivers = tx.status().receivers
    assert sorted(receiver.state for receiver in receivers) == ["declined", "received", "received"]
    assert len({receiver.endpoint for receiver in receivers}) == 3


def test_a_prefill_takes_the_part_of_a_history_that_its_prompt_begins_with():
    decoder, prefill = Rank(), Rank(block_tokens=8)
    history = list(range(100, 200))
    prompt = history[:70] + [1] * 50
    tx = offered(decoder.transceiver.send_history(decoder.new_params(), decoder.prefill(100), history))
    params = disagg.RequestParams.from_json(tx.params.to_json())
    assert params.history_tokens == 100
    reusable = prefill.transceiver.reusable_tokens(params, prompt)
    assert 8 < reusable <= 70

    pages = prefill.cache.allocate(len(prompt))
    grant = disagg.Grant(pages, prompt_tokens=reusable, cached_tokens=8)
    prefill.transceiver.receive(params.with_prompt(prompt[:reusable]), grant).wait(PATIENCE)
    assert prefill.wrong_tokens(pages) == [*range(8), *range(reusable, len(prompt))]
    tx.wait(PATIENCE)
    assert [(one.prompt_tokens, one.cached_tokens) for one in tx.status().receivers] == [(reusable, 8)]


def test_a_history_is_refused_to_a_prompt_that_begins_otherwise():
    decoder, prefill = Rank(), Rank()
    tx = offered(decoder.transceiver.send_history(decoder.new_params(), decoder.prefill(20), range(20)))
    prompt = [0, 9, *range(2, 20)]
    assert prefill.transceiver.reusable_tokens(tx.params, prompt) <= 1
    with pytest.raises(disagg.Error, match="does not begin with"):
        prefill.transceiver.receive(tx.params.with_prompt(prompt), prefill.cache.allocate(20)).wait(PATIENCE)
