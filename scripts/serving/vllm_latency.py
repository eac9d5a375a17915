"""Times the first and second token of one vLLM server, and of a pair under disagg and under NixlConnector.

All share one GPU. The rows take turns within each round, and every prompt is new. Unless a row says otherwise, this
program is the router. It prints a table in Markdown, and writes the samples for `vllm_latency_chart.py`.
"""

import argparse
import json
import random
import secrets
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import vllm_fleet as fleet
from processes import Server, free_port
from vllm_fleet import VllmServer

PATH = "/v1/completions"
LENGTHS = (128, 2048, 8192)
FLAGS = "--load-format dummy --max-model-len 8448 --max-num-seqs 32 --gpu-memory-utilization 0.05"
CACHE_BYTES = 3 << 30
# Without these, NIXL takes seconds over a long prompt.
NIXL_AT_ITS_BEST = {"NIXL_UCX_SGL_ENABLE": "1", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
BUSY_CLIENTS, BUSY_TOKENS = 2, 4096

DECODE = {"max_tokens": 3, "stream": True}
PREFILL = {"max_tokens": 1}

Call = Callable[[bytes], HTTPConnection]
"""Sends a prompt on its way, and returns the connection on which its tokens come."""


def new_prompt(tokens: int) -> bytes:
    return json.dumps(random.choices(range(4, 4096), k=tokens)).encode()


def body(prompt: bytes, keys: dict[str, Any], transfer: object = None) -> bytes:
    rest = json.dumps(
        keys | {"temperature": 0, "ignore_eos": True} | ({"kv_transfer_params": transfer} if transfer else {})
    )
    return b'{"prompt":%b,%b' % (prompt, rest[1:].encode())


@dataclass
class Pair:
    prefill: VllmServer
    decode: VllmServer

    def __post_init__(self) -> None:
        self._endpoint = None
        self._unread: HTTPConnection | None = None

    def in_turn(self, prompt: bytes) -> HTTPConnection:
        offer = self.prefill.ask(PATH, body(prompt, PREFILL, {"do_remote_decode": True}))["kv_transfer_params"]
        self._endpoint = offer.get("disagg", {}).get("ctx_info_endpoint")
        return self.decode.send(PATH, body(prompt, DECODE, offer))

    def at_once(self, prompt: bytes) -> HTTPConnection:
        named = {"disagg_request_id": secrets.randbits(53), "ctx_info_endpoint": self._endpoint}
        transfer = {"disagg": named, "at_once": True, "first_token": True}
        self._unread = self.prefill.send(PATH, body(prompt, PREFILL, transfer | {"do_remote_decode": True}))
        return self.decode.send(PATH, body(prompt, DECODE, transfer | {"do_remote_prefill": True}))


def whole(server: Server, prompt: bytes) -> HTTPConnection:
    return server.send(PATH, body(prompt, DECODE))


def two_tokens_ms(call: Call, tokens: int) -> list[float]:
    prompt = new_prompt(tokens)
    times: list[float] = []
    began = time.perf_counter()
    with closing(call(prompt)) as connection:
        for line in connection.getresponse():
            now = time.perf_counter()
            if line.startswith(b"data: {"):
                # Each of the tokenizer's words has one "t", and an event may have several words.
                times += [1000 * (now - began)] * json.loads(line[5:])["choices"][0]["text"].count("t")
    assert len(times) == DECODE["max_tokens"], f"only {len(times)} tokens came"
    # Let the engines go idle again.
    time.sleep(0.02)
    return times[:2]


@contextmanager
def kept_busy(server: Server) -> Iterator[None]:
    is_over = threading.Event()
    prompt = new_prompt(BUSY_TOKENS)

    def ask() -> None:
        while not is_over.is_set():
            server.ask(PATH, body(prompt, PREFILL | {"cache_salt": secrets.token_hex()}))

    clients = [threading.Thread(target=ask) for _ in range(BUSY_CLIENTS)]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        is_over.set()
        for client in clients:
            client.join()


def measure(alone: Server, ours: Pair, nixl: Pair, proxy: Server, rounds: int) -> dict[str, dict[int, list[Any]]]:
    rows: dict[str, Call] = {
        "One server": partial(whole, alone),
        "NixlConnector, in turn": nixl.in_turn,
        "disagg, in turn": ours.in_turn,
        "disagg, at once": ours.at_once,
        "disagg, at once, through its proxy": partial(whole, proxy),
    }
    samples: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for tokens in LENGTHS:
        for call in 2 * list(rows.values()):
            two_tokens_ms(call, tokens)
        for name in rounds * list(rows):
            samples[name][tokens].append(two_tokens_ms(rows[name], tokens))
    for name, pair in 3 * [("NixlConnector", nixl), ("disagg", ours)]:
        with kept_busy(pair.prefill):
            for tokens in rounds // 3 * LENGTHS:
                samples[f"{name}, in turn, busy prefiller"][tokens].append(two_tokens_ms(pair.in_turn, tokens))
    for pair in ours, nixl:
        counts = pair.decode.prompt_tokens()
        assert counts["computed"] < counts["loaded"] / 1000, f"{pair.decode.log.stem} has prefilled: {counts}"
    return samples


def table(samples: dict[str, dict[int, list[Any]]], token: int) -> str:
    def cell(times: list[list[float]]) -> str:
        low, median, high = statistics.quantiles([two[token] for two in times], n=4)
        return f"{median:.1f} ({low:.0f}-{high:.0f})"

    lines = [[("First", "Second")[token] + " token, ms", *(f"{tokens:,}" for tokens in LENGTHS)], ["---"] * 4]
    lines += [[name, *map(cell, row.values())] for name, row in samples.items()]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder `8b` of tiny_models.py")
    parser.add_argument("out", type=Path, help="a folder for the logs and latency.json")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    with ExitStack() as stack:

        def serve(name: str, transfer: dict[str, Any] | None, **environment: str) -> VllmServer:
            flags = [*FLAGS.split(), "--kv-cache-memory-bytes", str(CACHE_BYTES)]
            return stack.enter_context(
                fleet.serve(arguments.out / f"{name}.log", arguments.model, transfer, flags, environment)
            )

        def serve_nixl(role: str) -> VllmServer:
            port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            return serve(f"nixl-{role}", {"kv_connector": "NixlConnector", "kv_role": role}, **port | NIXL_AT_ITS_BEST)

        roles = "kv_producer", "kv_consumer"
        alone = serve("alone", None)
        ours = Pair(*(serve(f"disagg-{role}", fleet.DISAGG | {"kv_role": role}) for role in roles))
        nixl = Pair(*map(serve_nixl, roles))
        proxy = stack.enter_context(fleet.proxy(arguments.out, ours.prefill.url, ours.decode.url))
        for server in alone, ours.prefill, ours.decode, nixl.prefill, nixl.decode, proxy:
            server.ready()
        samples = measure(alone, ours, nixl, proxy, arguments.rounds)
    (arguments.out / "latency.json").write_text(json.dumps(samples))
    print(table(samples, 0), table(samples, 1), sep="\n\n")


if __name__ == "__main__":
    main()
