"""No number makes Rust panic, which Python could not catch as an `Exception`."""

import itertools
from contextlib import suppress

import pytest
from pair import MODEL, Rank, free_address

import disagg

NUMBERS = [-1, 0, 1, 5, 2**31, 2**32 - 1, 2**64 - 1]


def manager(model=MODEL, holding=None, **keys):
    return disagg.KvCacheManager(model, holding, **{"capacity_tokens": 8} | keys)


def one(**keys):
    return disagg.Model(1, [disagg.Buffer(**{"layer": 0, "role": "key", "dtype": "fp32", "values": 8} | keys)])


def offer(rank, pages=None):
    return rank.transceiver.send(rank.new_params(), pages or rank.cache.allocate(8))


def ask(rank, grant):
    return rank.transceiver.receive(rank.new_params(), grant)


CALLS = {
    "attention": lambda _, a, b: manager(disagg.Model.attention(a, b, b, "nvfp4")),
    "buffer": lambda _, a, b: manager(one(values=a, heads=b)),
    "layer": lambda _, a, b: disagg.Model(a, [disagg.Buffer(b, "key", "fp32", 8)]).bytes_per_token,
    "window": lambda _, a, b: manager(one(window=a, sinks=b)).allocate(8),
    "heads": lambda _, a, b: manager(holding=disagg.Holding([0], heads=(a, b))).allocate(8),
    "blocks": lambda _, a, b: manager(holding=disagg.Holding([0], blocks=(a, b))).allocate(8),
    "held layers": lambda _, a, b: manager(holding=disagg.Holding([a], dp_rank=b)),
    "topology": lambda _, a, b: disagg.Holding.of(MODEL, f"tp{a}pp{a}", b),
    "block size": lambda _, a, b: manager(block_tokens=a, max_requests=b).allocate(8),
    "advance": lambda rank, a, b: rank.cache.advance(rank.cache.allocate(8), a, b),
    "advance plain": lambda rank, a, b: rank.cache.advance(disagg.Pages(a, [[b]]), 1, 8),
    "prefix": lambda rank, a, b: rank.cache.allocate_after(rank.cache.allocate(8), a, b),
    "prefix plain": lambda rank, a, b: rank.cache.allocate_after(disagg.Pages(a, [[b]]), 4, 8),
    "send": lambda rank, a, b: offer(rank, disagg.Pages(a, [[b]])).send(),
    "slice": lambda rank, a, b: offer(rank).send(disagg.KvSlice(tokens=range(a, b), layers=range(a, b))),
    "receive": lambda rank, a, b: ask(rank, disagg.Pages(a, [[b]])),
    "grant": lambda rank, a, b: ask(rank, disagg.Grant(rank.cache.allocate(8), prompt_tokens=a, cached_tokens=b)),
    "attempt": lambda _, a, b: disagg.RequestParams({"attempt": a}).next_attempt().with_id(b),
    "deadlines": lambda _, a, b: offer(Rank(lease_ms=a, shutdown_timeout_ms=b)).cancel(),
    "group": lambda _, a, b: disagg.TcpGroup(free_address(), a, b, disagg.Settings(group_timeout_ms=1)),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_numbers_work_or_are_refused(call):
    rank = Rank()
    for numbers in itertools.product(NUMBERS, repeat=2):
        with suppress(disagg.Error, OverflowError):
            CALLS[call](rank, *numbers)


HUGE = {
    "layers": lambda _, many: disagg.Holding(many),
    "buffers": lambda _, many: disagg.Model(1, many),
    "tensors": lambda _, many: disagg.KvCache(MODEL, many),
    "blocks": lambda _, many: disagg.Pages(4, [many]),
    "block lists": lambda _, many: disagg.Pages(4, many),
    "first tokens": lambda _, many: disagg.Aux(many),
    "draft tokens": lambda _, many: disagg.Aux(draft_tokens=many),
    "prompt": lambda rank, many: rank.new_params().with_prompt(many),
    "requests": lambda rank, many: disagg.KvCacheTransceiver(rank.transceiver).prepare_context_requests(many),
}


@pytest.mark.parametrize("call", HUGE)
def test_a_huge_range_is_refused(call):
    for length in 2**32 - 1, 2**62:
        with pytest.raises(disagg.InvalidError, match="at most"):
            HUGE[call](Rank(), range(length))


def test_endless_items_are_refused_and_the_most_that_are_allowed_are_not():
    for endless in lambda: disagg.Holding(itertools.repeat(0)), lambda: disagg.Pages(4, [range(2**22)] * 1000):
        with pytest.raises(disagg.InvalidError, match="at most"):
            endless()
    assert disagg.Holding(range(2**16)).heads(MODEL.buffers[0]) == range(2)
    assert disagg.Pages(4, [range(2**22)] * 2).tokens == 4
