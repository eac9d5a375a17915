"""Serves vLLM's APIs, with each prompt prefilled on one server and decoded on another."""

import argparse
import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector, hdrs, web
from aiohttp.typedefs import Handler

from ._conversations import Conversations

_log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 << 20
_CONNECT_SECONDS = 10
# A decoder that is called at once holds blocks until the prefill ends. Behind a queue that would win nothing.
_MOST_PREFILLS_AHEAD = 4

# Servers whose settings differ may disagree on what moves at once. After a failure they get a stock router's calls.
_CAUTIOUS_SECONDS = 600

_ONE_TOKEN = {"max_tokens": 1, "stream": False}
_DECODE_ONLY = ("max_completion_tokens", "min_tokens", "stream_options")
_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
_STREAMED_FAILURE = re.compile(rb'data: {"error":.*"code": ?500')
_FOR_BOTH_SERVERS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
# These describe one connection, and not the request or its answer.
_HOP_HEADERS = {"connection", "content-encoding", "content-length", "expect", "host", "keep-alive", "transfer-encoding"}

_Body = dict[str, Any]
"""A client's values stay raw, since parsing a long prompt and writing it twice would take a millisecond."""


class _Proxy:
    def __init__(self, prefill: str, decode: str, max_requests: int, timeout: float, calls_at_once: bool) -> None:
        self._prefill = prefill.rstrip("/")
        self._decode = decode.rstrip("/")
        self._max_requests = max_requests
        self._timeout = timeout
        self._calls_at_once = calls_at_once
        self._endpoint: str | None = None
        """The prefill's transceiver, as of its last answer."""
        self._cautious_until = 0.0
        self._open = 0
        self._prefills = 0
        self._withdrawals: set[asyncio.Task[None]] = set()
        self._conversations = Conversations()

    def application(self) -> web.Application:
        """Run it with `handler_cancellation`, or it will not notice that a client has left."""
        application = web.Application(client_max_size=_MAX_BODY_BYTES)
        application.cleanup_ctx.append(self._connections)
        application.router.add_post("/v1/completions", partial(self._admit, self._complete))
        application.router.add_post("/v1/chat/completions", partial(self._admit, self._complete))
        application.router.add_get("/health", self._health)
        application.router.add_route("*", "/{path:.*}", partial(self._admit, self._pass_on))
        return application

    async def _connections(self, _: web.Application) -> AsyncIterator[None]:
        timeout = ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=self._timeout)
        # A connection is not used twice, since a server may close an idle one just as a request sets out.
        async with ClientSession(connector=TCPConnector(limit=0, force_close=True), timeout=timeout) as self._client:
            yield
            await asyncio.gather(*self._withdrawals)

    async def _admit(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        if self._open + len(self._withdrawals) >= self._max_requests:
            return _error(503, f"the proxy serves at most {self._max_requests} requests at once")
        self._open += 1
        try:
            return await handler(request)
        except (ClientError, TimeoutError) as error:
            return _error(502, f"a server did not answer: {error}")
        finally:
            self._open -= 1

    async def _health(self, _: web.Request) -> web.StreamResponse:
        for name, server in ("prefill", self._prefill), ("decode", self._decode):
            try:
                async with self._client.get(server + "/health", timeout=ClientTimeout(_CONNECT_SECONDS)) as answer:
                    answer.raise_for_status()
            except (ClientError, TimeoutError) as error:
                return _error(503, f"the {name} server is not healthy: {error}")
        return web.Response()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        data = await request.read()
        # vLLM's own reader takes more than strict JSON, such as UTF-16, so what we cannot read must not pass as JSON.
        body = _object(data)
        if body is None and data and "json" in request.headers.get(hdrs.CONTENT_TYPE, "json").lower():
            return _error(400, "the body must be a JSON object")
        if body and _has_transfer_params(body):
            return _error(400, "kv_transfer_params are the proxy's to set")
        if body and request.path in _FOR_BOTH_SERVERS:
            async with await self._post(self._prefill, request, body) as answer:
                if answer.status != 200:
                    return await _relay(request, answer)
                # Leaving an answer unread would hang up on the server while it still writes.
                await answer.read()
        url = self._decode + request.rel_url.raw_path_qs
        call = self._client.request(request.method, url, data=data, headers=_headers(request), allow_redirects=False)
        async with call as answer:
            return await _relay(request, answer)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = _object(await request.read())
        if body is None:
            return _error(400, "the body must be a JSON object")
        if _has_transfer_params(body):
            return _error(400, "kv_transfer_params are the proxy's to set")
        # Truncating to the model's length would cut the prefill's prompt elsewhere, since that asks for one token.
        if _value(body, "use_beam_search") or _value(body, "truncate_prompt_tokens") == -1:
            return await self._generate(request, body, await self._post(self._decode, request, body))

        # The id is ours, so that we can withdraw a prefill whose answer never came.
        named = {"disagg_request_id": secrets.randbits(53)}
        is_decoded = False
        try:
            response = await self._divide(request, body, named)
            is_decoded = response.status == 200 and request.transport is not None and not request.transport.is_closing()
            return response
        finally:
            if not is_decoded:
                withdrawal = asyncio.create_task(self._withdraw(request, named))
                self._withdrawals.add(withdrawal)
                withdrawal.add_done_callback(self._withdrawals.remove)

    async def _divide(self, request: web.Request, body: _Body, named: _Body) -> web.StreamResponse:
        is_cautious = time.monotonic() < self._cautious_until
        # The prefill is not told of `min_tokens`, so with that its token could be one that the decoder must not give.
        transfer: _Body = {"disagg": named, "first_token": not is_cautious and not _value(body, "min_tokens")}
        if is_cautious or not self._endpoint or self._prefills >= _MOST_PREFILLS_AHEAD or not _is_one_sequence(body):
            return await self._decode_in_turn(request, body, await self._run_prefill(request, body, transfer))

        transfer |= {"disagg": named | {"ctx_info_endpoint": self._endpoint}, "at_once": True}
        early_body = body | {"kv_transfer_params": {"do_remote_prefill": True} | transfer}
        async with (
            _started(self._run_prefill(request, body, transfer)) as prefill,
            _started(self._post(self._decode, request, early_body)) as early,
        ):
            offer = await prefill
            has_gone_at_once = isinstance(offer, dict) and offer.get("at_once")
            if has_gone_at_once:
                answer = await early
                beginning = await answer.content.readany()
                if answer.status != 500 and not _STREAMED_FAILURE.match(beginning):
                    return await self._generate(request, body, answer, beginning)
        if not has_gone_at_once:
            return await self._decode_in_turn(request, body, offer)
        _log.warning("A load failed with both calls at once, so they go in turn for %d s", _CAUTIOUS_SECONDS)
        self._cautious_until = time.monotonic() + _CAUTIOUS_SECONDS
        return await self._divide(request, body, named)

    async def _decode_in_turn(self, request: web.Request, body: _Body, offer: object) -> web.StreamResponse:
        if isinstance(offer, web.Response):
            return offer
        answer = await self._post(self._decode, request, body | {"kv_transfer_params": offer})
        return await self._generate(request, body, answer)

    async def _run_prefill(self, request: web.Request, body: _Body, transfer: _Body) -> object:
        """Returns its answer's `kv_transfer_params`, or else the response that the client must get."""
        transfer = {"do_remote_decode": True} | transfer | self._conversations.history(body)
        body = {key: value for key, value in body.items() if key not in _DECODE_ONLY}
        body |= _ONE_TOKEN | {"kv_transfer_params": transfer}
        self._prefills += 1
        try:
            async with await self._post(self._prefill, request, body) as answer:
                text = await answer.read()
        finally:
            self._prefills -= 1
        if answer.status != 200:
            return web.Response(status=answer.status, body=text, content_type=answer.content_type)
        found = _object(text)
        if found is None:
            return _error(502, "the prefill's answer is no JSON object")
        offer = _value(found, "kv_transfer_params")
        if self._calls_at_once and isinstance(offer, dict) and isinstance(offer.get("disagg"), dict):
            self._endpoint = None if offer.get("one_of_several_engines") else offer["disagg"].get("ctx_info_endpoint")
        return offer

    async def _generate(
        self, request: web.Request, body: _Body, answer: ClientResponse, beginning: bytes = b""
    ) -> web.StreamResponse:
        async with answer:
            return await _relay(request, answer, partial(self._conversations.take_history_out, body), beginning)

    async def _withdraw(self, request: web.Request, named: _Body) -> None:
        """Closing a connection aborts its request, but misses blocks that are between the two servers."""
        body = {"prompt": [0], "kv_transfer_params": {"withdraw": True, "disagg": named}} | _ONE_TOKEN
        try:
            async with await self._post(self._prefill, request, body, "/v1/completions") as answer:
                answer.raise_for_status()
                await answer.read()
        except (ClientError, TimeoutError) as error:
            _log.warning("A prefill could not be withdrawn, so it may keep its blocks for a lease: %s", error)

    async def _post(self, server: str, request: web.Request, body: _Body, path: str = "") -> ClientResponse:
        headers = [header for header in _headers(request) if header[0].lower() != "content-type"]
        headers.append((hdrs.CONTENT_TYPE, "application/json"))
        return await self._client.post(
            server + (path or request.rel_url.raw_path_qs), data=msgspec.json.encode(body), headers=headers
        )


@asynccontextmanager
async def _started(call: Coroutine[Any, Any, Any]) -> AsyncIterator[asyncio.Task[Any]]:
    """Runs a call beside the block, and hangs up at the block's end."""
    task = asyncio.create_task(call)
    try:
        yield task
    finally:
        if not task.cancel() and not task.cancelled() and not task.exception():
            answer = task.result()
            if isinstance(answer, ClientResponse):
                answer.close()


def _object(text: bytes | msgspec.Raw) -> _Body | None:
    try:
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return None


def _value(body: _Body, key: str) -> Any:
    try:
        return msgspec.json.decode(body.get(key, b"null"))
    except (ValueError, RecursionError):
        return None


def _has_transfer_params(
    body: _Body, within: tuple[str, ...] = ("vllm_xargs", "sampling_params", "extra_args")
) -> bool:
    """With them, a client could have a server dial any address. An object that we cannot read may have them."""
    for key in within:
        text = bytes(body.get(key, b""))
        if text.startswith(b"{"):
            inner = _object(text)
            if inner is None or _has_transfer_params(inner, ("extra_args",) if key == "sampling_params" else ()):
                return True
    return "kv_transfer_params" in body


def _is_one_sequence(body: _Body) -> bool:
    """A prefill's answer says of only one sequence whether it has gone at once."""
    has_several_prompts = _SEVERAL_PROMPTS.match(body.get("prompt", b"")) or "prompt_embeds" in body
    return _value(body, "n") in (None, 1) and not has_several_prompts


def _headers(message: web.Request | ClientResponse) -> list[tuple[str, str]]:
    return [(name, value) for name, value in message.headers.items() if name.lower() not in _HOP_HEADERS]


async def _relay(
    request: web.Request, answer: ClientResponse, edit: Callable[[bytes], bytes] | None = None, beginning: bytes = b""
) -> web.StreamResponse:
    """`edit` gets whole lines. `beginning` has been read of the answer already."""
    response = web.StreamResponse(status=answer.status, headers=_headers(answer))
    try:
        await response.prepare(request)
        unsent = bytearray()
        chunk = beginning or await answer.content.readany()
        while chunk:
            unsent += chunk
            if not edit or chunk.endswith(b"\n"):
                await response.write(edit(bytes(unsent)) if edit else chunk)
                unsent.clear()
            chunk = await answer.content.readany()
        if edit and unsent:
            await response.write(edit(bytes(unsent)))
    except (ClientError, ConnectionError, TimeoutError):
        # The status has gone out, so only a broken connection can show that the answer is cut short.
        if request.transport:
            request.transport.close()
    return response


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m disagg.vllm.proxy", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--prefill", default="http://127.0.0.1:8100", help="the kv_producer's URL")
    parser.add_argument("--decode", default="http://127.0.0.1:8200", help="the kv_consumer's URL")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on")
    parser.add_argument("--max-requests", type=int, default=1024, help="how many requests may be open at once")
    parser.add_argument("--timeout", type=float, default=600, help="for how many seconds a server may be silent")
    parser.add_argument("--in-turn", action="store_true", help="call the decoder only once the prefill has answered")
    flags = parser.parse_args()
    proxy = _Proxy(flags.prefill, flags.decode, flags.max_requests, flags.timeout, not flags.in_turn)
    web.run_app(proxy.application(), host=flags.host, port=flags.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
