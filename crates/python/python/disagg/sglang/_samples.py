"""Lets a request ask for several samples.

SGLang turns such a request into one that caches the prompt and one for each sample. It would give them all one room, and
so refuses it. Both servers make them in the same order, so each can have a room that follows from its place in that order.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from typing import Any

# A prefill picks the attention-DP group by the room's remainder, and the samples must follow their cached prompt. Every
# usual number of groups divides this one.
_GROUP_COUNTS = 720720 * 16


def allow(manager: Any, request: Any) -> None:
    """`manager` is SGLang's tokenizer manager."""
    for index in range(request.batch_size):
        prompt = request[index]
        # A bad room stays as it is, and fails each sample by name. SGLang's copies of the prompt share the iterator.
        if isinstance(prompt.bootstrap_room, int) and prompt.bootstrap_room > 0:
            prompt.disagg_rooms = _rooms_after(prompt.bootstrap_room)
    if "_send_one_request" not in vars(manager):
        manager._send_one_request = _giving_rooms(manager, manager._send_one_request)


def _rooms_after(room: int) -> Iterator[int]:
    """SGLang itself counts up from a room for a batch's prompts, so these must lie elsewhere."""
    for number in count():
        digest = hashlib.sha256(f"{room} {number}".encode()).digest()
        multiple = 1 + int.from_bytes(digest[:8], "little") % (2**63 // _GROUP_COUNTS - 1)
        yield multiple * _GROUP_COUNTS + room % _GROUP_COUNTS


def _giving_rooms(manager: Any, send: Callable[[Any], Awaitable[None]]) -> Callable[[Any], Awaitable[None]]:
    def give_and_send(tokenized: Any) -> Awaitable[None]:
        state = manager.rid_to_state.get(tokenized.rid)
        rooms = state and getattr(state.obj, "disagg_rooms", None)
        if rooms:
            tokenized.bootstrap_room = next(rooms)
        return send(tokenized)

    return give_and_send
