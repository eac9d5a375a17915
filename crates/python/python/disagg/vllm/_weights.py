"""Reads from vLLM's config what the fingerprints of its model need."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from disagg import RankGroup, fingerprints
from disagg._plugins.errors import UnsupportedError
from disagg._plugins.weights import CHECKPOINT_FILES, Weights, folder_of, of_config

from . import _releases
from ._options import IDENTITY_KEY

_ADVICE = f"set one `{IDENTITY_KEY}` in the kv_connector_extra_config of all servers that have the same weights"

# The load formats that read the safetensors in the model's folder.
_FROM_FOLDER = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def watch(model: torch.nn.Module, config: VllmConfig, ranks: RankGroup) -> tuple[Weights, dict[str, str]]:
    """Returns the watched weights and the model's fingerprints. Every worker of the engine must call this."""
    if config.weight_transfer_config is not None:
        raise UnsupportedError(f"weight transfer, as it cannot fingerprint what arrives; {_ADVICE}")
    weights = Weights(model, (UnquantizedLinearMethod, UnquantizedEmbeddingMethod), _ADVICE)
    of_weights = weights.fingerprints(
        _of_checkpoint(model, config, ranks),
        ranks,
        is_quantised=config.model_config.quantization is not None,
        is_offloaded=bool(config.offload_config.prefetch.offload_group_size),
        is_dummy=config.load_config.load_format == "dummy",
    )
    return weights, _of_config(config) | of_weights


def _of_checkpoint(loaded: torch.nn.Module, config: VllmConfig, ranks: RankGroup) -> dict[str, str]:
    if config.load_config.load_format not in _FROM_FOLDER:
        return {}
    model = config.model_config
    folder = folder_of(model.model, CHECKPOINT_FILES, config.load_config.download_dir, model.revision)
    assert isinstance(model.dtype, torch.dtype)
    return fingerprints.of_checkpoint(folder, model.dtype, ranks, loaded_at=_releases.time_of_load(loaded))


def _of_config(config: VllmConfig) -> dict[str, str]:
    model = config.model_config
    found = of_config(model)
    rotary = model.hf_text_config.to_dict().get("rope_parameters") or {}
    if rotary.get("rope_type") == "longrope":
        # vLLM takes the long or the short factors for all tokens, by the server's `max_model_len`.
        original = rotary.get("original_max_position_embeddings", 0)
        found[f"whether max_model_len exceeds {original}"] = str(model.max_model_len > original)
    return found
