"""Real `vllm serve` processes and the proxy, on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from pair import free_address

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
SECONDS = 600

ENVIRONMENT = {
    **dict.fromkeys(["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # For /collective_rpc, which reloads weights.
    "VLLM_SERVER_DEV_MODE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def wait_for(condition, what, seconds=SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds}s for {what}"
        time.sleep(0.05)


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """Returns the connection. Closing it aborts the request."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)
        text = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(
            "GET" if body is None else "POST", path, text, {"Content-Type": "application/json"} | headers
        )
        return connection

    def call(self, path, body=None):
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, label=""):
        lines = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        assert lines, f"there is no {name}"
        return sum(map(float, lines))

    def ready(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()[-4000:]
            with suppress(ConnectionError):
                return self.call("/v1/models")

        wait_for(listens, f"{self.log.stem} to start")
        return self


@contextmanager
def _process(log, arguments, environment):
    port = int(free_address().split(":")[1])
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments, "--port", str(port)],
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield Server(process, port, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def proxy(folder, prefill, decode, *flags):
    arguments = ["disagg.vllm.proxy", "--prefill", prefill, "--decode", decode, *flags]
    return _process(folder / "proxy.log", arguments, {})


def serve(folder, role, *flags, model=MODEL, **keys):
    """Without a role the server has no connector."""
    _install_platform(folder)
    arguments = f"""vllm.entrypoints.cli.main serve {model} --host 127.0.0.1 --enforce-eager --dtype float32
        --block-size {BLOCK_TOKENS} --max-model-len 1024 --kv-cache-memory-bytes {256 << 20}""".split()
    transfer = {
        "kv_connector": "DisaggConnector",
        "kv_connector_module_path": "disagg.vllm.connector",
        "kv_role": role,
        # Longer than any wait here, so that no lease can stand in for a message.
        "kv_connector_extra_config": {"lease_ms": 3_600_000} | keys,
    }
    if role:
        arguments += ["--kv-transfer-config", json.dumps(transfer)]
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return _process(folder / f"{role or 'alone'}.log", [*arguments, *flags], ENVIRONMENT | {"PYTHONPATH": path})


def copy_of_model(parent, file="model.safetensors", tuned=None):
    """Writes the model into a folder of `parent`, or replaces it there. `tuned` names a tensor to change."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    folder = parent / "copy"
    folder.mkdir(exist_ok=True)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    if tuned:
        weights[tuned] = weights[tuned] * 1.05
    (save_file if file.endswith(".safetensors") else torch.save)(weights, parent / file)
    (parent / file).replace(folder / file)
    return folder


def _install_platform(folder):
    """vLLM finds plugins by their entry points. The entry is a module of its own, as it loads before any platform."""
    shutil.copy(Path(__file__).with_name("cpu_platform.py"), folder)
    (folder / "cpu_entry.py").write_text("def name(): return 'cpu_platform.Platform'")
    package = folder / "cpu_platform-0.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\nstandalone_cpu = cpu_entry:name\n")
