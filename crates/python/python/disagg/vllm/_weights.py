"""Fingerprints the model that a worker has loaded, and notices if its weights change later."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from disagg import RankGroup, fingerprints

from . import _releases
from ._errors import UnsupportedError
from ._options import IDENTITY_KEY

ADVICE = f"set one `{IDENTITY_KEY}` in the kv_connector_extra_config of all servers that have the same weights"

# The load formats that read the safetensors in the model's folder.
_FROM_FOLDER = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_CHECKPOINT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "consolidated.safetensors.index.json",
    "consolidated.safetensors",
)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Weights:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._plain = list(_plain_weights(model))
        self._watched = [weight for _, _, weight in self._plain if not weight.is_inference()]
        self._writes = self._count_writes()
        self._reloaded = False
        if hasattr(model, "load_weights"):
            self._watch_reloads()

    def fingerprints(self, config: VllmConfig, ranks: RankGroup) -> dict[str, str]:
        """Every worker of the engine must call this."""
        if config.weight_transfer_config is not None:
            raise UnsupportedError(f"weight transfer, as it cannot fingerprint what arrives; {ADVICE}")
        # With prefetching, an offloaded weight points at a buffer that other layers use too.
        resident = [] if config.offload_config.prefetch.offload_group_size else self._plain
        loaded = fingerprints.of_weights(_parts(resident), ranks)
        stored = self._of_checkpoint(config, ranks)
        is_offloaded = len(resident) < len(self._plain)
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        mostly_unread = config.model_config.quantization is not None or is_offloaded or has_experts
        if mostly_unread and not stored and config.load_config.load_format != "dummy":
            raise UnsupportedError(
                "quantised, offloaded or expert weights unless their safetensors are in the model's folder, unchanged "
                f"since the load; {ADVICE}"
            )
        found = _of_config(config) | loaded | stored
        if bool(loaded) != bool(stored):
            # Peers compare what both have, so two that each have only the other source would compare no weight.
            found["the only source of its weights' fingerprints"] = "the checkpoint" if stored else "memory"
        return found

    def have_changed(self) -> bool:
        """It reads no device memory, so it can be asked in any step."""
        return self._reloaded or self._count_writes() != self._writes

    def _count_writes(self) -> int:
        return sum(weight._version for weight in self._watched)

    def _watch_reloads(self) -> None:
        """vLLM's loaders write through `.data`, which PyTorch does not count, and it tells connectors nothing."""
        load_weights: Any = self._model.load_weights

        def watched(*arguments: Any, **named: Any) -> Any:
            self._reloaded = True
            return load_weights(*arguments, **named)

        vars(self._model)["load_weights"] = watched

    def _of_checkpoint(self, config: VllmConfig, ranks: RankGroup) -> dict[str, str]:
        if config.load_config.load_format not in _FROM_FOLDER:
            return {}
        model = config.model_config
        folder = folder_of(model.model, _CHECKPOINT_FILES, config.load_config.download_dir, model.revision)
        assert isinstance(model.dtype, torch.dtype)
        return fingerprints.of_checkpoint(folder, model.dtype, ranks, loaded_at=_releases.time_of_load(self._model))


def folder_of(source: str, files: Iterable[str], cache: str | None = None, revision: str | None = None) -> Path:
    """`source` is a folder, or an id on the hub of which one of `files` has been downloaded."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        with suppress(HFValidationError):
            for name in files:
                file = try_to_load_from_cache(source, name, cache, revision)
                if isinstance(file, str):
                    return Path(file).parent
    return folder


def _of_config(config: VllmConfig) -> dict[str, str]:
    model = config.model_config
    keys = model.hf_text_config.to_dict()
    found = fingerprints.of_config(keys) | {"dtype": str(model.dtype), "quantization": str(model.quantization)}
    rotary = keys.get("rope_parameters") or {}
    if rotary.get("rope_type") == "longrope":
        # vLLM takes the long or the short factors for all tokens, by the server's `max_model_len`.
        original = rotary.get("original_max_position_embeddings", 0)
        found[f"whether max_model_len exceeds {original}"] = str(model.max_model_len > original)
    return found


def _plain_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    """Those that every back end keeps as it loaded them. Quantised ones are repacked, and experts move among engines."""
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        unquantised = method is None or isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)
        if not unquantised or "expert" in path:
            continue
        for name, weight in module.named_parameters(recurse=False):
            if name in ("weight", "bias") and weight.dtype in _FLOATS and weight.numel() and not weight.is_meta:
                # A server with LoRA wraps its layers.
                yield f"{path.replace('.base_layer', '')}.{name}", module, weight


def _parts(weights: list[tuple[str, torch.nn.Module, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Splits fused projections, since ranks may share their keys and values but not their queries."""
    for name, module, weight in weights:
        sizes = getattr(module, "output_partition_sizes", [])
        is_fused = weight.ndim > 0 and sum(sizes) == len(weight)
        for part in torch.split(weight, sizes) if is_fused else [weight]:
            yield name, part
