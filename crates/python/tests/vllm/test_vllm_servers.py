"""Real servers behind routers, against one server alone. They take minutes: scripts/check-vllm.sh runs them."""

import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from processes import wait_for
from prompts import STORY
from servers import BLOCK_TOKENS, MODEL, copy_of_model, router, serve
from vllm_fleet import connector, proxy, wait_until_free

if not os.environ.get("DISAGG_TEST_VLLM_KERNELS"):
    pytest.skip("DISAGG_TEST_VLLM_KERNELS names no CPU kernels; run scripts/check-vllm.sh", allow_module_level=True)

PROMPTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    STORY + "The name of the keeper's brother is",
    "A list of facts. " + STORY * 3 + "The colour of the bicycle was",
]
AFTER_A_HIT = "Once more. " + STORY + "On Sundays her brother brought"
CHAT = {"messages": [{"role": "user", "content": STORY + "How many goats does Marta keep?"}]}
SEVERAL = {"prompt": PROMPTS[1:4], "n": 2, "temperature": 0.8, "seed": 7, "max_tokens": 6}
QUESTIONS = [STORY + "How many goats does Marta keep?", "Who is her brother?", "What does he bring?"]
IS_0_31 = version("vllm").startswith("0.31.")
# On the CPU, 0.31 has only its older model runner, which cannot be handed a first token.
LAST_TOKEN = int(IS_0_31)
LOGPROBS = [1, 3, None, 5, 2]
GREEDY = {"temperature": 0, "max_tokens": 12}


def complete(server, prompt, **keys):
    status, text = server.call("/v1/completions", {"prompt": prompt} | GREEDY | keys)
    assert status == 200, text
    answer = json.loads(text)
    return SimpleNamespace(
        text=answer["choices"][0]["text"],
        tokens=answer["usage"]["prompt_tokens"],
        params=answer.get("kv_transfer_params"),
    )


def chat(server):
    """The pieces of a streamed answer."""
    status, text = server.call("/v1/chat/completions", CHAT | GREEDY | {"stream": True})
    assert status == 200, text
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
    return [event["choices"][0]["delta"].get("content") or "" for event in events]


def choices(server, body):
    return sorted((choice["index"], choice["text"]) for choice in server.ask("/v1/completions", body)["choices"])


def likeliest(server, prompt, count, **keys):
    """For each token of the answer, the likeliest ones in order. `count` may be `None`, as for most requests."""
    (choice,) = server.ask("/v1/completions", {"prompt": prompt, "logprobs": count} | GREEDY | keys)["choices"]
    return choice["logprobs"] and [sorted(top, key=top.get) for top in choice["logprobs"]["top_logprobs"]]


def conversation(server, **keys):
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        answer = server.ask("/v1/chat/completions", {"messages": messages} | GREEDY | keys)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return messages


def held(server):
    return server.metric("kv_cache_usage_perc")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("alone"), None, "--no-enable-prefix-caching") as server:
        server.ready()
        answers = {prompt: complete(server, prompt).text for prompt in [*PROMPTS, AFTER_A_HIT]}
        answers["likeliest"] = [likeliest(server, *asked) for asked in zip(PROMPTS, LOGPROBS, strict=True)]
        return answers | {"chat": chat(server), "several": choices(server, SEVERAL), "turns": conversation(server)}


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("decode"), "kv_consumer") as server:
        yield server


PREFILLS = {"tp1": [], "tp3": ["--tensor-parallel-size", "3"], "pp2": ["--pipeline-parallel-size", "2"]}
once = pytest.mark.parametrize("fleet", ["tp1"], indirect=True)


@pytest.fixture(scope="module", params=PREFILLS)
def fleet(request, tmp_path_factory, decode):
    """The prefill has the decoder's weights under another path and name."""
    if request.param == "pp2" and IS_0_31:
        pytest.skip("on the CPU and uncompiled, vLLM 0.31 never allocates the input of its second pipeline stage")
    folder = tmp_path_factory.mktemp(request.param)
    with (
        serve(folder, "kv_producer", *PREFILLS[request.param], model=copy_of_model(folder)) as prefill,
        proxy(folder, prefill.url, decode.url) as front,
    ):
        fleet = SimpleNamespace(prefill=prefill.ready(), decode=decode.ready(), proxy=front.ready())
        # From this answer the proxy learns the prefill's address, and then calls both at once.
        complete(front, "The first request")
        yield fleet


@pytest.fixture
def salt(request):
    """Keeps a test from the prefixes that others left."""
    return {"cache_salt": hashlib.sha256(request.node.name.encode()).hexdigest()}


def test_concurrent_prompts_give_the_same_text_and_the_decoder_does_not_prefill(alone, fleet, salt):
    with fleet.decode.counting() as counts, ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda prompt: complete(fleet.proxy, prompt, **salt), PROMPTS))
    assert [answer.text for answer in answers] == [alone[prompt] for prompt in PROMPTS]
    # The first prompt has one token, which does not move.
    computed = 1 + LAST_TOKEN * (len(PROMPTS) - 1)
    assert counts == {"computed": computed, "hit": 0, "loaded": sum(answer.tokens for answer in answers) - computed}
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_concurrent_prompts_each_get_their_own_log_probabilities(alone, fleet, salt):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda *asked: likeliest(fleet.proxy, *asked, **salt), PROMPTS, LOGPROBS))
    assert answers == alone["likeliest"]


def test_a_prefix_hit_gives_the_same_text(alone, fleet, salt):
    complete(fleet.proxy, "Once more. " + STORY, max_tokens=1, **salt)
    with fleet.decode.counting() as counts:
        answer = complete(fleet.proxy, AFTER_A_HIT, **salt)
    assert answer.text == alone[AFTER_A_HIT]
    assert counts == {"computed": LAST_TOKEN, "hit": 64, "loaded": answer.tokens - 64 - LAST_TOKEN}
    wait_until_free(fleet.prefill, fleet.decode)


def test_a_hit_on_the_whole_prompt_loads_at_most_a_token_and_frees_the_prefill(fleet, salt):
    tokens = list(range(500, 501 + 2 * BLOCK_TOKENS))
    first = complete(fleet.proxy, tokens, **salt)
    with fleet.decode.counting() as counts:
        assert complete(fleet.proxy, tokens, **salt).text == first.text
    assert counts == {"computed": LAST_TOKEN, "hit": 2 * BLOCK_TOKENS, "loaded": 1 - LAST_TOKEN}
    wait_until_free(fleet.prefill, fleet.decode)


def test_a_chat_streams_the_same_text(alone, fleet):
    with fleet.decode.counting() as counts:
        assert "".join(chat(fleet.proxy)) == "".join(alone["chat"])
    assert counts["computed"] == LAST_TOKEN


def test_no_block_stays_held_after_aborts(fleet, salt):
    def begin(number):
        body = {"prompt": f"{number}. {STORY}", "max_tokens": 900, "ignore_eos": True, "stream": number % 2 == 0}
        return closing(fleet.proxy.send("/v1/completions", body | salt))

    began = time.monotonic()
    with begin(0) as connection:
        assert connection.getresponse().readline().startswith(b"data:")
        first_token = time.monotonic() - began
        wait_for(lambda: held(fleet.decode) > 0, "the decoder to hold blocks")
    wait_until_free(fleet.prefill, fleet.decode)
    # Clients leave at every stage up to the first token, and a little after.
    for number in range(1, 25):
        with begin(number):
            time.sleep(first_token * number / 20)
    complete(fleet.proxy, STORY, **salt)
    wait_until_free(fleet.prefill, fleet.decode)


def test_a_prefill_is_held_until_a_decoder_takes_or_rejects_it(fleet, salt):
    params = complete(fleet.prefill, STORY, max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **salt).params
    wait_for(lambda: held(fleet.prefill) > 0, "the prefill to be held")
    too_long = {"prompt": STORY, "max_tokens": 5000, "kv_transfer_params": params}
    assert fleet.decode.call("/v1/completions", too_long)[0] == 400
    wait_until_free(fleet.prefill, fleet.decode)


def test_bad_parameters_fail_only_their_own_request(alone, fleet):
    other = complete(fleet.prefill, "Another " + STORY, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    for keys in [
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"kv_transfer_params": {"do_remote_prefill": True, "disagg": {"disagg_request_id": "x"}}},
        {"kv_transfer_params": other.params},
        {"vllm_xargs": {"kv_transfer_params": "text"}},
    ]:
        assert fleet.decode.call("/v1/completions", {"prompt": PROMPTS[1]} | keys)[0] == 500
    assert "the request's tag is" in fleet.decode.log.read_text()
    assert complete(fleet.proxy, PROMPTS[1]).text == alone[PROMPTS[1]]
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_vllms_router_serves_several_samples_and_prompts_and_a_conversation(alone, fleet, tmp_path, salt):
    with router(tmp_path, fleet.prefill, fleet.decode) as front, fleet.decode.counting() as counts:
        assert choices(front.ready("/health"), SEVERAL | salt) == alone["several"]
        wait_until_free(fleet.prefill, fleet.decode)
        status, text = front.call("/v1/chat/completions", CHAT | {"n": 2, "max_tokens": 4, "stream": True} | salt)
        assert (status, '"index":1' in text, '"error"' in text) == (200, True, False)
        assert conversation(front, **salt) == alone["turns"]
    assert counts["computed"] == LAST_TOKEN * (3 * 2 + 2 + len(QUESTIONS))
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_the_calls_of_llm_ds_sidecar_work(alone, fleet, salt):
    """It gives both calls one request id, and its JSON library knows only doubles."""
    remote = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    asked = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False} | remote}
    header = {"x-request-id": "5f0c2a6e-6f0b-4b7e-9d53-0c1f6f0e2a11"}
    one_token = {"max_tokens": 1, "max_completion_tokens": 1, "stream": False}
    _, text = fleet.prefill.call("/v1/completions", SEVERAL | salt | one_token | asked, **header)
    offer = {"kv_transfer_params": json.loads(text, parse_int=float)["kv_transfer_params"]}
    with fleet.decode.counting() as counts:
        answer = fleet.decode.ask("/v1/completions", SEVERAL | salt | offer, **header)
    assert sorted((choice["index"], choice["text"]) for choice in answer["choices"]) == alone["several"]
    assert counts["computed"] == LAST_TOKEN * 3 * 2
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_the_series_and_the_lines_are_in_vllms_own_metrics_and_log(fleet, salt):
    before = fleet.decode.metric("disagg_bytes_total", "receive")
    tokens = complete(fleet.proxy, list(range(500, 500 + BLOCK_TOKENS)), **salt).tokens
    # 30 layers of 3 heads, with keys and values of 64 floats.
    size = tokens * 30 * 3 * 2 * 64 * 4
    wait_for(lambda: fleet.decode.metric("disagg_bytes_total", "receive") - before == size, "the load's bytes", 60)
    assert fleet.prefill.metric("disagg_bytes_total", "send") >= size
    assert fleet.prefill.metric("disagg_expired_leases_total") == 0
    wait_for(lambda: re.search("KV Transfer metrics: .*receive MiB", fleet.decode.log.read_text()), "the line", 60)
    start_line = r"INFO .* The transceiver is at 127.0.0.1:\d+, with the transports local"
    assert re.search(start_line, fleet.decode.log.read_text())
    assert fleet.proxy.call("/health")[0] == 200


def test_bad_settings_end_a_server_before_it_loads_the_model(tmp_path):
    with serve(tmp_path, "kv_both", lease=5) as server:
        assert server.process.wait(120) != 0
    assert "lease: there is no such setting" in server.log.read_text()
    # Without CUDA graphs, 0.31 shows a connector its settings only after the load.
    assert ("Loading" in server.log.read_text()) == IS_0_31


def test_dynamos_protocol_and_a_decoders_history_work_within_a_multi_connector(alone, tmp_path):
    from dynamo.vllm.kv_connector_protocols import make_kv_connector_protocol
    from vllm.config import KVTransferConfig

    def transfer(role):
        ours = connector(role, bidirectional_kv_xfer=True, kv_recompute_threshold=8, decoder_kv_blocks_ttl=5)
        ours["kv_connector_extra_config"]["lease_ms"] = 20_000
        connectors = {"connectors": [ours | {"kv_connector": "NixlConnector"}]}
        return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": connectors}

    with (
        serve(tmp_path, "kv_producer", "--no-enable-prefix-caching", transfer=transfer("kv_producer")) as prefill,
        serve(tmp_path, "kv_consumer", transfer=transfer("kv_consumer")) as decode,
        proxy(tmp_path, prefill.url, decode.url) as front,
    ):
        config = SimpleNamespace(kv_transfer_config=KVTransferConfig(**transfer("kv_producer")))
        protocol = make_kv_connector_protocol(config)
        asked = protocol.prefill_request_kv_transfer_params()
        # Dynamo asks its prefill for exactly one token.
        prefilled = complete(prefill.ready(), PROMPTS[3], max_tokens=1, min_tokens=1, kv_transfer_params=asked)
        offer = protocol.decode_request_kv_transfer_params(SimpleNamespace(kv_transfer_params=prefilled.params))
        with decode.ready().counting() as counts:
            assert complete(decode, PROMPTS[3], kv_transfer_params=offer).text == alone[PROMPTS[3]]
        assert counts["computed"] == LAST_TOKEN

        with prefill.counting() as counts:
            assert conversation(front.ready()) == alone["turns"]
        # The story is computed for the first turn, and loaded for the other two.
        assert counts["loaded"] > counts["computed"]
        wait_until_free(prefill, decode)


def test_data_parallel_engines_hand_over_among_themselves(alone, tmp_path):
    with serve(tmp_path, "kv_both", "--data-parallel-size", "2") as server, server.ready().counting() as counts:
        for sender, receiver in (0, 1), (1, 0):
            body = {"prompt": PROMPTS[3], "cache_salt": f"from {sender}"} | GREEDY
            asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            offer = server.ask("/v1/completions", body | asked, **{"X-data-parallel-rank": str(sender)})
            body["kv_transfer_params"] = offer["kv_transfer_params"]
            answer = server.ask("/v1/completions", body, **{"X-data-parallel-rank": str(receiver)})
            assert answer["choices"][0]["text"] == alone[PROMPTS[3]]
    assert counts["loaded"] == 2 * (answer["usage"]["prompt_tokens"] - LAST_TOKEN)


def test_a_fine_tune_under_the_same_name_is_refused_and_poisons_nothing(alone, decode, tmp_path, salt):
    folder = copy_of_model(tmp_path, tuned="model.layers.3.self_attn.v_proj.weight")
    with (
        serve(tmp_path, "kv_producer", "--served-model-name", MODEL, model=folder) as prefill,
        proxy(tmp_path, prefill.ready().url, decode.ready().url) as front,
    ):
        # What counts is what was loaded.
        copy_of_model(tmp_path)
        assert front.ready().call("/v1/completions", {"prompt": PROMPTS[3]} | GREEDY | salt)[0] == 500
        assert "the loaded model.layers.*.self_attn.qkv_proj.weight is" in decode.log.read_text()
        with decode.counting() as counts:
            assert complete(decode, PROMPTS[3], **salt).text == alone[PROMPTS[3]]
        assert counts["hit"] == 0
        wait_until_free(prefill, decode)


def test_another_load_format_passes_until_its_weights_are_reloaded(alone, decode, tmp_path, salt):
    folder = copy_of_model(tmp_path, file="model.pt")
    with (
        serve(tmp_path, "kv_producer", "--load-format", "pt", model=folder) as prefill,
        proxy(tmp_path, prefill.ready().url, decode.ready().url) as front,
    ):
        with decode.counting() as counts:
            assert complete(front.ready(), PROMPTS[3], **salt).text == alone[PROMPTS[3]]
        assert counts["computed"] == LAST_TOKEN
        copy_of_model(tmp_path, file="model.pt", tuned="model.layers.3.self_attn.v_proj.weight")
        assert prefill.call("/collective_rpc", {"method": "reload_weights"})[0] == 200
        assert front.call("/v1/completions", {"prompt": PROMPTS[4]} | GREEDY | salt)[0] == 500
        assert "weights have changed since it started" in decode.log.read_text()


def test_the_text_differs_if_the_cache_does(alone, tmp_path):
    """Another rotary base fills the cache with other keys. Only an identity that overrides the check lets that pass."""
    rotary = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}})
    with (
        serve(tmp_path, "kv_producer", "--hf-overrides", rotary, model_identity="same") as prefill,
        serve(tmp_path, "kv_consumer", model_identity="same") as decode,
        proxy(tmp_path, prefill.ready().url, decode.ready().url) as front,
    ):
        assert complete(front.ready(), PROMPTS[3]).text != alone[PROMPTS[3]]


def test_a_model_with_several_cache_groups_gives_the_same_text(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 10
    windows = "--hf-overrides", json.dumps({"layer_types": kinds, "sliding_window": BLOCK_TOKENS + 1})
    # The last token's window begins on the last token of a block, and then within one.
    prompts = [list(range(500, 500 + 3 * BLOCK_TOKENS)), PROMPTS[4]]
    with (
        serve(tmp_path, "kv_producer", *windows) as prefill,
        serve(tmp_path, "kv_consumer", *windows) as decode,
        proxy(tmp_path, prefill.ready().url, decode.ready().url) as front,
    ):
        expected = [complete(decode, prompt, cache_salt="alone").text for prompt in prompts]
        with decode.counting() as counts:
            assert [complete(front.ready(), prompt).text for prompt in prompts] == expected
        assert counts["computed"] == LAST_TOKEN * len(prompts)
        wait_until_free(prefill, decode)
