"""One exception for each kind of failure, with the message that Rust gives."""

from typing import ClassVar, Literal

from . import _native


class Error(Exception):
    """Any failure of disagg's."""

    kind: ClassVar[str] = "other"

    @property
    def remedy(self) -> Literal["retry_here", "retry_elsewhere", "recompute", "give_up"]:
        """What to do about a request that failed so."""
        return _native._remedy(self)


class InvalidError(Error, ValueError):
    """An argument, a setting or a file is wrong."""

    kind = "invalid"


class MismatchError(Error):
    """The two sides differ in something that is never converted."""

    kind = "mismatch"


class ExhaustedError(Error):
    """A pool, a queue or the aux slots are full."""

    kind = "exhausted"


class DuplicateError(Error):
    """The request is already open on this rank."""

    kind = "duplicate"


class UnavailableError(Error):
    """A library, a device or a transport is not there."""

    kind = "unavailable"


class PeerLostError(Error):
    """The peer cannot be reached, has exited, or has stopped answering."""

    kind = "peer_lost"


class TimeoutError(Error):
    """A deadline of the settings passed. Python's own `TimeoutError` says only that a wait has been given up."""

    kind = "timeout"


class MissingError(Error):
    """The context side does not hold the request, or not all of what is wanted."""

    kind = "missing"


class CancelledError(Error):
    """One side cancelled or declined the request."""

    kind = "cancelled"


class ProtocolError(Error):
    """The peer sent something that the protocol forbids."""

    kind = "protocol"


class DeviceError(Error):
    """The GPU or the operating system failed a call."""

    kind = "device"


class CorruptError(Error):
    """The bytes that arrived do not match their checksum."""

    kind = "corrupt"


class UntrustedError(Error):
    """The peer did not prove the cluster secret, or the settings do not allow its address."""

    kind = "untrusted"


class ShutdownError(Error):
    """The transceiver is draining, or has shut down."""

    kind = "shutdown"


_CLASSES = {subclass.kind: subclass for subclass in Error.__subclasses__()}
# Tracebacks and pickles should give their public names.
for _class in Error, *_CLASSES.values():
    _class.__module__ = "disagg"


def _of_kind(kind: str, message: str) -> Error:
    return _CLASSES.get(kind, Error)(message)
