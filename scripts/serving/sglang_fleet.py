"""Starts real SGLang servers and its router, and reads their metrics."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from processes import Server, free_port, process, wait_for

ON_CPU = "--device", "cpu", "--attention-backend", "torch_native"

_FLAGS = "--grammar-backend none --watchdog-timeout 900 --enable-metrics --served-model-name model"
_ARCHITECTURES = "llama", "llama_eagle", "gemma3_causal", "deepseek_v2", "nemotron_h"
_logs = itertools.count()


class SglangServer(Server):
    bootstrap_port: int
    can_flush: bool

    def metric(self, name: str, label: str = "") -> float:
        """A series that has had no event yet may be missing."""
        return sum(self.samples(f"sglang:{name}", label))

    def used_tokens(self) -> int:
        return sum(load["num_used_tokens"] for load in json.loads(self.call("/v1/loads")[1])["loads"])


@contextmanager
def serve(
    folder: Path,
    model: object,
    mode: str | None,
    flags: Sequence[str],
    variables: dict[str, str] | None = None,
    like: SglangServer | None = None,
    launcher: str = "sglang.launch_server",
) -> Iterator[SglangServer]:
    """Without a mode the server is undivided. `like` is a dead server, whose ports it takes."""
    bootstrap_port = like.bootstrap_port if like else free_port()
    arguments = [launcher, "--model-path", str(model), *_FLAGS.split()]
    if mode:
        arguments += ["--disaggregation-transfer-backend", "disagg", "--disaggregation-mode", mode]
        arguments += ["--disaggregation-bootstrap-port", str(bootstrap_port)]
    log = folder / f"{mode or 'alone'}-{next(_logs)}.log"
    environment = _environment("cpu" in flags) | (variables or {})
    with process(log, [*arguments, *flags], environment, like.port if like else None) as started:
        server = SglangServer(started.process, started.port, started.log)
        server.bootstrap_port = bootstrap_port
        # The stages of SGLang's decoder deadlock in a flush, even before any request.
        server.can_flush = mode != "decode" or "--pp-size" not in flags
        yield server


def _environment(is_on_cpu: bool) -> dict[str, str]:
    package = find_spec("sglang")
    assert package and package.origin
    models = Path(package.origin).with_name("srt") / "models"
    common = {
        "SGLANG_HOST_IP": "127.0.0.1",
        # Importing every architecture takes longer than the rest of a start.
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({path.stem for path in models.iterdir()} - set(_ARCHITECTURES)),
        # It is longer than any wait here, so that it cannot stand in for a message.
        "DISAGG_LEASE_MS": "3600000",
    }
    on_cpu = {
        "SGLANG_USE_CPU_ENGINE": "1",
        # It otherwise wants a NUMA node for each rank.
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0",
        # Where it finds NCCL, as PyTorch's, it tries that even on the CPU.
        "SGLANG_NCCL_SO_PATH": "absent",
    }
    return common | on_cpu if is_on_cpu else common


@contextmanager
def router(folder: Path, prefill: SglangServer, decode: SglangServer) -> Iterator[Server]:
    flags = f"""sglang_router.launch_router --pd-disaggregation --prefill {prefill.url} {prefill.bootstrap_port}
        --decode {decode.url} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"""
    ready(prefill, decode)
    with process(folder / f"router-{next(_logs)}.log", flags.split()) as front:
        yield front.ready("/readiness")


def addressed(prefill: SglangServer) -> dict[str, object]:
    """What a router adds to both calls."""
    room = random.getrandbits(62) + 1
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port, "bootstrap_room": room}


def ready(*servers: SglangServer) -> None:
    for server in servers:
        server.ready("/health")


def wait_until_free(*servers: SglangServer) -> None:
    """An idle SGLang also checks its pools, and ends itself if a page is missing."""
    wait_for(lambda: not any(server.used_tokens() for server in servers), "all pages to be free", 60)
    flushed = [server for server in servers if server.can_flush]
    wait_for(lambda: all(server.call("/flush_cache", {})[0] == 200 for server in flushed), "no request to be left", 60)
