import asyncio
import gc
import json
import os
import pickle

import pytest
from pair import PATIENCE, Rank

import disagg


@pytest.fixture(params=["local", "tcp"])
def ranks(request):
    options = {"transports": [request.param], "capacity_tokens": 8192}
    context, generation = Rank(**options), Rank(block_tokens=6, **options)
    yield context, generation
    assert not any(value for rank in (context, generation) for value in rank.transceiver.shutdown().values())


def test_slices_and_the_aux_arrive_and_the_pages_return(ranks):
    context, generation = ranks
    aux = disagg.Aux([7], draft_tokens=[8, 9], prompt_tokens=30, cached_tokens=4, user=b"\0mine")
    tx = context.transceiver.send(context.new_params(), context.prefill(30))
    rx = generation.transceiver.claim(disagg.RequestParams.from_json(tx.params.to_json()))
    tx.send(disagg.KvSlice(tokens=range(11)))
    rx.grant(generation.cache.allocate(30))
    tx.ready().wait(PATIENCE)
    tx.send(disagg.KvSlice(tokens=range(11, 30), layers=0))
    tx.send(disagg.KvSlice(tokens=range(11, 30), layers=range(1, 3), last=True))
    tx.finish(aux).wait(PATIENCE)

    received = rx.wait(PATIENCE)
    assert received.aux == aux and generation.wrong_tokens(received.pages) == []
    status = rx.status()
    assert (status.state, status.error, status.bytes) == ("fully_transferred", None, 30 * 3 * 2 * 2 * 8 * 4)
    tx.released().wait(PATIENCE)
    rx.released().wait(PATIENCE)
    del tx, rx, received
    assert all(rank.cache.free_pages == rank.cache.total_pages for rank in ranks)


def test_a_priority_survives_json_and_its_request_is_transferred(ranks):
    context, generation = ranks
    plain = context.new_params()
    urgent = plain.with_priority(3)
    assert urgent != plain and urgent.to_dict()["transfer_priority"] == 3
    assert disagg.RequestParams.from_json(urgent.to_json()) == urgent

    tx = context.transceiver.send(urgent, context.prefill(30))
    tx.send()
    tx.finish()
    answer = disagg.RequestParams.from_json(tx.params.to_json())
    rx = generation.transceiver.receive(answer, generation.cache.allocate(30))
    assert generation.wrong_tokens(rx.wait(PATIENCE).pages) == []
    assert rx.params.to_dict()["transfer_priority"] == 3
    tx.released().wait(PATIENCE)
    rx.released().wait(PATIENCE)


def test_a_cached_prefix_is_left_alone(ranks):
    context, generation = ranks
    tx = context.transceiver.send(context.new_params(), context.prefill(30))
    tx.send()
    tx.finish()
    grant = disagg.Grant(generation.cache.allocate(30), cached_tokens=14)
    assert generation.wrong_tokens(generation.transceiver.receive(tx.params, grant).wait(PATIENCE).pages) == [
        *range(12)
    ]


def test_a_thousand_tasks_await_on_one_descriptor(ranks):
    context, generation = ranks

    async def serve(params, go):
        tx = context.transceiver.send(params, context.prefill(2))
        await tx.ready()
        await go.wait()
        tx.send()
        await tx.finish(disagg.Aux([params.id]))
        await tx

    async def fetch(params):
        received = await generation.transceiver.receive(params, generation.cache.allocate(2))
        return received.aux.first_tokens == [params.id] and generation.wrong_tokens(received.pages) == []

    async def main():
        await generation.transceiver.connect(context.transceiver.params())
        before, go = len(os.listdir("/proc/self/fd")), asyncio.Event()
        requests = [context.new_params().generation_first() for _ in range(1000)]
        served = asyncio.gather(*(serve(params, go) for params in requests))
        fetched = asyncio.gather(*map(fetch, requests))
        await asyncio.sleep(0)
        assert generation.transceiver.census()["receiving"] == 1000
        assert len(os.listdir("/proc/self/fd")) <= before + 1
        go.set()
        await served
        return await fetched

    assert all(asyncio.run(asyncio.wait_for(main(), PATIENCE)))


def test_giving_up_a_wait_leaves_the_session_and_dropping_it_cancels(ranks):
    context, generation = ranks
    tx = context.transceiver.send(context.new_params(), context.prefill(4))
    rx = generation.transceiver.receive(tx.params, generation.cache.allocate(4))
    with pytest.raises(TimeoutError, match="still waiting"):
        rx.wait(0)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(rx.received(), 0.01))
    tx.ready().wait(PATIENCE)
    assert rx.status().error is None

    del rx
    gc.collect()
    with pytest.raises(disagg.CancelledError) as raised:
        tx.wait(PATIENCE)
    assert (raised.value.kind, raised.value.remedy, tx.status().state) == ("cancelled", "give_up", "cancelled")


def test_a_wait_that_runs_out_is_not_taken_for_a_request_that_has():
    context = Rank()
    tx = context.transceiver.send(context.new_params(), context.prefill(4))
    with pytest.raises(TimeoutError) as waiting:
        tx.wait(0)
    tx.abort(disagg.TimeoutError("too late"))
    with pytest.raises(disagg.TimeoutError, match="too late") as ended:
        tx.wait(PATIENCE)
    assert not isinstance(waiting.value, disagg.Error) and not isinstance(ended.value, TimeoutError)
    assert type(pickle.loads(pickle.dumps(ended.value))) is disagg.TimeoutError


def test_an_aborted_attempt_can_be_retried_and_a_declined_request_is_released(ranks):
    context, generation = ranks
    tx = context.transceiver.send(context.new_params(), context.prefill(9))
    rx = generation.transceiver.receive(tx.params, generation.cache.allocate(9))
    tx.ready().wait(PATIENCE)
    rx.abort(disagg.ExhaustedError("preempted"))
    with pytest.raises(disagg.ExhaustedError, match="preempted"):
        tx.wait(PATIENCE)
    rx.released().wait(PATIENCE)
    tx.send()
    tx.finish()
    again = generation.transceiver.receive(tx.params.next_attempt(), generation.cache.allocate(9))
    assert generation.wrong_tokens(again.wait(PATIENCE).pages) == []

    unwanted = context.transceiver.send(context.new_params(), context.prefill(9))
    generation.transceiver.decline(unwanted.params)
    unwanted.released().wait(PATIENCE)
    context.transceiver.drain().wait(PATIENCE)
    with pytest.raises(disagg.ShutdownError):
        context.transceiver.send(context.new_params(), context.prefill(1))


@pytest.mark.parametrize(("encryption", "encrypted"), [("auto", False), ("always", True), ("off", False)])
def test_tcp_is_encrypted_on_loopback_only_if_one_end_asks(encryption, encrypted):
    context = Rank(transports=["tcp"], max_mbit_per_s=1000)
    generation = Rank(transports=["tcp"], encryption=encryption)
    tx = context.transceiver.send(context.new_params(), context.prefill(50))
    tx.send()
    tx.finish()
    pages = generation.cache.allocate(50)
    generation.transceiver.receive(tx.params, pages).wait(PATIENCE)
    assert generation.wrong_tokens(pages) == []
    snapshot = context.transceiver.snapshot()
    assert snapshot["peers"][0]["link"]["encrypted"] == encrypted and snapshot["wire_bytes"] > 50 * 3 * 2 * 16 * 4


def test_the_snapshot_says_what_a_stuck_request_waits_for():
    context, generation = Rank(stuck_after_ms=1), Rank()
    tx = context.transceiver.send(context.new_params(), context.prefill(5))
    rx = generation.transceiver.receive(tx.params, generation.cache.allocate(5))
    tx.ready().wait(PATIENCE)
    with pytest.raises(TimeoutError):
        rx.wait(0.01)
    context.transceiver.health()  # Its prefill has not begun, so it merely queues.
    tx.send(disagg.KvSlice(layers=0))
    with pytest.raises(TimeoutError):
        rx.wait(0.2)
    snapshot = json.loads(json.dumps(context.transceiver.snapshot()))
    assert snapshot["census"]["pinned_pages"] == 2 and snapshot["peers"][0]["link"]["path"] == "mapped"
    assert len(snapshot["requests"]) == 1
    with pytest.raises(disagg.TimeoutError, match=f"request {tx.id}"):
        context.transceiver.health()


def test_a_mismatch_is_a_typed_error_with_both_values():
    context, generation = Rank(), Rank(disagg.Model.attention(3, 2, 8, "fp16"))
    with pytest.raises(disagg.MismatchError, match="fp16.*fp32|fp32.*fp16") as raised:
        generation.transceiver.connect(context.transceiver.params()).wait(PATIENCE)
    assert raised.value.remedy == "retry_elsewhere"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: disagg.Settings(lease=1), disagg.InvalidError, "lease: there is no such setting"),
        (lambda: disagg.Settings(lease_ms=-1), ValueError, "lease_ms"),
        (lambda: disagg.Settings("absent.toml"), disagg.InvalidError, "absent.toml"),
        (lambda: disagg.Model.named("gpt2", "int3"), disagg.InvalidError, "use one of bf16"),
        (lambda: disagg.Buffer(0, "key", "fp8", 8, sinks=4), disagg.InvalidError, "sinks need a window"),
        (lambda: disagg.Holding([0], heads=(2, 2)), disagg.InvalidError, "out of range"),
        (lambda: disagg.KvSlice(tokens=range(0, 8, 2)), disagg.InvalidError, "steps of 1"),
        (lambda: disagg.KvSlice(after=3), TypeError, "not a int"),
        (lambda: disagg.ProgressWord("tpu"), disagg.InvalidError, "no device"),
        (lambda: disagg.RequestParams([]), disagg.InvalidError, "mapping"),
        (lambda: disagg.RequestParams({"tag": object()}), disagg.InvalidError, "bad request parameters"),
        (lambda: disagg.RequestParams({"ctx_info_endpoint": "nowhere"}), disagg.InvalidError, "host:port"),
        (lambda: disagg.RequestParams({"version": 9}), disagg.InvalidError, "newer"),
        (lambda: disagg.RequestParams().id, disagg.InvalidError, "no disagg_request_id"),
        (lambda: Rank().cache.allocate(257), disagg.ExhaustedError, "free"),
    ],
)
def test_bad_input_is_refused_with_the_reason(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_progress_word_holds_a_slice_back(ranks):
    context, generation = ranks
    word = disagg.ProgressWord()
    tx = context.transceiver.send(context.new_params(), context.prefill(8))
    tx.send(disagg.KvSlice(after=word.reaches(1)))
    tx.finish()
    rx = generation.transceiver.receive(tx.params, generation.cache.allocate(8))
    tx.ready().wait(PATIENCE)
    with pytest.raises(TimeoutError):
        rx.wait(0.05)
    word.bump()
    assert generation.wrong_tokens(rx.wait(PATIENCE).pages) == []


@pytest.mark.parametrize("signal", ["stream", "event", "graph", "cupy-stream", "cupy-event"])
def test_a_slice_waits_for_the_gpu_work_that_writes_it(need, signal):
    torch, cupy = need("gpu"), need("cupy") if "cupy" in signal else None
    model = disagg.Model(1, [disagg.Buffer(0, "key", "fp32", 8)])
    source, target = torch.zeros(2, 1, 4, 8, device="cuda")
    context, generation = (
        disagg.Transceiver(disagg.KvCache(model, [disagg.BufferTensor(0, "key", tensor, "BND")]))
        for tensor in (source, target)
    )
    word, stream, pages = disagg.ProgressWord(source.device), torch.cuda.Stream(), disagg.Pages(4, [[0]])
    # A kernel's first launch may wait for the whole device, which would hide a slice that does not.
    torch.cuda._sleep(1)
    source.fill_(1)
    torch.cuda.synchronize()
    tx = context.send(context.params().with_id(1), pages)
    rx = generation.receive(tx.params, pages)
    tx.ready().wait(PATIENCE)

    def prefill():
        torch.cuda._sleep(400_000_000)
        source.fill_(5)

    if signal == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            prefill()
            word.bump(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.replay() if signal == "graph" else prefill()
    after = {
        "stream": lambda: stream,
        "event": stream.record_event,
        "graph": lambda: word.reaches(1),
        "cupy-stream": lambda: cupy.cuda.ExternalStream(stream.cuda_stream),
        "cupy-event": lambda: cupy.cuda.ExternalStream(stream.cuda_stream).record(),
    }[signal]()
    tx.send(disagg.KvSlice(after=after))
    del after
    tx.finish()
    rx.wait(PATIENCE)
    assert (target == 5).all()
