"""One request on one rank of a prefill."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import KVPoll, KVTransferMetric

from disagg import CancelledError, Error, Pages, TxSession

from ._transfer import Transfer

if TYPE_CHECKING:
    from ._manager import Manager


class Sender(Transfer[TxSession]):
    def __init__(self, mgr: "Manager", bootstrap_room: int, **_others: object) -> None:
        super().__init__(mgr.rank, bootstrap_room)
        self.kv_mgr = mgr
        self._prompt_tokens = 0
        self._sent_tokens = 0
        self._aux_row: int | None = None
        self._first_sent_at: float | None = None
        self._next_send_wait_event: Any = None
        """SGLang sets it if the pages of the next `send` may not have been written yet."""

    def open(self, prompt: Sequence[int]) -> None:
        self._prompt_tokens = len(prompt)
        with self._failing_alone():
            transceiver = self._rank.transceiver
            params = self._rank.params(transceiver.params(), self.bootstrap_room, prompt)
            self._session = transceiver.send(params, Pages(len(prompt)))

    def pop_decode_prefix_len(self) -> int:
        """The library skips the decoder's prefix by itself, also where the two sides' pages differ in size."""
        return 0

    def init(self, _pages: int, aux_index: int) -> None:
        self._aux_row = aux_index

    def send(self, kv_indices: Any, state_indices: Any, num_kv_tokens: int) -> None:
        tokens = range(self._sent_tokens, self._sent_tokens + num_kv_tokens)
        self._sent_tokens = tokens.stop
        self._first_sent_at = self._first_sent_at or time.monotonic()
        written, self._next_send_wait_event = self._next_send_wait_event, None
        if not self._session:
            return
        with self._failing_alone():
            self._rank.check_weights()
            cache = self._rank.cache
            pages = cache.pages(self._prompt_tokens, tokens.start, kv_indices, state_indices)
            for piece in cache.slices(tokens, pages, None if cache.registered.device == "cpu" else written):
                self._session.send(piece)
            if tokens.stop == self._prompt_tokens:
                assert self._aux_row is not None
                self._session.finish(self._rank.aux.read(self._aux_row))

    def poll(self) -> int:
        status = self._session and self._session.status()
        if not status or status.error or self._own_error:
            return int(KVPoll.Failed)
        if self._aux_row is None:
            return int(KVPoll.Bootstrapping if status.state == "init" else KVPoll.WaitingForInput)
        return int(KVPoll.Success if status.released else KVPoll.Transferring)

    # Only the first pipeline stage is asked. It hears of another's failure from the decoder.
    poll_pp_consensus = poll_pp_release = poll

    def failed_by_requested_abort(self) -> bool:
        return isinstance(self.error, CancelledError)

    def get_transfer_metric(self) -> Any:
        assert self._session and self._first_sent_at
        seconds = time.monotonic() - self._first_sent_at
        return KVTransferMetric(transfer_latency_s=seconds, transfer_total_bytes=self._session.status().bytes)

    def failure_exception(self) -> None:
        try:
            super().failure_exception()
        finally:
            self.clear()

    def clear(self) -> None:
        """SGLang reuses the pages once this returns, and a later pipeline stage may still be sending from them."""
        if self._session:
            with suppress(Error):
                self._session.outcome().wait()
            self._count()
            # After a failure it would keep them for a retry.
            self._session.cancel()
            self._session.released().wait()
