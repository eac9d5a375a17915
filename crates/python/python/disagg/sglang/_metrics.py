"""A rank's series in SGLang's `/metrics`."""

from prometheus_client import Counter

from disagg import CancelledError, Error, MissingError, Status, Transceiver
from disagg._plugins.fallbacks import Fallbacks


class Series:
    def __init__(self, labels: dict[str, str], transceiver: Transceiver) -> None:
        """`labels` are those of SGLang's own series for this rank."""

        def counter(name: str, text: str, *more: str) -> Counter:
            # SGLang reads every process's series from files, so none needs a registry.
            return Counter(f"sglang:disagg_{name}", text, [*labels, *more], registry=None)

        self._labels = list(labels.values())
        self._links = Fallbacks(transceiver)
        self._bytes = counter("bytes", "Bytes of the transfers that succeeded.", "path")
        failed = counter("failed_transfers", "Transfers that failed, other than by an abort or their lease's end.")
        expired = counter("expired_leases", "Requests that the other side did not get in time.")
        fallbacks = counter("fallbacks", "Links that were made over a slower transport or path than they should have.")
        # A series that is missing until its first event would hide that event from an alert.
        self._failed = failed.labels(*self._labels)
        self._expired = expired.labels(*self._labels)
        self._fallbacks = fallbacks.labels(*self._labels)

    def count(self, status: Status | None, error: Error | None) -> None:
        if isinstance(error, MissingError):
            self._expired.inc()
        elif error and not isinstance(error, CancelledError):
            self._failed.inc()
        elif status and status.path and status.state == "fully_transferred" and not error:
            self._bytes.labels(*self._labels, status.path).inc(status.bytes)
        self._fallbacks.inc(self._links.take_new())
