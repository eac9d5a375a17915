"""Starts an engine's servers and routers on loopback, and calls them. The tests and the benchmarks share it."""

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
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from typing_extensions import Self

SECONDS = 600.0

_ENVIRONMENT = {
    **dict.fromkeys(["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo"),
    "DO_NOT_TRACK": "1",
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

    def samples(self, series: str, label: str = "") -> list[float]:
        lines = re.findall(rf"^{series}{{.*{label}.*}} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return [float(line) for line in lines]

    def ready(self, path: str = "/v1/models") -> Self:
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
