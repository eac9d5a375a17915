"""What a rank's senders and receivers work with."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg import InvalidError, RequestParams, Transceiver
from disagg._plugins.weights import Weights

from ._aux import AuxRows
from ._cache import Cache
from ._metrics import Series


@dataclass(frozen=True)
class Rank:
    transceiver: Transceiver
    cache: Cache
    aux: AuxRows
    weights: Weights | None
    """There are none to watch if the operator vouches for them."""
    series: Series | None

    def params(self, prefill: RequestParams, room: int | None, prompt: Sequence[int]) -> RequestParams:
        """The router calls both servers at once, and gives them one random number, the room."""
        self.check_weights()
        # SGLang's decoder takes a room of 0 for metadata that has not arrived, and would wait for ever.
        if room is None or not 0 < room < 2**63:
            raise InvalidError(f"`bootstrap_room` must be from 1 to 2^63 - 1, not {room}")
        try:
            return prefill.with_id(room).with_prompt(prompt).generation_first()
        except OverflowError:
            raise InvalidError("a token's id must be from 0 to 2^32 - 1") from None

    def check_weights(self) -> None:
        """An update may also come while a request is open."""
        if self.weights:
            self.weights.check()
