"""Real servers behind SGLang's router, against one server alone. They take minutes: scripts/check-sglang.sh runs them."""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from fleet import wait_for
from sglang_servers import metric, model_folder, ready, router, serve

STORY = (
    "The keeper of the lighthouse, whose name was Marta, kept three goats and a green bicycle. Every morning she "
    "climbed the ninety steps, wiped the lamp, and wrote the weather into a book with a red cover. On Sundays her "
    "brother Tomas rowed over from the village with bread, letters and a can of paraffin. "
)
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


def addressed(prefill, host="127.0.0.1"):
    """What a router adds to both calls."""
    room = random.getrandbits(62) + 1
    return {"bootstrap_host": host, "bootstrap_port": prefill.bootstrap_port, "bootstrap_room": room}


def call_both(prefill, decode, prompt, decoders_prompt=None, **keys):
    """Gives the decoder's status and text."""
    keys = addressed(prefill) | keys
    with closing(prefill.send("/generate", body(prompt, **keys))):
        return decode.call("/generate", body(decoders_prompt or prompt, **keys))


def used_tokens(server):
    return sum(load["num_used_tokens"] for load in json.loads(server.call("/v1/loads")[1])["loads"])


def wait_until_free(*servers):
    """An idle SGLang also checks its pools, and ends itself if a page is missing."""
    wait_for(lambda: not any(map(used_tokens, servers)), "all pages to be free", 60)
    wait_for(lambda: all(server.call("/flush_cache", {})[0] == 200 for server in servers), "no request to be left", 60)


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("decode"), "decode") as server:
        yield server


@pytest.fixture(scope="module")
def alone(tmp_path_factory, decode):
    with serve(tmp_path_factory.mktemp("alone"), None, "--disable-radix-cache") as server:
        ready(server)
        return {prompt: generate(server, prompt) for prompt in [*PROMPTS, AFTER_A_HIT]}


PREFILLS = {"pages of 1": ["--page-size", "1"], "tp3": ["--tp-size", "3"], "pp2": ["--pp-size", "2"]}
once = pytest.mark.parametrize("fleet", ["pages of 1"], indirect=True)


@pytest.fixture(scope="module", params=PREFILLS)
def fleet(request, tmp_path_factory, decode):
    folder = tmp_path_factory.mktemp("fleet")
    with serve(folder, "prefill", *PREFILLS[request.param]) as prefill, router(folder, prefill, decode) as front:
        yield SimpleNamespace(prefill=prefill, decode=decode, router=front)


def test_concurrent_and_chunked_prompts_give_one_servers_answers_and_the_decoder_does_not_prefill(fleet, alone):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = list(threads.map(lambda prompt: generate(fleet.router, prompt), PROMPTS))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert is_same(answer, alone[prompt]), prompt
    computed = 'mode="prefill_compute"'
    assert metric(fleet.prefill, "realtime_tokens_total", computed) >= answers[-1].tokens
    assert metric(fleet.decode, "realtime_tokens_total", computed) == 0
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_after_a_prefix_hit_only_the_rest_moves(fleet, alone):
    generate(fleet.router, STORY)
    before = metric(fleet.prefill, "kv_transfer_total_mb_sum")
    answer = generate(fleet.router, AFTER_A_HIT)
    assert is_same(answer, alone[AFTER_A_HIT])
    moved_tokens = (metric(fleet.prefill, "kv_transfer_total_mb_sum") - before) * 2**20 / TOKEN_BYTES
    assert answer.tokens - 64 <= moved_tokens <= 16
    wait_until_free(fleet.prefill, fleet.decode)


@once
def test_concurrent_samples_of_one_prompt_share_its_pages(fleet, alone):
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: generate(fleet.router, PROMPTS[2]), range(4)))
    assert all(is_same(answer, alone[PROMPTS[2]]) for answer in answers)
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
    status, text = call_both(*servers, "The capital of Norway is", PROMPTS[1])
    assert status == 500 and "prompt" in text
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
        wait_for(lambda: used_tokens(decode) and used_tokens(prefill), "the prefill to begin")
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
