"""Moves a request's paged KV cache from the ranks that ran prefill to the ranks that will decode.

**An outcome and the release of pages are two events.** A failure or a cancel is reported at once, while a peer may
still be writing. Pages from a `KvCacheManager` return by themselves; reuse plain block ids only once they are
*released*.

`Transceiver` has sessions to wait for or await, and `KvCacheTransceiver` has TensorRT-LLM's blocking calls. Every wait
releases the GIL and answers Ctrl-C. Warnings go to stderr, or where `log_to` says; `DISAGG_LOG=debug` adds more.
"""

import atexit

from ._errors import (
    CancelledError,
    CorruptError,
    DeviceError,
    DuplicateError,
    Error,
    ExhaustedError,
    InvalidError,
    MismatchError,
    MissingError,
    PeerLostError,
    ProtocolError,
    ShutdownError,
    TimeoutError,
    UnavailableError,
    UntrustedError,
)
from ._logging import log_to
from ._native import (
    Aux,
    Buffer,
    BufferTensor,
    Grant,
    Holding,
    KvCache,
    KvCacheManager,
    KvCacheTransceiver,
    KvSlice,
    Model,
    Pages,
    Pending,
    ProgressWord,
    Received,
    Receiver,
    Request,
    RequestParams,
    RxSession,
    Session,
    Settings,
    Signal,
    Status,
    TcpGroup,
    Tensor,
    Transceiver,
    TransferStatus,
    TxSession,
    __version__,
    _shut_all_down,
)
from ._protocols import DType, RankGroup

__all__ = [
    "Aux",
    "Buffer",
    "BufferTensor",
    "CancelledError",
    "CorruptError",
    "DType",
    "DeviceError",
    "DuplicateError",
    "Error",
    "ExhaustedError",
    "Grant",
    "Holding",
    "InvalidError",
    "KvCache",
    "KvCacheManager",
    "KvCacheTransceiver",
    "KvSlice",
    "MismatchError",
    "MissingError",
    "Model",
    "Pages",
    "PeerLostError",
    "Pending",
    "ProgressWord",
    "ProtocolError",
    "RankGroup",
    "Received",
    "Receiver",
    "Request",
    "RequestParams",
    "RxSession",
    "Session",
    "Settings",
    "ShutdownError",
    "Signal",
    "Status",
    "TcpGroup",
    "Tensor",
    "TimeoutError",
    "Transceiver",
    "TransferStatus",
    "TxSession",
    "UnavailableError",
    "UntrustedError",
    "__version__",
    "log_to",
]

atexit.register(_shut_all_down)
