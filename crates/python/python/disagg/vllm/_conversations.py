"""Lets the proxy pass a decoder's offer of its cache to the prefill of the same chat's next turn.

A chat is known by its messages, so clients need no id for it.
"""

import hashlib
from collections import OrderedDict
from typing import Any

import msgspec

_MOST_CHATS = 16384
_KEY = "disagg_history"
_EVENT = b"data: "


class Conversations:
    def __init__(self) -> None:
        self._offers: OrderedDict[bytes, object] = OrderedDict()

    def history(self, body: dict[str, Any]) -> dict[str, object]:
        """What to add to the `kv_transfer_params` of this request's prefill."""
        if self._offers:
            for digest in reversed(_digests(body)):
                if digest in self._offers:
                    return {_KEY: self._offers.pop(digest)}
        return {}

    def take_history_out(self, body: dict[str, Any], lines: bytes) -> bytes:
        """Keeps any offer in these lines of the decoder's answer to `body`. Returns them without it."""
        if _KEY.encode() not in lines:
            return lines
        return b"\n".join(self._edit(body, line) for line in lines.split(b"\n"))

    def _edit(self, body: dict[str, Any], line: bytes) -> bytes:
        text = line.removeprefix(_EVENT)
        try:
            answer = msgspec.json.decode(text)
            offer = answer["kv_transfer_params"][_KEY]
        except (ValueError, TypeError, KeyError):
            return line
        for digest in _digests(body)[-1:]:
            self._offers[digest] = offer
            if len(self._offers) > _MOST_CHATS:
                self._offers.popitem(last=False)
        return line.removesuffix(text) + msgspec.json.encode(answer | {"kv_transfer_params": None})


def _digests(body: dict[str, Any]) -> list[bytes]:
    """One for each prefix of the chat's messages."""
    try:
        messages = msgspec.json.decode(body.get("messages", b"[]"), type=list[Any])
    except (ValueError, RecursionError):
        return []
    digest = hashlib.sha256()
    digests = []
    for message in messages:
        digest.update(msgspec.json.encode(message, order="sorted"))
        digests.append(digest.digest())
    return digests
