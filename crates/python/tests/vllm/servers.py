"""Real `vllm serve` processes on the CPU."""

import os
import shutil
from pathlib import Path

import vllm_fleet as fleet
from processes import free_port, process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32


def serve(folder, role, *flags, model=MODEL, transfer=None, **keys):
    """Without a role the server has no connector."""
    install_platform(folder)
    usual = f"""--enforce-eager --dtype float32 --block-size {BLOCK_TOKENS} --max-model-len 1024
        --kv-cache-memory-bytes {256 << 20}""".split()
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if "--data-parallel-size" in flags:
        # On the CPU, vLLM otherwise wants a NUMA node for each engine.
        environment |= {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    transfer = transfer or (role and fleet.connector(role, **keys))
    return fleet.serve(folder / f"{role or 'alone'}.log", model, transfer, [*usual, *flags], environment)


def router(folder, prefill, decode):
    """vLLM's own, with only the flags that it needs."""
    flags = f"""vllm_router.launch_router --vllm-pd-disaggregation --prefill {prefill.url} --decode {decode.url}
        --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"""
    return process(folder / "router.log", flags.split())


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


def install_platform(folder):
    """vLLM finds plugins by their entry points. The entry is a module of its own, as it loads before any platform."""
    shutil.copy(Path(__file__).with_name("cpu_platform.py"), folder)
    (folder / "cpu_entry.py").write_text("def name(): return 'cpu_platform.Platform'")
    package = folder / "cpu_platform-0.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\nstandalone_cpu = cpu_entry:name\n")
