"""Real servers behind the proxy, against one server alone. They take minutes: scripts/check-vllm.sh runs them."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from servers import BLOCK_TOKENS, MODEL, copy_of_model, proxy, serve, wait_for

if not os.environ.get("DISAGG_TEST_VLLM_KERNELS"):
    pytest.skip("DISAGG_TEST_VLLM_KERNELS names no CPU kernels; run scripts/check-vllm.sh", allow_module_level=True)

STORY = (
    "The keeper of the lighthouse, whose name was Marta, kept three goats and a green bicycle. Every morning she "
    "climbed the ninety steps, wiped the lamp, and wrote the weather into a book with a red cover. On Sundays her "
    "brother Tomas rowed over from the village with bread, letters and a can of paraffin. "
)
PROMPTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    STORY + "The name of the keeper's brother is",
    "A list of facts. " + STORY * 3 + "The colour of the bicycle was",
]
AFTER_A_HIT = "Once more. " + STORY + "On Sundays her brother brought"
CHAT = {"messages": [{"role": "user", "content": STORY + "How many goats does Marta keep?"}]}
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


def prompt_tokens(server):
    sources = {"computed": "local_compute", "hit": "local_cache_hit", "loaded": "external_kv_transfer"}
    return {key: server.metric("prompt_tokens_by_source_total", source) for key, source in sources.items()}


@contextmanager
def counting(server):
    """Fills a dictionary with where the server's own metrics say that it got prompt tokens from."""
    before, counts = prompt_tokens(server), {}
    yield counts
    counts |= {key: count - before[key] for key, count in prompt_tokens(server).items()}


def held(server):
    return server.metric("kv_cache_usage_perc")


def wait_until_free(fleet):
    def is_free(server):
        return held(server) == server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0

    wait_for(lambda: is_free(fleet.prefill) and is_free(fleet.decode), "all blocks to be free", 120)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("alone"), None, "--no-enable-prefix-caching") as server:
        server.ready()
        return {prompt: complete(server, prompt).text for prompt in [*PROMPTS, AFTER_A_HIT]} | {"chat": chat(server)}


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("decode"), "kv_consumer") as server:
        yield server


PREFILLS = {"tp1": [], "tp3": ["--tensor-parallel-size", "3"], "pp2": ["--pipeline-parallel-size", "2"]}


@pytest.fixture(scope="module", params=PREFILLS)
def fleet(request, tmp_path_factory, decode):
    """The prefill has the decoder's weights under another path and name."""
    folder = tmp_path_factory.mktemp(request.param)
    with (
        serve(folder, "kv_producer", *PREFILLS[request.param], model=copy_of_model(folder)) as prefill,
        proxy(folder, prefill.url, decode.url) as front,
    ):
        yield SimpleNamespace(prefill=prefill.ready(), decode=decode.ready(), proxy=front.ready())


@pytest.fixture
def salt(request):
    """Keeps a test from the prefixes that others left."""
    return {"cache_salt": hashlib.sha256(request.node.name.encode()).hexdigest()}


def test_concurrent_prompts_give_the_same_text_and_the_decoder_does_not_prefill(alone, fleet, salt):
    with counting(fleet.decode) as counts, ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda prompt: complete(fleet.proxy, prompt, **salt), PROMPTS))
    assert [answer.text for answer in answers] == [alone[prompt] for prompt in PROMPTS]
    assert counts == {"computed": len(PROMPTS), "hit": 0, "loaded": sum(answer.tokens - 1 for answer in answers)}
    wait_until_free(fleet)


def test_a_prefix_hit_gives_the_same_text(alone, fleet, salt):
    complete(fleet.proxy, "Once more. " + STORY, max_tokens=1, **salt)
    with counting(fleet.decode) as counts:
        answer = complete(fleet.proxy, AFTER_A_HIT, **salt)
    assert answer.text == alone[AFTER_A_HIT]
    assert counts == {"computed": 1, "hit": 2 * BLOCK_TOKENS, "loaded": answer.tokens - 2 * BLOCK_TOKENS - 1}
    wait_until_free(fleet)


def test_a_hit_on_the_whole_prompt_loads_nothing_and_frees_the_prefill(fleet, salt):
    tokens = list(range(500, 501 + 2 * BLOCK_TOKENS))
    first = complete(fleet.proxy, tokens, **salt)
    with counting(fleet.decode) as counts:
        assert complete(fleet.proxy, tokens, **salt).text == first.text
    assert counts == {"computed": 1, "hit": 2 * BLOCK_TOKENS, "loaded": 0}
    wait_until_free(fleet)


def test_a_chat_streams_the_same_text(alone, fleet):
    with counting(fleet.decode) as counts:
        assert "".join(chat(fleet.proxy)) == "".join(alone["chat"])
    assert counts["computed"] == 1


def test_no_block_stays_held_after_aborts(fleet, salt):
    def begin(number):
        body = {"prompt": f"{number}. {STORY}", "max_tokens": 900, "ignore_eos": True, "stream": number % 2 == 0}
        return closing(fleet.proxy.send("/v1/completions", body | salt))

    began = time.monotonic()
    with begin(0) as connection:
        assert connection.getresponse().readline().startswith(b"data:")
        first_token = time.monotonic() - began
        wait_for(lambda: held(fleet.decode) > 0, "the decoder to hold blocks")
    wait_until_free(fleet)
    # Clients leave at every stage up to the first token, and a little after.
    for number in range(1, 25):
        with begin(number):
            time.sleep(first_token * number / 20)
    complete(fleet.proxy, STORY, **salt)
    wait_until_free(fleet)


def test_a_prefill_is_held_until_a_decoder_takes_or_rejects_it(fleet, salt):
    params = complete(fleet.prefill, STORY, max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **salt).params
    wait_for(lambda: held(fleet.prefill) > 0, "the prefill to be held")
    too_long = {"prompt": STORY, "max_tokens": 5000, "kv_transfer_params": params}
    assert fleet.decode.call("/v1/completions", too_long)[0] == 400
    wait_until_free(fleet)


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
    wait_until_free(fleet)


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
        with counting(decode) as counts:
            assert complete(decode, PROMPTS[3], **salt).text == alone[PROMPTS[3]]
        assert counts["hit"] == 0
        wait_until_free(SimpleNamespace(prefill=prefill, decode=decode))


def test_another_load_format_passes_until_its_weights_are_reloaded(alone, decode, tmp_path, salt):
    folder = copy_of_model(tmp_path, file="model.pt")
    with (
        serve(tmp_path, "kv_producer", "--load-format", "pt", model=folder) as prefill,
        proxy(tmp_path, prefill.ready().url, decode.ready().url) as front,
    ):
        with counting(decode) as counts:
            assert complete(front.ready(), PROMPTS[3], **salt).text == alone[PROMPTS[3]]
        assert counts["computed"] == 1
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
        with counting(decode) as counts:
            assert [complete(front.ready(), prompt).text for prompt in prompts] == expected
        assert counts["computed"] == len(prompts)
        wait_until_free(SimpleNamespace(prefill=prefill, decode=decode))
