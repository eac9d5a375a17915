"""Real SGLang servers on the CPU, and its router."""

import itertools
import json
import re
import shutil
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import fleet
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FLAGS = """--device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 2048 --context-length 1024
    --max-running-requests 8 --page-size 16 --chunked-prefill-size 64 --grammar-backend none --sleep-on-idle
    --watchdog-timeout 900 --enable-metrics --decode-log-interval 1 --served-model-name model"""
_MODES = {
    None: [],
    "prefill": ["--disaggregation-transfer-backend", "disagg", "--disaggregation-mode", "prefill"],
    "decode": [
        "--disaggregation-transfer-backend",
        "disagg",
        "--disaggregation-mode",
        "decode",
        "--disaggregation-decode-enable-radix-cache",
    ],
}
_scratch = TemporaryDirectory()
_logs = itertools.count()


def download():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


@cache
def model_folder():
    """A copy whose head is not tied to its embedding, as SGLang's pipeline stages cannot share one."""
    folder = Path(_scratch.name)
    for file in download().glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    weights = load_file(download() / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    return str(folder)


def _environment():
    # Importing every architecture takes longer than the rest of a start.
    models = Path(find_spec("sglang").origin).with_name("srt") / "models"
    others = [path.stem for path in models.iterdir() if path.stem != "llama"]
    return {
        "SGLANG_USE_CPU_ENGINE": "1",
        # It otherwise wants a NUMA node for each rank.
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0",
        # Where it finds NCCL, as PyTorch's, it tries that even on the CPU.
        "SGLANG_NCCL_SO_PATH": "absent",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(others),
        # It is longer than any wait here, so that it cannot stand in for a message.
        "DISAGG_LEASE_MS": "3600000",
    }


@contextmanager
def serve(folder, mode, *flags, like=None, **variables):
    """Without a mode the server is undivided. `like` is a dead server, whose ports it takes."""
    bootstrap_port = like.bootstrap_port if like else fleet.free_port()
    arguments = ["sglang.launch_server", "--model-path", model_folder(), *_FLAGS.split(), *_MODES[mode]]
    arguments += ["--disaggregation-bootstrap-port", str(bootstrap_port), *flags]
    log = folder / f"{mode or 'alone'}-{next(_logs)}.log"
    with fleet.process(log, arguments, _environment() | variables, like and like.port) as server:
        server.bootstrap_port = bootstrap_port
        yield server


@contextmanager
def router(folder, prefill, decode):
    flags = f"""sglang_router.launch_router --pd-disaggregation --prefill {prefill.url} {prefill.bootstrap_port}
        --decode {decode.url} --prometheus-host 127.0.0.1 --prometheus-port {fleet.free_port()}"""
    ready(prefill, decode)
    with fleet.process(folder / f"router-{next(_logs)}.log", flags.split()) as front:
        yield front.ready("/readiness")


def ready(*servers):
    for server in servers:
        server.ready("/health")


def metric(server, name, label=""):
    lines = re.findall(rf"^sglang:{name}{{.*{label}.*}} (\S+)$", server.call("/metrics")[1], re.MULTILINE)
    return sum(map(float, lines))
