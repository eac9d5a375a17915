"""Reads from SGLang's config what the fingerprints of its model need."""

from collections.abc import Callable
from typing import Any

import psutil
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_exec, get_model

from disagg import RankGroup, fingerprints
from disagg._plugins.weights import CHECKPOINT_FILES, Weights, folder_of, of_config

IDENTITY_VARIABLE = "SGLANG_DISAGG_MODEL_IDENTITY"
_ADVICE = f"set one {IDENTITY_VARIABLE} for all servers that have the same weights"

# The load formats that read the safetensors in the model's folder.
_FROM_FOLDER = ("auto", "mistral", "safetensors", "fastsafetensors", "runai_streamer")


def watch(runner: Any, ranks: RankGroup) -> tuple[Weights, dict[str, str]]:
    """Returns the watched weights and the model's fingerprints. Every rank must call this."""
    config = runner.model_config
    weights = Weights(runner.model, (UnquantizedLinearMethod, UnquantizedEmbeddingMethod), _ADVICE)
    _watch_updates(weights)
    loading, offload = get_model(), get_exec().offload
    stored = {}
    if loading.load_format in _FROM_FOLDER:
        folder = folder_of(config.model_path, CHECKPOINT_FILES, loading.download_dir, loading.revision)
        stored = fingerprints.of_checkpoint(folder, config.dtype, ranks, loaded_at=psutil.Process().create_time())
    of_weights = weights.fingerprints(
        stored,
        ranks,
        is_quantised=config.quantization is not None,
        is_offloaded=offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        is_dummy=loading.load_format == "dummy",
    )
    return weights, of_config(config) | of_weights


def _watch_updates(weights: Weights) -> None:
    """Some of SGLang's updates go round the model's `load_weights`, and some are written by another host."""

    def watched(call: Callable[..., object]) -> Callable[..., object]:
        def note_and_call(*arguments: Any, **named: Any) -> object:
            weights.note_reload()
            return call(*arguments, **named)

        return note_and_call

    for name in "begin_weight_update", "record_weight_version_after_update":
        setattr(SchedulerWeightUpdaterManager, name, watched(getattr(SchedulerWeightUpdaterManager, name)))
