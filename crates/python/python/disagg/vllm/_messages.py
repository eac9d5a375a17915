"""What the scheduler and its workers tell one another with each step."""

from collections import Counter
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

Blocks = list[list[int | None]]
"""Block ids for each of vLLM's cache groups. `None` is a block that has left the window."""


@dataclass
class Offer:
    """Send a finished prefill to whoever claims it."""

    request: str
    params: str
    tokens: int
    blocks: Blocks


@dataclass
class Withdraw:
    """Cancel the offer with this id."""

    id: int


@dataclass
class Claim:
    """Keep the context side's lease alive while a request queues."""

    request: str
    params: str


@dataclass
class Load:
    """Grant blocks to a claim. Without a claim it fails."""

    request: str
    pin: int
    tokens: int
    cached_tokens: int
    blocks: Blocks


@dataclass
class Cancel:
    """End a claim or a load, on both sides."""

    request: str


Order = Offer | Withdraw | Claim | Load | Cancel


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]


@dataclass
class Releases(KVConnectorWorkerMetadata):
    """For each load's pin, how many more workers say that nothing can reach its blocks."""

    pins: Counter[int]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Releases":
        assert isinstance(other, Releases)
        return Releases(self.pins + other.pins)


@dataclass
class Address(KVConnectorHandshakeMetadata):
    """The request parameters that name this instance, as JSON."""

    params: str
