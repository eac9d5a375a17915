"""The class that vLLM loads, once in its scheduler and once in each worker."""

# This comes first, since it refuses the releases of vLLM on which the other imports would fail.
from . import _releases

# isort: split

from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.config import KVTransferConfig, VllmConfig, kv_transfer
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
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
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from disagg._plugins.errors import UnsupportedError

from ._engine import Engine
from ._messages import Introduction, Orders, Reports
from ._metrics import Series, Stats
from ._options import Options, check_modes
from ._registration import Registration
from ._scheduler import SchedulerSide
from ._worker import WorkerSide

_workers_by_engine: WeakValueDictionary[str | None, WorkerSide] = WeakValueDictionary()


class DisaggConnector(KVConnectorBase_V1, SupportsHMA):
    """Hands prompts' caches from a `kv_producer` to a `kv_consumer`. `docs/vllm/options.md` has its options."""

    _cache_hit_source = _releases.cache_hit_source()

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_modes(vllm_config)
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER:
            transfer = self._kv_transfer_config
            is_one_process = vllm_config.parallel_config.distributed_executor_backend == "uni"
            worker = _workers_by_engine.get(transfer.engine_id) if is_one_process else None
            self._scheduler = SchedulerSide(Engine(vllm_config, kv_cache_config, transfer), worker)

    @property
    def scheduler(self) -> SchedulerSide:
        assert self._scheduler
        return self._scheduler

    @property
    def worker(self) -> WorkerSide:
        assert self._worker
        return self._worker

    # vLLM asks these as it reads its flags, so bad settings fail here, before the model loads.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> "kv_transfer.KVCacheAccess":
        Options.read(kv_transfer_config.kv_connector_extra_config)
        return kv_transfer.KVCacheAccess.REGISTERS | kv_transfer.KVCacheAccess.LEGACY_IPC

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        Options.read(extra_config)
        # The layers of a whole graph are sent at the step's end.
        return False

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self.scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        introduction = metadata[0, 0]
        if not isinstance(introduction, Introduction):
            raise UnsupportedError("a place after another connector that has a handshake; list it first")
        self.scheduler.introduce(introduction)

    def on_new_request(self, request: Request) -> None:
        self.scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self.scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self.scheduler.allocated(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.scheduler.finish(request, block_ids)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this one if another of its connectors knows only one cache group."""
        return self.scheduler.finish(request, [block_ids])

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self.scheduler.take_orders(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self.scheduler.note(connector_output)

    def has_pending_block_frees(self) -> bool:
        """vLLM asks this before it preempts a request."""
        return self.scheduler.make_room()

    def has_pending_push_work(self) -> bool:
        return self.scheduler.needs_steps()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._scheduler.take_stats() if self._scheduler else None

    # In the API server

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Series:
        return Series(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In a worker

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        options = Options.read(self._kv_transfer_config.kv_connector_extra_config)
        self._worker = WorkerSide(Registration(self._vllm_config, self._kv_cache_config, kv_caches, options))
        _workers_by_engine[self._kv_transfer_config.engine_id] = self._worker

    def unregister_kv_caches(self) -> None:
        self.worker.stop()

    def restore_kv_caches(self) -> None:
        self.worker.restart()

    def get_handshake_metadata(self) -> Introduction:
        return self.worker.registration.introduce(self.worker.transceiver)

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        # This comes before the forward pass and `start_load_kv` after it, so from here transfers overlap the pass.
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, Orders)
        self.worker.streaming.step = connector_metadata.step
        self.worker.obey(connector_metadata)

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        self.worker.streaming.layer_written(layer_name)

    def wait_for_save(self) -> None:
        self.worker.streaming.step_written()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self.worker.take_results()

    def build_connector_worker_meta(self) -> Reports | None:
        return self.worker.take_reports()

    def shutdown(self) -> None:
        if self._worker:
            self._worker.stop()

    # No load is tied to a forward pass.

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...


NixlConnector = DisaggConnector
"""For Dynamo, which takes only the names of connectors that it knows. Its calls for that one suit ours."""

# `MultiConnector` finds the class of its connectors' metrics by name.
if DisaggConnector.__name__ not in KVConnectorFactory._registry:
    KVConnectorFactory.register_connector(DisaggConnector.__name__, __name__, DisaggConnector.__name__)
