"""Real servers behind SGLang's router, against one server alone. They take minutes: scripts/check-sglang.sh runs them."""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import psutil
import pytest
from processes import wait_for
from prompts import STORY
from sglang_fleet import addressed, ready, router, wait_until_free
from sglang_servers import model_folder, serve

# The last one takes four chunks.
PROMPTS = [
    "Hello",
    "The capital of France is",
    STORY + "Her brother's name is",
    "Facts. " + STORY * 3 + "The bicycle was",
]
AFTER_A_HIT = STORY + "On Sundays her brother brought"
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4


def body(prompt, **keys):
    sampling = {"temperature": 0, "max_new_tokens": 10} | keys.pop("sampling", {})
    return {"text": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2} | keys


def read(answer):
    about = answer["meta_info"]
    logprobs = [entry[0] for entry in about["output_token_logprobs"]]
    logprobs += [entry[0] for likeliest in about["output_top_logprobs"] for entry in likeliest]
    return SimpleNamespace(text=answer["text"], logprobs=logprobs, tokens=about["prompt_tokens"])


def generate(server, prompt, **keys):
    return read(server.ask("/generate", body(prompt, **keys)))


def is_same(ours, theirs):
    """Chunks and ranks change the order of the sums."""
    return ours.text == theirs.text and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


def call_both(prefill, decode, prompt, decoders_prompt=None, **keys):
    """Gives the decoder's status and text."""
    keys = addressed(prefill) | keys
    with closing(prefill.send("/generate", body(prompt, **keys))):
        return decode.call("/generate", body(decoders_prompt or prompt, **keys))


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("decode"), "decode") as server:
        yield server


@pytest.fixture(scope="module")
def alone(tmp_path_factory, decode):
    with serve(tmp_path_factory.mktemp("alone"), None, "--disable-radix-cache") as server:
        ready(server)
        return {prompt: generate(server, prompt) for prompt in [*PROMPTS, AFTER_A_HIT]}


PREFILLS = {"pages of 1": ["--page-size", "1"], "tp3": ["--tp-size", "3"], "pp2": ["--pp-size", "2"], "to pp2": []}
once = pytest.mark.parametrize("fleet", ["pages of 1"], indirect=True)


@pytest.fixture(scope="module", params=PREFILLS)
def fleet(request, tmp_path_factory, decode):
    folder = tmp_path_factory.mktemp("fleet")
    with (
        serve(folder, "prefill", *PREFILLS[request.param]) as prefill,
        serve(folder, "decode", "--pp-size", "2") if request.param == "to pp2" else nullcontext(decode) as decoder,
        router(folder, prefill, decoder) as front,
    ):
        yield SimpleNamespace(prefill=prefill, decode=decoder, router=front)


def test_concurrent_and_chunked_prompts_give_one_servers_answers_and_the_decoder_does_not_prefill(fleet, alone):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda prompt: generate(fleet.router, prompt), PROMPTS))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert is_same(answer, alone[prompt]), prompt
    computed = 'mode="prefill_compute"'
    assert fleet.prefill.metric("realtime_tokens_total", computed) >= answers[-1].tokens
    assert fleet.decode.metric("realtime_tokens_total", computed) == 0
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_after_a_prefix_hit_only_the_rest_moves(fleet, alone):
    generate(fleet.router, STORY)
    before = fleet.prefill.metric("kv_transfer_total_mb_sum")
    received = fleet.decode.metric("disagg_bytes_total")
    answer = generate(fleet.router, AFTER_A_HIT)
    assert is_same(answer, alone[AFTER_A_HIT])
    moved_tokens = (fleet.prefill.metric("kv_transfer_total_mb_sum") - before) * 2**20 / TOKEN_BYTES
    assert answer.tokens - 64 <= moved_tokens <= 16
    assert fleet.decode.metric("disagg_bytes_total") - received == moved_tokens * TOKEN_BYTES
    wait_until_free(fleet.prefill, fleet.decode)


def test_several_samples_of_each_prompt_give_one_servers_answers(fleet, alone):
    answers = fleet.router.ask("/generate", body(PROMPTS[2], sampling={"n": 2}))
    assert [is_same(read(answer), alone[PROMPTS[2]]) for answer in answers] == [True, True]
    answers = json.loads(call_both(fleet.prefill, fleet.decode, PROMPTS[1:3], sampling={"n": 3})[1])
    expected = [alone[PROMPTS[1]]] * 3 + [alone[PROMPTS[2]]] * 3
    assert all(is_same(read(answer), theirs) for answer, theirs in zip(answers, expected, strict=True))
    chat = {"model": "model", "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}
    choices = fleet.router.ask("/v1/chat/completions", chat | {"n": 4, "temperature": 2})["choices"]
    assert len(choices) == 4
    assert len({choice["message"]["content"] for choice in choices}) > 1
    wait_until_free(fleet.prefill, fleet.decode)


def test_no_token_stays_in_use_after_aborts(fleet, alone):
    began = time.monotonic()
    generate(fleet.router, PROMPTS[3], sampling={"max_new_tokens": 1})
    first_token = time.monotonic() - began
    # Either side's client leaves, at every stage up to the first token.
    for number in range(12):
        long = body(f"{number}. {PROMPTS[3]}", rid=f"abort-{began}-{number}", **addressed(fleet.prefill))
        servers = fleet.prefill, fleet.decode
        with closing(servers[0].send("/generate", long)) as one, closing(servers[1].send("/generate", long)) as other:
            time.sleep(0.1 + first_token * number / 10)
            servers[number % 2].call("/abort_request", {"rid": long["rid"]})
            servers[1 - number % 2].call("/abort_request", {"rid": long["rid"]})
            one.getresponse().read()
            other.getresponse().read()
    wait_until_free(fleet.prefill, fleet.decode)
    assert is_same(generate(fleet.router, PROMPTS[3]), alone[PROMPTS[3]])
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_a_bad_request_fails_alone(fleet, alone):
    servers = fleet.prefill, fleet.decode
    failures = fleet.decode.metric("disagg_failed_transfers_total")
    status, text = call_both(*servers, "The capital of Norway is", PROMPTS[1])
    assert status == 500 and "prompt" in text
    assert fleet.decode.metric("disagg_failed_transfers_total") == failures + 1
    for room in 0, -1:
        status, text = call_both(*servers, PROMPTS[1], bootstrap_room=room)
        assert status >= 400 and "bootstrap_room" in text
    assert is_same(generate(fleet.router, PROMPTS[1]), alone[PROMPTS[1]])
    wait_until_free(*servers)


def test_no_token_stays_in_use_after_either_side_dies_and_it_can_be_restarted(alone, tmp_path):
    def check(prefill, decode):
        ready(prefill, decode)
        status, text = call_both(prefill, decode, PROMPTS[2])
        assert status == 200 and is_same(read(json.loads(text)), alone[PROMPTS[2]])
        wait_until_free(prefill, decode)

    def begin(prefill, decode):
        asked = body(PROMPTS[3] * 3, **addressed(prefill))
        calls = prefill.send("/generate", asked), decode.send("/generate", asked)
        wait_for(lambda: decode.used_tokens() and prefill.used_tokens(), "the prefill to begin")
        return calls

    with serve(tmp_path, "prefill") as prefill, serve(tmp_path, "decode") as decode:
        check(prefill, decode)
        _, decoding = begin(prefill, decode)
        for process in psutil.Process(prefill.process.pid).children():
            process.send_signal(signal.SIGSTOP)
        assert decoding.getresponse().status == 500
        prefill.kill()
        wait_until_free(decode)

        with serve(tmp_path, "prefill", like=prefill) as prefill:
            check(prefill, decode)
            prefilling, _ = begin(prefill, decode)
            decode.kill()
            assert prefilling.getresponse().status == 500
            wait_until_free(prefill)
            with serve(tmp_path, "decode", like=decode) as decode:
                check(prefill, decode)


def test_the_secret_guards_the_bootstrap_port_and_updated_weights_are_refused(alone, decode, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text(f"{random.getrandbits(256):064x}\n")
    with (
        serve(tmp_path, "prefill", DISAGG_SECRETS_FILE=str(secret)) as prefill,
        serve(tmp_path, "decode", "--admin-api-key", "admin", DISAGG_SECRETS_FILE=str(secret)) as trusted,
    ):
        ready(prefill, trusted, decode)
        status, text = call_both(prefill, decode, PROMPTS[1])
        assert status == 500 and "secret" in text
        status, text = call_both(prefill, trusted, PROMPTS[1], bootstrap_host="localhost")
        assert status == 200 and is_same(read(json.loads(text)), alone[PROMPTS[1]])

        update = {"model_path": model_folder()}
        assert trusted.ask("/update_weights_from_disk", update, Authorization="Bearer admin")["success"]
        status, text = call_both(prefill, trusted, PROMPTS[1])
        assert status == 500 and "weights have changed" in text


def test_another_model_is_refused_and_under_one_identity_gives_other_answers(alone, decode, tmp_path):
    """Another rotary base fills the cache with other keys."""
    rotary = {"rope_theta": 10.0, "rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}
    flags = "--json-model-override-args", json.dumps(rotary)
    same = {"SGLANG_DISAGG_MODEL_IDENTITY": "same"}
    with serve(tmp_path, "prefill", *flags) as prefill:
        ready(prefill, decode)
        status, text = call_both(prefill, decode, PROMPTS[2])
        assert status == 500 and "rope" in text
    with serve(tmp_path, "prefill", *flags, **same) as prefill, serve(tmp_path, "decode", **same) as vouched:
        ready(prefill, vouched)
        status, text = call_both(prefill, vouched, PROMPTS[2])
        assert status == 200 and read(json.loads(text)).text != alone[PROMPTS[2]].text
