"""The class that vLLM loads, once in its scheduler and once in each worker."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from disagg import RequestParams

from ._messages import Address, Orders, Releases
from ._scheduler import SchedulerSide
from ._support import check_support
from ._worker import WorkerSide


class DisaggConnector(KVConnectorBase_V1, SupportsHMA):
    """Hands prompts' caches from a `kv_producer` to a `kv_consumer`.

    Its extra config holds `Settings`' keys, and `model_identity`.
    """

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_support(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config, self._kv_transfer_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self._scheduler.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        address = metadata[0, 0]
        assert isinstance(address, Address)
        self._scheduler.address = RequestParams.from_json(address.params)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        offered = self._scheduler.finish(request, block_ids)
        return offered is not None, offered

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.take_orders()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.loads_ended(connector_output.finished_recving or ())
        if isinstance(releases := connector_output.kv_connector_worker_meta, Releases):
            self._scheduler.released(releases)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        keys = self._kv_transfer_config.kv_connector_extra_config
        self._worker = WorkerSide.start(self._vllm_config, self._kv_cache_config, kv_caches, keys)

    def get_handshake_metadata(self) -> Address:
        return self._worker.address()

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        # This comes before the forward pass and `start_load_kv` after it, so from here transfers overlap the pass.
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, Orders)
        for order in connector_metadata.orders:
            self._worker.obey(order)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def build_connector_worker_meta(self) -> Releases | None:
        return self._worker.take_releases()

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.transceiver.shutdown()

    # No transfer is tied to a forward pass.

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None: ...
