"""Starts real `vllm serve` processes and routers on loopback, and calls them. The tests and the benchmark share it."""

import atexit
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

SECONDS = float(os.environ.get("DISAGG_TEST_VLLM_SECONDS", "600"))
DISAGG = {"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.vllm.connector"}

_ENVIRONMENT = {
    **dict.fromkeys(["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"], "127.0.0.1"),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # For the routes that reload weights and put a server to sleep.
    "VLLM_SERVER_DEV_MODE": "1",
    "OMP_NUM_THREADS": "1",
}


def wait_for(condition: Callable[[], object], what: str, seconds: float = SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds}s for {what}"
        time.sleep(0.05)


def free_port() -> int:
    """It stays bound, so that the kernel gives it to nobody else. A server with SO_REUSEADDR can still listen there."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process = process
        self.port = port
        self.log = log
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path: str, body: object = None, **headers: str) -> HTTPConnection:
        """Closing the connection aborts the request."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)
        text = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = "GET" if body is None else "POST"
        connection.request(method, path, text, {"Content-Type": "application/json"} | headers)
        return connection

    def call(self, path: str, body: object = None, **headers: str) -> tuple[int, str]:
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, path: str, body: object, **headers: str) -> Any:
        status, text = self.call(path, body, **headers)
        assert status == 200, f"{self.log.stem} answered {status}: {text[:500]}"
        return json.loads(text)

    def metric(self, name: str, label: str = "") -> float:
        lines = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        assert lines, f"there is no {name}"
        return sum(map(float, lines))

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

    def ready(self, path: str = "/v1/models") -> "Server":
        def listens() -> bool:
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with suppress(ConnectionError):
                return self.call(path)[0] == 200
            return False

        wait_for(listens, f"{self.log.stem} to start")
        return self

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def wait_until_free(*servers: Server) -> None:
    wait_for(lambda: all(server.is_free() for server in servers), "all blocks to be free", SECONDS / 5)


@contextmanager
def process(
    log: Path, arguments: Sequence[str], environment: dict[str, str] | None = None, port: int | None = None
) -> Iterator[Server]:
    """Runs a module of Python's that takes `--host` and `--port`."""
    port = port or free_port()
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | _ENVIRONMENT | (environment or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            start_new_session=True,
        )
    server = Server(child, port, log)
    try:
        yield server
    finally:
        server.kill()


def serve(
    log: Path,
    model: object,
    transfer: dict[str, Any] | None,
    flags: Sequence[str] = (),
    environment: dict[str, str] | None = None,
) -> AbstractContextManager[Server]:
    arguments = ["vllm.entrypoints.cli.main", "serve", str(model), *flags]
    arguments += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
    return process(log, arguments, environment)


def connector(role: str, **keys: object) -> dict[str, Any]:
    """The lease is longer than any wait here, so that it cannot stand in for a message."""
    return DISAGG | {"kv_role": role, "kv_connector_extra_config": {"lease_ms": 3_600_000} | keys}


def proxy(folder: Path, prefill: str, decode: str, *flags: str) -> AbstractContextManager[Server]:
    log = folder / f"proxy-{time.monotonic_ns()}.log"
    return process(log, ["disagg.vllm.proxy", "--prefill", prefill, "--decode", decode, *flags])
