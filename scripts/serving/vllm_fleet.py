"""Starts real `vllm serve` processes and the proxy, and reads their metrics."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from processes import SECONDS, Server, process, wait_for

DISAGG = {"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.vllm.connector"}

_ENVIRONMENT = {
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"], "127.0.0.1"),
    "VLLM_NO_USAGE_STATS": "1",
    # For the routes that reload weights and put a server to sleep.
    "VLLM_SERVER_DEV_MODE": "1",
}


class VllmServer(Server):
    def metric(self, name: str, label: str = "") -> float:
        samples = self.samples(f"vllm:{name}", label)
        assert samples, f"there is no {name}"
        return sum(samples)

    def prompt_tokens(self) -> dict[str, float]:
        sources = {"computed": "local_compute", "hit": "local_cache_hit", "loaded": "external_kv_transfer"}
        return {key: self.metric("prompt_tokens_by_source_total", source) for key, source in sources.items()}

    @contextmanager
    def counting(self) -> Iterator[dict[str, float]]:
        """Fills a dictionary with where the server's own metrics say that it got prompt tokens from."""
        before = self.prompt_tokens()
        counts: dict[str, float] = {}
        yield counts
        counts |= {key: count - before[key] for key, count in self.prompt_tokens().items()}

    def is_free(self) -> bool:
        gauges = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting", "disagg_held_blocks"
        return not any(map(self.metric, gauges))


def wait_until_free(*servers: VllmServer) -> None:
    wait_for(lambda: all(server.is_free() for server in servers), "all blocks to be free", SECONDS / 5)


@contextmanager
def serve(
    log: Path,
    model: object,
    transfer: dict[str, Any] | None,
    flags: Sequence[str] = (),
    environment: dict[str, str] | None = None,
) -> Iterator[VllmServer]:
    arguments = ["vllm.entrypoints.cli.main", "serve", str(model), *flags]
    arguments += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
    with process(log, arguments, _ENVIRONMENT | (environment or {})) as server:
        yield VllmServer(server.process, server.port, server.log)


def connector(role: str, **keys: object) -> dict[str, Any]:
    """The lease is longer than any wait here, so that it cannot stand in for a message."""
    return DISAGG | {"kv_role": role, "kv_connector_extra_config": {"lease_ms": 3_600_000} | keys}


def proxy(folder: Path, prefill: str, decode: str, *flags: str) -> AbstractContextManager[Server]:
    log = folder / f"proxy-{time.monotonic_ns()}.log"
    return process(log, ["disagg.vllm.proxy", "--prefill", prefill, "--decode", decode, *flags])
