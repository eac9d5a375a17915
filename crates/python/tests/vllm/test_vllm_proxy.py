"""The proxy, between servers that the tests play."""

import json
import queue
import socket
import threading
from contextlib import ExitStack, closing
from http.client import IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from needs import require
from vllm_fleet import proxy

require("aiohttp", "DISAGG_REQUIRE_VLLM")

SECONDS = 30
PATH = "/v1/completions"
OFFER = {"do_remote_prefill": True, "disagg": {"ctx_request_id": 1}}


class Call(BaseHTTPRequestHandler):
    """One request, which waits for the test to answer it."""

    protocol_version, timeout = "HTTP/1.1", SECONDS

    def do_GET(self):
        self.answer({"path": self.path}, 200 if self.server.is_healthy else 500)

    def do_POST(self):
        self.body, self.over = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), threading.Event()
        self.server.calls.put(self)
        self.over.wait(SECONDS)

    def begin(self, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def write(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def answer(self, body, status=200):
        self.begin(status)
        self.write(json.dumps(body).encode())
        self.write(b"")

    def hang_up(self):
        self.connection.shutdown(socket.SHUT_RDWR)

    def was_aborted(self):
        return self.connection.recv(1) == b""

    def log_message(self, *_): ...


class Upstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.calls, self.url = queue.Queue(), f"http://127.0.0.1:{self.server_port}"
        self.is_healthy = True
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def next(self):
        return self.calls.get(timeout=SECONDS)


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        prefill, decode = (stack.enter_context(Upstream()) for _ in range(2))
        stack.callback(prefill.shutdown)
        stack.callback(decode.shutdown)
        front = stack.enter_context(proxy(tmp_path, prefill.url, decode.url, "--max-requests", "2"))
        yield front.ready(), prefill, decode
        assert prefill.calls.empty() and decode.calls.empty()
    assert "Traceback" not in front.log.read_text()


def check_withdrawn(prefill, call):
    withdrawal = prefill.next()
    assert withdrawal.body["kv_transfer_params"] == {
        "withdraw": True,
        "disagg": call.body["kv_transfer_params"]["disagg"],
    }
    withdrawal.answer({})


def test_a_request_is_prefilled_for_one_token_and_then_streamed(fleet):
    front, prefill, decode = fleet
    body = {"prompt": [1, 2], "max_tokens": 9, "min_tokens": 5, "stream": True, "stream_options": {}}
    with closing(front.send(PATH, body, Authorization="Bearer key")) as client:
        first = prefill.next()
        first.answer({"kv_transfer_params": OFFER})
        second = decode.next()
        second.begin()
        response = client.getresponse()
        for line in b"one\n", b"two\n":
            second.write(line)
            assert response.readline() == line
        second.write(b"")
        assert response.read() == b""
    assert first.body.pop("kv_transfer_params")["do_remote_decode"]
    assert first.body == {"prompt": [1, 2], "max_tokens": 1, "stream": False}
    assert second.body == body | {"kv_transfer_params": OFFER}
    assert first.headers["Authorization"] == second.headers["Authorization"] == "Bearer key"


@pytest.mark.parametrize("stage", ["prefill", "decode", "stream"])
def test_a_client_that_leaves_aborts_its_request_and_withdraws_its_prefill(fleet, stage):
    front, prefill, decode = fleet
    with closing(front.send(PATH, {"prompt": "a"})) as client:
        first = last = prefill.next()
        if stage != "prefill":
            first.answer({"kv_transfer_params": OFFER})
            last = decode.next()
        if stage == "stream":
            last.begin()
            client.getresponse().close()
    assert last.was_aborted()
    check_withdrawn(prefill, first)


@pytest.mark.parametrize("server", ["prefill", "decode"])
@pytest.mark.parametrize(("fail", "status"), [(lambda call: call.answer({}, 400), 400), (Call.hang_up, 502)])
def test_a_servers_failure_reaches_the_client_and_withdraws_the_prefill(fleet, server, fail, status):
    front, prefill, decode = fleet
    with closing(front.send(PATH, {"prompt": "a"})) as client:
        first = last = prefill.next()
        if server == "decode":
            first.answer({"kv_transfer_params": OFFER})
            last = decode.next()
        fail(last)
        assert client.getresponse().status == status
    check_withdrawn(prefill, first)


@pytest.mark.parametrize("text", [b"{", b"[]"])
def test_a_prefills_answer_that_is_no_object_is_a_bad_gateway(fleet, text):
    front, prefill, _ = fleet
    with closing(front.send(PATH, {"prompt": "a"})) as client:
        (first := prefill.next()).begin()
        first.write(text)
        first.write(b"")
        assert client.getresponse().status == 502
    check_withdrawn(prefill, first)


def test_an_answer_that_is_cut_short_does_not_look_whole(fleet):
    front, prefill, decode = fleet
    with closing(front.send(PATH, {"prompt": "a"})) as client:
        (first := prefill.next()).answer({"kv_transfer_params": OFFER})
        (second := decode.next()).begin()
        response = client.getresponse()
        second.hang_up()
        with pytest.raises(IncompleteRead):
            response.read()
    check_withdrawn(prefill, first)


def test_a_body_whose_numbers_became_doubles_is_still_one_sequence(fleet):
    front, prefill, decode = fleet
    with closing(front.send(PATH, {"prompt": [1.0, 2.0], "n": 1.0})):
        prefill.next().answer({"kv_transfer_params": OFFER})
        assert decode.next().body["kv_transfer_params"] == OFFER


ADDRESSED = {"do_remote_prefill": True, "disagg": {"ctx_info_endpoint": "127.0.0.1:7400"}}


def in_turn(fleet, body, offer=ADDRESSED, answer=None, path=PATH):
    """Returns the prefill's parameters and the client's answer."""
    front, prefill, decode = fleet
    with closing(front.send(path, body)) as client:
        first = prefill.next()
        assert "at_once" not in first.body["kv_transfer_params"]
        first.answer({"kv_transfer_params": offer})
        second = decode.next()
        assert second.body == body | {"kv_transfer_params": offer}
        second.answer(answer or {})
        return first.body["kv_transfer_params"], json.loads(client.getresponse().read())


def test_once_the_prefills_address_is_known_both_calls_go_at_once(fleet):
    front, prefill, decode = fleet
    in_turn(fleet, {"prompt": "a"})
    with closing(front.send(PATH, {"prompt": "b"})) as client:
        first, second = prefill.next(), decode.next()
        ours, theirs = (call.body["kv_transfer_params"] for call in (first, second))
        assert ours.pop("do_remote_decode") and theirs.pop("do_remote_prefill") and ours == theirs
        assert ours["at_once"] and ours["first_token"] and ours["disagg"]["ctx_info_endpoint"] == "127.0.0.1:7400"
        second.answer({"text": "c"})
        first.answer({"kv_transfer_params": ADDRESSED | {"at_once": True}})
        assert json.loads(client.getresponse().read()) == {"text": "c"}


@pytest.mark.parametrize("has_failed", [False, True])
def test_the_decoder_is_called_again_if_the_prefill_did_not_go_at_once(fleet, has_failed):
    front, prefill, decode = fleet
    in_turn(fleet, {"prompt": "a"})
    with closing(front.send(PATH, {"prompt": "b"})) as client:
        first, early = prefill.next(), decode.next()
        if has_failed:
            early.answer({}, 500)
        first.answer({"kv_transfer_params": OFFER})
        second = decode.next()
        assert has_failed or early.was_aborted()
        assert second.body["kv_transfer_params"] == OFFER
        second.answer({})
        assert client.getresponse().status == 200


def fail_in_the_stream(call):
    call.begin()
    call.write(b'data: {"error": {"message": "Internal server error", "code": 500}}\n\n')


@pytest.mark.parametrize("fail", [lambda call: call.answer({}, 500), fail_in_the_stream])
def test_after_a_load_that_fails_at_once_the_calls_are_a_stock_routers(fleet, fail):
    front, prefill, decode = fleet
    in_turn(fleet, {"prompt": "a"})
    with closing(front.send(PATH, {"prompt": "b"})) as client:
        prefill.next().answer({"kv_transfer_params": ADDRESSED | {"at_once": True}})
        fail(decode.next())
        again = prefill.next()
        assert "at_once" not in again.body["kv_transfer_params"]
        again.answer({"kv_transfer_params": ADDRESSED})
        decode.next().answer({"text": "c"})
        assert json.loads(client.getresponse().read()) == {"text": "c"}
    assert not in_turn(fleet, {"prompt": "d"})[0]["first_token"]


def test_an_adapter_is_loaded_on_both_servers(fleet):
    front, *servers = fleet
    with closing(front.send("/v1/load_lora_adapter", {"lora_name": "a"})) as client:
        for server in servers:
            server.next().answer({})
        assert client.getresponse().status == 200


def test_a_prefill_that_fails_at_once_aborts_the_decoder(fleet):
    front, prefill, decode = fleet
    in_turn(fleet, {"prompt": "a"})
    with closing(front.send(PATH, {"prompt": "b"})) as client:
        first, early = prefill.next(), decode.next()
        first.answer({}, 400)
        assert client.getresponse().status == 400
    assert early.was_aborted()
    prefill.next().answer({})


@pytest.mark.parametrize("keys", [{"n": 2}, {"prompt": ["a", "b"]}, {"prompt": [[1], [2]]}])
def test_several_sequences_go_in_turn(fleet, keys):
    in_turn(fleet, {"prompt": "a"})
    in_turn(fleet, {"prompt": "a"} | keys)


def test_data_parallel_prefills_are_called_in_turn(fleet):
    for _ in range(2):
        in_turn(fleet, {"prompt": "a"}, ADDRESSED | {"one_of_several_engines": True})


def test_the_proxy_vouches_for_the_first_token_unless_it_hides_min_tokens(fleet):
    assert in_turn(fleet, {"prompt": "a"}, OFFER)[0]["first_token"]
    assert not in_turn(fleet, {"prompt": "a", "min_tokens": 3}, OFFER)[0]["first_token"]


def test_a_decoders_history_goes_to_the_chats_next_prefill_and_not_to_the_client(fleet):
    def chat(*texts, answer=None):
        body = {"messages": [{"role": "user", "content": text} for text in texts]}
        return in_turn(fleet, body, OFFER, answer, "/v1/chat/completions")

    history = {"disagg_history": {"disagg_request_id": 5}}
    assert chat("one", answer={"id": 1, "kv_transfer_params": history})[1] == {"id": 1, "kv_transfer_params": None}
    assert "disagg_history" not in chat("another", "answer", "two")[0]
    assert chat("one", "answer", "two")[0]["disagg_history"] == history["disagg_history"]
    assert "disagg_history" not in chat("one", "answer", "again")[0]


@pytest.mark.parametrize(
    ("path", "body"),
    [(PATH, {"use_beam_search": True}), (PATH, {"truncate_prompt_tokens": -1}), ("/v1/responses", {"input": "a"})],
)
def test_what_is_not_divided_goes_to_the_decoder_alone(fleet, path, body):
    front, _, decode = fleet
    with closing(front.send(path, body)):
        call = decode.next()
        assert (call.path, call.body) == (path, body)
    assert front.call("/metrics?name=x") == (200, json.dumps({"path": "/metrics?name=x"}))


@pytest.mark.parametrize("sick", ["prefill", "decode"])
def test_the_proxy_is_healthy_if_both_servers_are(fleet, sick):
    front, prefill, decode = fleet
    assert front.call("/health")[0] == 200
    (prefill if sick == "prefill" else decode).is_healthy = False
    status, text = front.call("/health")
    assert (status, f"the {sick} server" in text) == (503, True)


@pytest.mark.parametrize("path", [PATH, "/v1/responses"])
@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[" * 100_000, 400),
        ([], 400),
        ({"kv_transfer_params": OFFER}, 400),
        ({"vllm_xargs": {"kv_transfer_params": "x"}}, 400),
        ({"sampling_params": {"extra_args": {"kv_transfer_params": "x"}}}, 400),
        (json.dumps({"kv_transfer_params": OFFER}).encode("utf-16"), 400),
        (b'{"sampling_params": {"\xed\xa0\x80": 1, "extra_args": {"kv_transfer_params": 1}}}', 400),
        (b" " * ((64 << 20) + 1), 413),
    ],
    ids=[
        "cut short",
        "deep",
        "list",
        "parameters",
        "hidden parameters",
        "deeper parameters",
        "UTF-16",
        "half a character",
        "huge",
    ],
)
def test_a_bad_body_reaches_no_server(fleet, path, body, status):
    assert fleet[0].call(path, body)[0] == status


def test_requests_beyond_the_limit_are_turned_away(fleet):
    front, _, decode = fleet
    with closing(front.send("/tokenize", {})), closing(front.send("/tokenize", {})):
        decode.next(), decode.next()
        status, text = front.call(PATH, {"n": 2})
    assert (status, "at most 2" in text) == (503, True)
