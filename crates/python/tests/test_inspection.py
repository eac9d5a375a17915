"""What a person types as an argument, and what they see of an object and of the log."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from pair import MODEL, PATIENCE, Rank, free_address, python

import disagg


def test_settings_take_units_and_names_and_show_their_values():
    typed = disagg.Settings(lease_ms="45s", Chunk_Bytes="4MiB", bind="lo", spin_ms=timedelta(microseconds=1500))
    assert typed == disagg.Settings(lease_ms=45_000, chunk_bytes=4 << 20, spin_ms="1.5ms")
    assert (typed.lease_ms, typed.chunk_bytes, typed.bind, typed.max_sms) == (45_000, 4 << 20, "127.0.0.1", None)
    assert disagg.Settings(**typed.to_dict()) == typed != disagg.Settings()
    assert {"lease_ms", "check"} <= set(dir(typed))
    assert not hasattr(typed, "lease")
    assert repr(disagg.Settings(transports=["tcp"], strict=True)) == "disagg.Settings(transports=['tcp'], strict=True)"


def test_settings_hide_the_secret_and_show_the_variables_once_applied(monkeypatch):
    monkeypatch.setenv("DISAGG_LEASE_MS", "2min")
    settings = disagg.Settings(secrets="hunter2-hunter2-hunter2")
    assert "hunter2" not in f"{settings!r} {settings.secrets} {settings.to_dict()}"
    assert (settings.lease_ms, settings.with_environment().lease_ms) == (30_000, 120_000)
    assert Rank().transceiver.settings.lease_ms == 120_000


def test_arguments_take_what_flags_do():
    for dtype, name in [("bfloat16", "bf16"), ("FP8_E4M3", "fp8"), (np.dtype("float16"), "fp16")]:
        assert disagg.Model.attention(1, 1, 8, dtype).buffers[0].dtype == name
    assert disagg.Buffer(0, "key", "bf16", 8, window="4K").window == 4096
    cache = disagg.KvCacheManager(MODEL, capacity_tokens="2K", block_tokens="1k", layout="V2_NHD", device="CPU")
    assert (cache.total_pages, cache.block_tokens) == (2, [1024])
    with pytest.raises(disagg.InvalidError, match="not a whole number"):
        disagg.KvCacheManager(MODEL, capacity_tokens="2KB")

    rank = Rank()
    unclaimed = rank.transceiver.send(rank.new_params(), rank.prefill(4))
    for timeout in "30ms", timedelta(milliseconds=30):
        start = time.monotonic()
        with pytest.raises(TimeoutError, match="after 30ms"):
            unclaimed.wait(timeout)
        assert time.monotonic() - start >= 0.03
    with pytest.raises(disagg.InvalidError, match="a time such as 30s"):
        unclaimed.wait("soon")


def test_a_dtype_of_pytorch_names_its_type(need):
    torch = need("torch")
    assert disagg.Model.named("smollm2-135m", torch.float8_e4m3fn) == disagg.Model.named("smollm2-135m", "fp8")


def test_objects_give_back_what_they_were_made_of():
    holding = disagg.Holding.of(MODEL, "pp2dp2cp2", 7)
    assert (holding.layers, holding.blocks, holding.dp_rank) == ([2], (1, 2), 1)
    assert disagg.KvCacheManager(MODEL, holding, capacity_tokens=64).holding == holding

    params = disagg.RequestParams({"ctx_info_endpoint": "127.0.0.1:7400", "ctx_dp_rank": 3}).with_id(7).with_tag("lora")
    params = params.with_priority(2).for_receivers(4).generation_first().next_attempt().with_nonce(5).with_prompt([1])
    assert (params.ctx_info_endpoint, params.ctx_dp_rank, params.tag) == ("127.0.0.1:7400", 3, "lora")
    assert (params.priority, params.receivers, params.attempt, params.is_generation_first) == (2, 4, 1, True)
    assert (params.nonce, params.prompt_hash) == (params.to_dict()["nonce"], params.to_dict()["prompt_hash"])

    pages = disagg.Pages(40, [[3, None]])
    grant = disagg.Grant(pages, prompt_tokens=39, cached_tokens=20)
    assert repr(grant) == (
        "<disagg.Grant pages=<disagg.Pages tokens=40, blocks=[[3, None]]>, prompt_tokens=39, cached_tokens=20>"
    )
    assert repr(disagg.KvSlice(layers=2, last=True)) == "<disagg.KvSlice tokens=None, layers=range(2, 3), last=True>"
    assert len(repr(disagg.Pages(1 << 20, [range(1 << 16)]))) < 300


def test_every_class_shows_itself_in_pythons_terms():
    context, generation = Rank(), Rank()
    blocking = disagg.KvCacheTransceiver(context.transceiver)
    request = disagg.Request.context(context.new_params(), 4)
    blocking.respond_and_send_async(request, context.prefill(4))
    generation.transceiver.receive(request.params, generation.cache.allocate(4)).wait(PATIENCE)
    status = blocking.check_context_transfer_status()
    assert f"completed=[{request.id}], failed=[]" in repr(status)

    tx = context.transceiver.send(context.new_params(), context.prefill(4))
    assert repr(tx.outcome()) == "<disagg.Pending waiting>"
    tx.send()
    outcome = tx.finish()
    rx = generation.transceiver.receive(tx.params, generation.cache.allocate(4))
    received = rx.wait(PATIENCE)
    outcome.wait(PATIENCE)
    word = disagg.ProgressWord()
    tensors = [disagg.BufferTensor(0, role, context.cache.tensor(0, role)) for role in ("key", "value")]
    objects = [
        *(blocking, request, status, tx, rx, outcome, received, received.aux, received.pages, tx.params, tx.status()),
        *(tx.status().receivers[0], word, word.reaches(1), tensors[0], context.cache.tensor(0, "key"), context.cache),
        *(disagg.KvCache(MODEL, tensors, disagg.Holding([0])), MODEL, MODEL.buffers[0], context.cache.holding),
        *(context.transceiver, disagg.Settings(), disagg.KvSlice(), disagg.Grant(received.pages)),
        disagg.TcpGroup("127.0.0.1:0", 0, 1),
    ]
    native = {name for name in disagg._native.__all__ if not name.startswith("_")}
    assert {type(one).__name__ for one in objects} == native - {"Session"}
    for one in objects:
        assert f"disagg.{type(one).__name__}" in repr(one)
        assert not any(foreign in repr(one) for foreign in ("object at 0x", "Some(", "RequestId(", " { ")), repr(one)


def instance_of_two_ranks(topology):
    address = free_address()

    def start(rank):
        return Rank(MODEL, disagg.Holding.of(MODEL, topology, rank), disagg.TcpGroup(address, rank, 2))

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(start, range(2)))


def test_an_error_that_has_crossed_two_links_names_its_origin_and_one_witness():
    # Every rank of the one side shares data with every rank of the other.
    context, generation = instance_of_two_ranks("tp2"), instance_of_two_ranks("pp2")
    params = context[0].new_params()
    sending = [rank.transceiver.send(params, rank.prefill(4)) for rank in context]
    receiving = [rank.transceiver.receive(sending[0].params, rank.cache.allocate(4)) for rank in generation]
    for tx in sending:
        tx.ready().wait(PATIENCE)
    receiving[0].cancel()
    with pytest.raises(disagg.CancelledError) as raised:
        receiving[1].wait(PATIENCE)
    name = r"rank [01] \([0-9.:]+\)"
    assert raised.match(rf"^generation {name}: [^:]* cancelled[^:]* \(reported by context {name}\)$")


def test_the_log_reaches_a_logger_at_its_own_levels_and_not_stderr():
    code = f"""
import json, logging, logging.handlers, queue
records = queue.Queue()
logger = logging.getLogger("engine")
logger.setLevel(logging.DEBUG)
logger.addHandler(logging.handlers.QueueHandler(records))
disagg.log_to(logger)
rank = Rank()
rank.transceiver.send(rank.new_params(), rank.prefill(4)).cancel()
while True:
    record = records.get(timeout={PATIENCE})
    print(json.dumps([record.levelname, record.getMessage()]))
    if "cancelled" in record.getMessage():
        break
"""
    child = python(code, stderr=subprocess.PIPE, env=os.environ | {"DISAGG_LOG": "Debug", "DISAGG_FLAVOUR": "mint"})
    output, errors = child.communicate(timeout=PATIENCE)
    assert (child.returncode, errors) == (0, "")
    records = [json.loads(line) for line in output.splitlines()]
    assert [level for level, message in records if "DISAGG_FLAVOUR" in message][:1] == ["WARNING"]
    assert records[-1][0] == "DEBUG"
