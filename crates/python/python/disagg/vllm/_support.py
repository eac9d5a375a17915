"""Reads vLLM's configuration, and refuses whatever the connector cannot carry."""

import vllm
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, KVQuantMode, MLAAttentionSpec

from ._layout import Layer, UnsupportedError

# vLLM's connector interface is experimental, and the scheduler side relies on more than it.
VLLM_VERSION = "0.35.0"


def check_support(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Refuses the modes and the kinds of cache group that would go wrong."""
    parallel = config.parallel_config
    _refuse(
        {
            f"vLLM {vllm.__version__}; install {VLLM_VERSION}": vllm.__version__.partition("+")[0] != VLLM_VERSION,
            "speculative decoding": config.speculative_config is not None,
            "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "pipeline and data parallelism together": (
                parallel.pipeline_parallel_size > 1 and parallel.data_parallel_size > 1
            ),
            "elastic expert parallelism": parallel.enable_elastic_ep,
            "the external launcher": parallel.distributed_executor_backend == "external_launcher",
            "auxiliary outputs": config.aux_output_config.enabled,
            "diffusion models": config.model_config.is_diffusion,
            "models without a KV cache": not cache_config.kv_cache_groups,
            # vLLM leaves it to a load to clear such blocks, and ours writes only the prompt's tokens.
            "caches of mixed precision": cache_config.has_mixed_precision_kv_cache,
        }
    )
    for group in cache_config.kv_cache_groups:
        _check_group(group)


def held_layers(config: VllmConfig, cache_config: KVCacheConfig) -> list[Layer]:
    """The layers that have a cache of their own on this worker."""
    placed = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    return [
        _layer(config, name, number, group)
        for number, group in enumerate(cache_config.kv_cache_groups)
        for name in group.layer_names
        if name in placed
    ]


def _refuse(conditions: dict[str, bool]) -> None:
    for what, holds in conditions.items():
        if holds:
            raise UnsupportedError(what)


def _check_group(group: KVCacheGroup) -> None:
    if group.manager_cls not in (FullAttentionManager, SlidingWindowManager):
        raise UnsupportedError(f"the caches of {group.manager_cls.__name__}")
    if not (group.prefix_cacheable and group.enable_kv_transfer):
        raise UnsupportedError("caches that vLLM rebuilds after a load")
    for spec in group.distinct_specs:
        if not isinstance(spec, AttentionSpec) or type(spec) not in (AttentionSpec, MLAAttentionSpec):
            raise UnsupportedError(f"the caches of {type(spec).__name__}")
        _refuse(
            {
                f"{spec.kv_quant_mode.name} caches": spec.kv_quant_mode > KVQuantMode.FP8_PER_TENSOR,
                "sparse attention": spec.cache_role is not None,
                "compressed caches": spec.tokens_per_state != 1,
                "caches with packed rows": spec.state_content_bytes is not None or spec.num_head_slots is not None,
            }
        )


def _layer(config: VllmConfig, name: str, number: int, group: KVCacheGroup) -> Layer:
    spec, module = group.kv_cache_specs[name], config.compilation_config.static_forward_context[name]
    assert isinstance(spec, AttentionSpec)
    dtype, encoding = str(spec.dtype).removeprefix("torch."), [module.isa] if hasattr(module, "isa") else []
    if spec.kv_quant_mode == KVQuantMode.FP8_PER_TENSOR:
        scales = [module._k_scale, module._v_scale]
        if any(scale.numel() > 1 for scale in scales):
            raise UnsupportedError(f"a scale for each head, as in {name}")
        dtype = module.kv_cache_dtype
        encoding += [f"{scale.item():.9g}" for scale in scales]
    return Layer(
        name,
        group=number,
        backend=module.get_attn_backend().get_name(),
        dtype=dtype,
        heads=_model_heads(config, name, spec),
        values=spec.head_size + spec.head_size_v,
        window=getattr(group.manager_config.params, "sliding_window", None),
        encoding=",".join(encoding),
    )


def _model_heads(config: VllmConfig, name: str, spec: AttentionSpec) -> int:
    ranks = config.parallel_config.tensor_parallel_size
    if ranks == 1 or spec.max_tp_shards == 1:
        return int(spec.num_kv_heads)
    heads: int = config.model_config.get_total_num_kv_heads()
    if spec.num_kv_heads != max(1, heads // ranks):
        raise UnsupportedError(f"tensor parallelism over {name}, which has other KV heads than the model's {heads}")
    return heads
