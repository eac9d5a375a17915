"""A worker's half: turns the scheduler's orders into sessions, and reports what becomes of them."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from disagg import (
    CancelledError,
    Error,
    Grant,
    InvalidError,
    KvSlice,
    MismatchError,
    Pages,
    RankGroup,
    RequestParams,
    RxSession,
    Settings,
    Transceiver,
    TxSession,
)
from disagg.torch import TorchGroup

from ._layout import Layer, queued_work, register
from ._messages import Address, Cancel, Claim, Load, Offer, Order, Releases, Withdraw
from ._support import held_layers
from ._weights import ADVICE, IDENTITY_KEY, Weights, loaded_model

_log = init_logger("vllm.disagg")

_GATHER_SECONDS = 120


class WorkerSide:
    def __init__(
        self, transceiver: Transceiver, groups: list[int], device: torch.device, weights: Weights | None
    ) -> None:
        """There are no `weights` to watch if the operator vouches for them."""
        self.transceiver = transceiver
        self._groups = groups
        self._device = device
        self._weights = weights
        self._offers: dict[str, TxSession] = {}
        self._claims: dict[str, RxSession] = {}
        self._loads: dict[str, tuple[int, RxSession]] = {}
        self._quarantine: dict[int, RxSession] = {}
        self._results = KVConnectorTransferResults()
        self._released: list[int] = []

    @classmethod
    def start(
        cls, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, torch.Tensor], keys: dict[str, Any]
    ) -> "WorkerSide":
        """Every worker of the engine must call this, with the extra config's `keys`."""
        settings = Settings(**{key: value for key, value in keys.items() if key != IDENTITY_KEY})
        identity = keys.get(IDENTITY_KEY, "")
        if not isinstance(identity, str):
            raise InvalidError(f"`{IDENTITY_KEY}` must be a string, not {identity!r}")
        ranks, tensor_parallel = _ranks(config)
        held = held_layers(config, cache_config)
        gathered = ranks.all_gather(json.dumps([asdict(layer) for layer in held]).encode(), _GATHER_SECONDS)
        layers = {Layer(**layer) for of_rank in gathered for layer in json.loads(of_rank)}
        weights = None if identity else Weights(loaded_model())
        fingerprints = weights.fingerprints(config, ranks) if weights else {}
        cache, groups = register(identity, layers, tensors, cache_config.num_blocks, tensor_parallel, fingerprints)
        transceiver = Transceiver(cache, ranks, settings)
        if ranks.rank == 0:
            _log_start(transceiver.params().to_dict()["ctx_info_endpoint"], cache.model.identity)
        return cls(transceiver, groups, tensors[held[0].name].device, weights)

    def address(self) -> Address:
        return Address(self.transceiver.params().to_json())

    def obey(self, order: Order) -> None:
        match order:
            case Offer():
                self._offer(order)
            case Withdraw():
                for offer in self._offers.values():
                    if offer.id == order.id:
                        offer.cancel()
            case Claim():
                self._claim(order)
            case Load():
                self._load(order)
            case Cancel() if order.request in self._claims:
                self._claims.pop(order.request).cancel()
            case Cancel() if order.request in self._loads:
                self._loads[order.request][1].cancel()

    def take_results(self) -> KVConnectorTransferResults:
        self._poll_offers()
        self._poll_loads()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_releases(self) -> Releases | None:
        released, self._released = self._released, []
        return Releases(Counter(released)) if released else None

    def _offer(self, order: Offer) -> None:
        try:
            session = self.transceiver.send(RequestParams.from_json(order.params), self._pages(order))
        except Error as error:
            _log.error("Request %s cannot be offered: %s", order.request, error)
            self._results.finished_sending.add(order.request)
            return
        self._offers[order.request] = session
        try:
            self._check_weights()
            # The request's last step has given its token, so the cache is whole. An event would lie behind the next
            # step, which asynchronous scheduling has queued by now.
            session.send(KvSlice(ready=True, last=True))
            session.finish()
        except Error as error:
            session.abort(error)

    def _claim(self, order: Claim) -> None:
        try:
            self._claims[order.request] = self.transceiver.claim(RequestParams.from_json(order.params))
        except Error as error:
            _log.error("Request %s cannot be claimed: %s", order.request, error)

    def _load(self, order: Load) -> None:
        session = self._claims.pop(order.request, None)
        if session is None:
            self._results.finished_recving.add(order.request)
            self._results.failed_recving.add(order.request)
            self._released.append(order.pin)
            return
        self._loads[order.request] = order.pin, session
        try:
            self._check_weights()
            session.grant(Grant(self._pages(order), cached_tokens=order.cached_tokens, after=queued_work(self._device)))
        except Error as error:
            session.abort(error)

    def _check_weights(self) -> None:
        if self._weights and self._weights.have_changed():
            raise MismatchError(f"this server's weights have changed since it started; restart it, or {ADVICE}")

    def _poll_offers(self) -> None:
        for request, session in list(self._offers.items()):
            status = session.status()
            if status.released:
                _log_failure(request, "sent", status.error)
                self._results.finished_sending.add(request)
                del self._offers[request]
            elif status.error:
                # vLLM never tries a load again, so do not keep the blocks for that.
                session.cancel()

    def _poll_loads(self) -> None:
        for request, (pin, session) in list(self._loads.items()):
            status = session.status()
            # A success waits for its release, as vLLM takes a running request's blocks to be shared if they are pinned.
            if status.error or status.released:
                _log_failure(request, "loaded", status.error)
                self._results.finished_recving.add(request)
                if status.error:
                    self._results.failed_recving.add(request)
                self._quarantine[pin] = session
                del self._loads[request]
        for pin, session in list(self._quarantine.items()):
            if session.status().released:
                self._released.append(pin)
                del self._quarantine[pin]

    def _pages(self, order: Offer | Load) -> Pages:
        return Pages(order.tokens, [order.blocks[group] for group in self._groups])


def _ranks(config: VllmConfig) -> tuple[RankGroup, tuple[int, int]]:
    """This engine's workers, and this one's place in tensor parallelism. The world may span several engines."""
    tensor = get_tp_group()
    engine = get_world_group() if config.parallel_config.pipeline_parallel_size > 1 else tensor
    return TorchGroup(engine.cpu_group), (tensor.rank_in_group, tensor.world_size)


def _log_start(endpoint: str, identity: str) -> None:
    _log.info("The transceiver is at %s, with model identity %s", endpoint, identity)
    if endpoint.startswith(("127.", "[::1]", "localhost:")):
        _log.warning(
            "Only servers on this host can exchange caches with this one. Between hosts or pods, set `bind` and "
            "`secrets_file` in its kv_connector_extra_config."
        )


def _log_failure(request: str, verb: str, error: Error | None) -> None:
    if error:
        log = _log.debug if isinstance(error, CancelledError) else _log.error
        log("Request %s was not %s: %s", request, verb, error)
