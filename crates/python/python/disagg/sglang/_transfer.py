"""What a sender and a receiver have in common: one session, and how its failure reaches SGLang."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from disagg import CancelledError, Error, Session

from ._rank import Rank

_Session = TypeVar("_Session", bound=Session)


class Transfer(Generic[_Session]):
    def __init__(self, rank: Rank, bootstrap_room: int) -> None:
        self.bootstrap_room = bootstrap_room
        self._rank = rank
        self._is_counted = False
        self._session: _Session | None = None
        self._own_error: Error | None = None

    @property
    def error(self) -> Error | None:
        if self._own_error or not self._session:
            return self._own_error
        return self._session.status().error

    def fail(self, error: Error) -> None:
        self._own_error = self.error or error
        if self._session:
            self._session.abort(error)

    def abort(self) -> None:
        self.fail(CancelledError(ABORT_REASON_REQUEST))

    def failure_exception(self) -> None:
        """SGLang calls it on every rank, once one of them has reported a failure."""
        error = self.error
        self._count()
        self.abort()
        reason = str(error) if error else "it failed on another rank"
        raise KVTransferError(self.bootstrap_room, reason, is_from_another_rank=error is None)

    def _count(self) -> None:
        if self._rank.series and not self._is_counted:
            self._is_counted = True
            self._rank.series.count(self._session.status() if self._session else None, self.error)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """An exception would end SGLang's scheduler, and every other request with it."""
        try:
            yield
        except Error as error:
            self.fail(error)
