"""The connector's series in vLLM's `/metrics`, and its part of vLLM's periodic log line.

The scheduler counts, and vLLM carries the counts to its API server with each step's outputs.
"""

from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ._messages import Ending

_COUNTERS = {
    "failed_loads": "Loads that failed, whether the request then failed or was computed here.",
    "failed_offers": "Offers that failed for another reason than a cancel or the end of their lease.",
    "expired_leases": "Prefills that no decoder claimed in time.",
    "fallbacks": "Links that were made over a slower transport or path than they should have had.",
    "first_tokens": "Requests whose first token came with their cache.",
}
_SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass
class Stats(KVConnectorStats):
    """`data` has the counters, `held_blocks`, and under `transfers` each one's direction, path, bytes and seconds."""

    def count(self, name: str, more: int = 1) -> None:
        if more:
            self.data[name] = self.data.get(name, 0) + more

    def count_offer(self, endings: list[Ending], is_history: bool) -> None:
        errors = {ending.error for ending in endings if ending.error}
        if not errors:
            self._add_transfer("send", endings)
        elif errors == {"MissingError"}:
            # Most conversations end at some turn, so a history that nobody wants is no fault.
            self.count("expired_leases", not is_history)
        elif "CancelledError" not in errors:
            self.count("failed_offers")

    def count_load(self, endings: list[Ending], is_history: bool) -> None:
        errors = {ending.error for ending in endings if ending.error}
        if not errors:
            self._add_transfer("receive", endings)
        elif "CancelledError" not in errors and not (is_history and errors == {"MissingError"}):
            self.count("failed_loads")

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        total = Stats(self.data | other.data)
        for name in _COUNTERS:
            total.data[name] = self.data.get(name, 0) + other.data.get(name, 0)
        total.data["transfers"] = self.data.get("transfers") or []
        total.data["transfers"] += other.data.get("transfers", [])
        return total

    def reduce(self) -> dict[str, int | float]:
        transfers = self.data.get("transfers", [])
        line: dict[str, int | float] = {}
        for direction, path, size, _ in transfers:
            key = f"{direction} MiB ({path})"
            line[key] = line.get(key, 0) + size / 2**20
        seconds = [seconds for direction, _, _, seconds in transfers if direction == "receive"]
        if seconds:
            line |= {"loads": len(seconds), "mean load ms": 1000 * sum(seconds) / len(seconds)}
        line |= {name.replace("_", " "): self.data.get(name, 0) for name in (*_COUNTERS, "held_blocks")}
        return {key: round(value, 2) for key, value in line.items()}

    def _add_transfer(self, direction: str, endings: list[Ending]) -> None:
        paths = {ending.path for ending in endings if ending.path}
        path = "mixed" if len(paths) > 1 else next(iter(paths), "none")
        transfer = [direction, path, sum(ending.bytes for ending in endings), max(ending.seconds for ending in endings)]
        self.data.setdefault("transfers", []).append(transfer)


class Series(KVConnectorPromMetrics):
    def __init__(
        self, config: VllmConfig, types: dict[Any, Any], labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labels, engines)
        self._counters = {name: types[Counter](f"vllm:disagg_{name}", text, labels) for name, text in _COUNTERS.items()}
        self._bytes = types[Counter](
            "vllm:disagg_bytes", "Bytes of the transfers that succeeded.", [*labels, "direction", "path"]
        )
        self._seconds = types[Histogram](
            "vllm:disagg_load_seconds",
            "From a load's getting its blocks to its end. With both calls at once, that includes the prefill.",
            labels,
            buckets=_SECONDS_BUCKETS,
        )
        self._held_blocks = types[Gauge](
            "vllm:disagg_held_blocks",
            "Blocks that are on offer, are being loaded, or wait for a failed sender to let go.",
            labels,
            multiprocess_mode="mostrecent",
        )
        # A series that is missing until its first event would hide that event from an alert.
        for series in (*self._counters.values(), self._seconds, self._held_blocks):
            for values in engines.values():
                series.labels(*values)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        data, engine = transfer_stats_data, self.per_engine_labelvalues[engine_idx]
        for name, counter in self._counters.items():
            if name in data:
                counter.labels(*engine).inc(data[name])
        for direction, path, size, seconds in data.get("transfers", []):
            self._bytes.labels(*engine, direction, path).inc(size)
            if direction == "receive":
                self._seconds.labels(*engine).observe(seconds)
        self._held_blocks.labels(*engine).set(data["held_blocks"])
