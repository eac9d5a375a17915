"""Real SGLang servers on the CPU, with a real model."""

import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import sglang_fleet
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FLAGS = """--dtype float32 --max-total-tokens 2048 --context-length 1024 --max-running-requests 8 --page-size 16
    --chunked-prefill-size 64 --sleep-on-idle --decode-log-interval 1"""
_scratch = TemporaryDirectory()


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


def serve(folder, mode, *flags, like=None, **variables):
    radix = ["--disaggregation-decode-enable-radix-cache"] * (mode == "decode")
    flags = [*sglang_fleet.ON_CPU, *_FLAGS.split(), *radix, *flags]
    return sglang_fleet.serve(folder, model_folder(), mode, flags, variables, like)
