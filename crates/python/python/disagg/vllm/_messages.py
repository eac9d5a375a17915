"""What the scheduler and its workers tell one another."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ._layout import BlockTables


@dataclass
class FirstToken:
    """The token that the prefill sampled."""

    id: int
    details: bytes
    """How it was sampled, and its log-probabilities."""


@dataclass
class Open:
    """Begin an offer of `tokens` tokens."""

    request: str
    params: str
    tokens: int
    history: list[int] | None = None
    """The tokens themselves, if a receiver may take any prefix of them."""


@dataclass
class Send:
    """Add some tokens to an offer."""

    request: str
    tokens: range
    tables: BlockTables
    is_computed: bool
    """If not, this very step computes them."""
    step: int | None = None
    """The step that computed the last of them, if that is known."""


@dataclass
class Finish:
    """An offer is whole. Report it once its blocks are released."""

    request: str
    first_token: FirstToken | None = None
    keep_seconds: float = 0


@dataclass
class CancelOffer:
    """End an offer. Unless it was finished, vLLM has freed its blocks, and wants no report."""

    request: str


@dataclass
class Claim:
    """Keep the sender's lease alive while a request queues."""

    request: str
    params: str


@dataclass
class Load:
    """Grant blocks to a claim. Without a claim it fails."""

    request: str
    pin: int
    tokens: range
    """Those before it are in the prefix cache."""
    tables: BlockTables
    needs_zeroing: bool
    is_optional: bool
    """If so, vLLM is not told of a failure, and the scheduler's half has the tokens computed."""


@dataclass
class CancelLoad:
    """End a claim or a load, on both sides."""

    request: str


@dataclass
class Decline:
    """Free an offer that will not be loaded."""

    params: str


Order = Open | Send | Finish | CancelOffer | Claim | Load | CancelLoad | Decline


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]
    step: int | None = None
    """This step's number, if a later `Send` may name it."""


@dataclass
class Ending:
    """What became of one worker's part of an offer or a load."""

    request: str
    error: str | None
    """The name of its class."""
    bytes: int = 0
    path: str | None = None
    seconds: float = 0
    first_token: FirstToken | None = None


@dataclass
class Reports(KVConnectorWorkerMetadata):
    offers: list[Ending] = field(default_factory=list)
    loads: list[Ending] = field(default_factory=list)
    released_pins: Counter[int] = field(default_factory=Counter)
    """For each load's pin, how many more workers say that nothing can reach its blocks."""
    fallbacks: int = 0

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Reports":
        assert isinstance(other, Reports)
        return Reports(
            self.offers + other.offers,
            self.loads + other.loads,
            self.released_pins + other.released_pins,
            self.fallbacks + other.fallbacks,
        )


@dataclass
class Introduction(KVConnectorHandshakeMetadata):
    """What the workers have found out at start."""

    params: str
    """The request parameters that name this instance, as JSON."""
    keeps_every_token: bool
    """Whether the cache of some tokens is also the cache of each of their prefixes."""
    has_state: bool
    """Whether some layer has one slot for a request, which each step overwrites."""
