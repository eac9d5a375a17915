"""Serves vLLM's completion APIs, with each prompt prefilled on one server and decoded on another."""

import argparse
import asyncio
import json
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector, hdrs, web
from aiohttp.typedefs import Handler

_log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 << 20
_CONNECT_SECONDS = 10

_ONE_TOKEN = {"max_tokens": 1, "stream": False}
_DECODE_ONLY = ("max_completion_tokens", "min_tokens", "stream_options")

_Body = dict[str, Any]


class _Proxy:
    def __init__(self, prefill: str, decode: str, max_requests: int, timeout: float) -> None:
        self._prefill, self._decode = prefill.rstrip("/"), decode.rstrip("/")
        self._max_requests, self._timeout = max_requests, timeout
        self._open = 0
        self._withdrawals: set[asyncio.Task[None]] = set()

    def application(self) -> web.Application:
        """Run it with `handler_cancellation`, or it will not notice that a client has left."""
        application = web.Application(client_max_size=_MAX_BODY_BYTES)
        application.cleanup_ctx.append(self._connections)
        application.router.add_post("/v1/completions", partial(self._admit, self._complete))
        application.router.add_post("/v1/chat/completions", partial(self._admit, self._complete))
        application.router.add_get("/v1/models", partial(self._admit, self._models))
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

    async def _models(self, request: web.Request) -> web.StreamResponse:
        async with self._client.get(self._decode + request.path, headers=_credentials(request)) as answer:
            return await _relay(request, answer)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = _object(await request.read())
        if body is None:
            return _error(400, "the body must be a JSON object")
        extras = body.get("vllm_xargs")
        if "kv_transfer_params" in body or (isinstance(extras, dict) and "kv_transfer_params" in extras):
            return _error(400, "kv_transfer_params are the proxy's to set")
        if not _is_one_sequence(body):
            return await self._generate(request, body)

        # The id is ours, so that we can withdraw a prefill whose answer never came.
        transfer, decoded = {"disagg": {"disagg_request_id": secrets.randbits(53)}}, False
        prefill = {key: value for key, value in body.items() if key not in _DECODE_ONLY} | _ONE_TOKEN
        prefill["kv_transfer_params"] = {"do_remote_decode": True, **transfer}
        try:
            async with self._post(self._prefill + request.path, request, prefill) as answer:
                if answer.status != 200:
                    return await _relay(request, answer)
                offer = _object(await answer.read())
            if offer is None:
                return _error(502, "the prefill's answer is no JSON object")
            response = await self._generate(request, body | {"kv_transfer_params": offer.get("kv_transfer_params")})
            decoded = response.status == 200 and request.transport is not None and not request.transport.is_closing()
            return response
        finally:
            if not decoded:
                withdrawal = asyncio.create_task(self._withdraw(request, transfer))
                self._withdrawals.add(withdrawal)
                withdrawal.add_done_callback(self._withdrawals.remove)

    async def _generate(self, request: web.Request, body: _Body) -> web.StreamResponse:
        async with self._post(self._decode + request.path, request, body) as answer:
            return await _relay(request, answer)

    async def _withdraw(self, request: web.Request, transfer: _Body) -> None:
        """Closing a connection aborts its request, but misses blocks that are between the two servers."""
        body = {"prompt": [0], "kv_transfer_params": {"withdraw": True, **transfer}} | _ONE_TOKEN
        try:
            async with self._post(self._prefill + "/v1/completions", request, body) as answer:
                answer.raise_for_status()
                await answer.read()
        except (ClientError, TimeoutError) as error:
            _log.warning("A prefill could not be withdrawn, so it may keep its blocks for a lease: %s", error)

    @asynccontextmanager
    async def _post(self, url: str, request: web.Request, body: _Body) -> AsyncIterator[ClientResponse]:
        async with self._client.post(url, json=body, headers=_credentials(request)) as answer:
            yield answer


def _object(text: bytes) -> _Body | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _is_one_sequence(body: _Body) -> bool:
    """One prefill can be claimed once, and vLLM makes an engine request of each prompt, sample and beam."""
    prompt = body.get("prompt")
    several_prompts = isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)
    return body.get("n") in (None, 1) and not (several_prompts or body.get("use_beam_search"))


def _credentials(request: web.Request) -> list[tuple[str, str]]:
    return [(hdrs.AUTHORIZATION, value) for value in request.headers.getall(hdrs.AUTHORIZATION, [])]


async def _relay(request: web.Request, answer: ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status)
    response.content_type = answer.content_type
    try:
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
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
    flags = parser.parse_args()
    proxy = _Proxy(flags.prefill, flags.decode, flags.max_requests, flags.timeout)
    web.run_app(proxy.application(), host=flags.host, port=flags.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
