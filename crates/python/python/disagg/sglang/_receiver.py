"""One request on one rank of a decoder."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import KVPoll

from disagg import CancelledError, Grant, RxSession

from ._transfer import Transfer

if TYPE_CHECKING:
    from ._manager import Manager


class Receiver(Transfer[RxSession]):
    require_staging = False
    supports_host_destination = False
    # With these, SGLang keeps a failed request's pages until the manager says that they are released.
    abort_notified = True
    bootstrap_infos = ()

    def __init__(self, mgr: "Manager", bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr.rank, bootstrap_room)
        self.kv_mgr = mgr
        self._address = bootstrap_addr
        self._prompt: Sequence[int] = ()
        self._aux_row: int | None = None
        self._has_aux = False

    def open(self, prompt: Sequence[int]) -> None:
        self._prompt = prompt

    def init(self, _prefill_dp_rank: int) -> None:
        """The library asks every attention-DP group, and so needs no rank."""
        if self.error:
            return
        with self._failing_alone():
            prefill = self.kv_mgr.prefill_params(self._address)
            self._session = self._rank.transceiver.claim(self._rank.params(prefill, self.bootstrap_room, self._prompt))

    def send_metadata(self, kv_indices: Any, aux_index: int, state_indices: Any, decode_prefix_len: int) -> None:
        self._aux_row = aux_index
        if not self._session:
            return
        self.kv_mgr.granted.setdefault(self.bootstrap_room, []).append(self._session)
        with self._failing_alone():
            pages = self._rank.cache.pages(len(self._prompt), decode_prefix_len, kv_indices, state_indices)
            # SGLang calls this only once no step can still write the pages.
            self._session.grant(Grant(pages, cached_tokens=decode_prefix_len, ready=True))

    def poll(self) -> int:
        if self._session and not self._has_aux and not self.error:
            self._take_aux(self._session)
        if self.error:
            return int(KVPoll.Failed)
        if not self._session:
            return int(KVPoll.Bootstrapping)
        if self._aux_row is None:
            return int(KVPoll.WaitingForInput)
        return int(KVPoll.Success if self._has_aux else KVPoll.Transferring)

    def ensure_abort_notified(self, force_arm: bool = False) -> None:
        self.abort()

    def give_up(self) -> bool:
        """Fails the request here too, if it has not failed yet. Gives whether its pages are safe to reuse by now."""
        if not self.error:
            self.fail(CancelledError("it failed on another rank"))
        return not self._session or self._session.status().released

    def failure_exception(self) -> None:
        if self.error and not isinstance(self.error, CancelledError):
            # The prefill's name may stand for another address by now.
            self.kv_mgr.prefill_info_table.pop(self._address, None)
        super().failure_exception()

    def clear(self) -> None:
        if not self._session:
            return
        self._count()
        self._session.cancel()
        others = [other for other in self.kv_mgr.granted.pop(self.bootstrap_room, []) if other is not self._session]
        if others:
            self.kv_mgr.granted[self.bootstrap_room] = others

    def _take_aux(self, session: RxSession) -> None:
        if self._aux_row is not None and session.status().state == "fully_transferred":
            with self._failing_alone():
                self._rank.check_weights()
                self._rank.aux.write(self._aux_row, session.wait().aux)
                self._has_aux = True
