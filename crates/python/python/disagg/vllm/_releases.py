"""Refuses an untested release of vLLM, and hides what differs between the tested ones.

Import it before any other part of vLLM, since on another release those imports fail less clearly.
"""

import importlib
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import vllm

from disagg._plugins.errors import UnsupportedError

# vLLM's connector interface is experimental, and the scheduler's half relies on more than it.
RELEASES = ("0.31", "0.35", "0.36")
RELEASE = ".".join(vllm.__version__.split(".")[:2])
if RELEASE not in RELEASES:
    raise UnsupportedError(f"vLLM {vllm.__version__}; install one of {', '.join(RELEASES)}")

_IS_0_31 = RELEASE == "0.31"
_PACKS_LOGPROBS = RELEASE == "0.36"
"""Earlier releases give each output its own log-probabilities. This one has one table for a client's outputs."""

TELLS_CONNECTORS_OF_SLEEP = not _IS_0_31
TRUSTS_A_LOADED_WINDOW = not _IS_0_31
"""0.31 computes a bounded-replay window again after every load, and cuts the load short for that."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    specs: dict[str, Any]
    block_tokens: int
    manager: str
    """The name of the class that allocates its blocks."""
    policy: Any
    """It has the manager's parameters, such as `sliding_window`."""
    is_dealt: bool
    """Whether context parallelism deals its tokens out among the ranks."""


def cache_groups(cache_config: Any) -> list[CacheGroup]:
    return [_group_of_0_31(group) if _IS_0_31 else _group(group) for group in cache_config.kv_cache_groups]


def _group(group: Any) -> CacheGroup:
    manager = group.manager_config
    name = manager.manager_cls.__name__
    return CacheGroup(group.kv_cache_specs, group.block_size, name, manager.params, group.dcp_sharded)


def _group_of_0_31(group: Any) -> CacheGroup:
    whole = group.kv_cache_spec
    specs = getattr(whole, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, whole)
    first = next(iter(specs.values()), whole)
    registry = importlib.import_module("vllm.v1.kv_cache_spec_registry").KVCacheSpecRegistry
    manager = registry.get_manager_class(first).__name__ if specs else ""
    return CacheGroup(specs, whole.block_size, manager, first, whole.dcp_sharded)


def scores_its_prompt(request: Any) -> bool:
    """Such a request must run all of its prompt through the model."""
    return bool(request.skip_reading_prefix_cache if _IS_0_31 else request.skip_reading_external_kv)


def rehash(request: Any) -> None:
    """Brings the prefix cache's hashes up to date with a prompt that was cut short."""
    request.block_hashes.clear()
    request._prompt_embeds_per_block_hashes.clear()
    request.update_block_hashes()


def admits_requests_with_output(config: Any) -> bool:
    """The older of 0.31's two model runners takes output tokens only with a request that it has seen before."""
    return not _IS_0_31 or bool(config.use_v2_model_runner)


def time_of_load(model: object) -> float | None:
    """The `time.time()` at which vLLM began to read the weights, if it says."""
    if _IS_0_31:
        return None
    loader = importlib.import_module("vllm.model_executor.model_loader.base_loader").get_bound_model_loader(model)
    began: float | None = getattr(loader, "counter_before_loading_weights", None)
    return time.time() - (time.perf_counter() - began) if began else None


def cache_hit_source() -> Any:
    """What vLLM's metrics call the tokens that we load."""
    return None if _IS_0_31 else importlib.import_module("vllm.v1.metrics.cache_hit_source").CacheHitSource.P2P


def logprobs_of(client: Any, index: int) -> Any:
    """The `LogprobsLists` of one of a client's outputs, which must be of a request that asks for them."""
    return client.packed_logprobs.slice_request(index) if _PACKS_LOGPROBS else client.outputs[index].new_logprobs


def put_first(client: Any, output: Any, logprobs: Any) -> None:
    """Puts an output of one token in front of a client's others. `logprobs` is its `LogprobsLists` or `None`."""
    client.outputs.insert(0, output)
    if not _PACKS_LOGPROBS:
        output.new_logprobs = logprobs
        return
    table = client.packed_logprobs
    if logprobs is None:
        if table is not None:
            table.cu_num_generated_tokens.insert(0, 0)
    elif table is None:
        client.packed_logprobs = logprobs._replace(cu_num_generated_tokens=[0] + [1] * (len(client.outputs) - 1))
    else:
        client.packed_logprobs = type(table)(
            _stacked(logprobs.logprob_token_ids, table.logprob_token_ids),
            _stacked(logprobs.logprobs, table.logprobs),
            np.concatenate([logprobs.sampled_token_ranks, table.sampled_token_ranks]),
            [0] + [1 + row for row in table.cu_num_generated_tokens],
        )


def _stacked(*tables: Any) -> Any:
    """Each request reads only the columns that it asked for, so none sees the padding."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate([np.pad(table, ((0, 0), (0, width - table.shape[1]))) for table in tables])
