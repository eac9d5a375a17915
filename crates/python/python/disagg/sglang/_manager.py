"""Starts a rank's transceiver, and answers what SGLang's scheduler asks of a rank.

A prefill's first rank listens on the bootstrap port. So a decoder needs no other address, and proves the secret there.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.network import NetworkAddress

from disagg import InvalidError, RequestParams, RxSession, Transceiver, log_to
from disagg._plugins.announcement import announce, endpoint_of
from disagg._plugins.callers import caller_with
from disagg._plugins.groups import group_of

from . import _options, _weights
from ._aux import AuxRows
from ._cache import Cache, Source
from ._metrics import Series
from ._rank import Rank
from ._receiver import Receiver
from ._release import wait_for_release
from ._sender import Sender

_log = logging.getLogger("sglang.disagg")

_MOST_PREFILLS = 4096


class NoBootstrapServer:
    def __init__(self, host: str, port: int) -> None:
        """SGLang makes it before it loads the model, so bad settings end the server early."""
        _options.check_modes()
        _options.settings(port)


@dataclass(frozen=True)
class _Prefill:
    """SGLang reads `dp_size`. With 1, it does not look for the request's attention-DP group."""

    endpoint: str
    dp_size: int = 1


class Manager:
    deferred_bootstrap = None
    supports_host_destination = False
    enable_deferred_decode_kv_release = True

    def __init__(self, kv_args: Any, mode: Any, _server_args: object, _is_mla: bool) -> None:
        self.kv_args = kv_args
        self.prefill_info_table: dict[str, _Prefill] = {}
        self.granted: dict[int, list[RxSession]] = {}
        """The sessions that have been given pages, by their room."""
        _options.check_modes()
        queue = caller_with("_init_kv_manager")
        assert queue is not None
        is_prefill = mode == DisaggregationMode.PREFILL
        self.rank = _start(queue, kv_args, queue.bootstrap_port if is_prefill else None)
        if is_prefill:
            queue.create_sender = _opening_senders(queue.create_sender)
        else:
            queue._create_receiver_and_enqueue = _opening_receivers(queue._create_receiver_and_enqueue)
            wait_for_release(queue.scheduler, queue.transfer_queue)

    def has_parallel_info(self, _address: str) -> bool:
        return False

    def try_ensure_parallel_info(self, address: str) -> bool:
        """The secret's proof names the address that was dialled, and a prefill knows itself by its numbers."""
        if address not in self.prefill_info_table:
            try:
                named = NetworkAddress.parse(address)
                endpoint = NetworkAddress(_options.address_of(named.host), named.port).to_host_port_str()
            except (OSError, ValueError) as error:
                _log.warning("The prefill %r has no address: %r", address, error)
                return False
            if len(self.prefill_info_table) >= _MOST_PREFILLS:
                self.prefill_info_table.clear()
            self.prefill_info_table[address] = _Prefill(endpoint)
        return True

    def prefill_params(self, address: str) -> RequestParams:
        return RequestParams({"ctx_info_endpoint": self.prefill_info_table[address].endpoint})

    def is_abort_release_safe(self, room: int, _acknowledgements: int) -> bool:
        return all(session.status().released for session in self.granted.get(room, ()))

    def clear_deferred_abort_state(self, _room: int) -> None:
        """A receiver's own `clear` does that, since two requests may have been given one room."""


def _start(queue: Any, kv_args: Any, port: int | None) -> Rank:
    """Every rank of the server must call this."""
    log_to(_log)
    parallel, scheduler = get_parallel(), queue.scheduler
    ranks = group_of(parallel.tp_group, parallel.pp_group)
    settings = _options.settings(port if ranks.rank == 0 else None)

    source = _source(scheduler, kv_args, has_draft=queue.draft_token_to_kv_pool is not None)
    if source.window_tail is not None:
        _options.check_window(kv_args.page_size)
    identity = os.environ.get(_weights.IDENTITY_VARIABLE, "")
    weights, fingerprints = (None, {}) if identity else _weights.watch(source.runner, ranks)
    cache = Cache(source, ranks, identity, fingerprints)
    aux = AuxRows(queue.metadata_buffers)

    transceiver = Transceiver(cache.registered, ranks, settings)
    if ranks.rank == 0:
        _check_port(endpoint_of(transceiver), port)
        announce(_log, transceiver, cache.registered.model.identity, "set DISAGG_SECRETS_FILE")
    series = Series(scheduler.metrics_collector.labels, transceiver) if scheduler.metrics_collector else None
    return Rank(transceiver, cache, aux, weights, series)


def _source(scheduler: Any, kv_args: Any, has_draft: bool) -> Source:
    parallel = get_parallel()
    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    return Source(
        kv_args,
        runner=scheduler.tp_worker.model_runner,
        draft_runner=scheduler.draft_worker._draft_model_runners()[0] if has_draft else None,
        window_tail=max(storage.retained_window_lengths().values(), default=None),
        tensor=(parallel.attn_tp_rank, parallel.attn_tp_size),
        dp_rank=parallel.attn_dp_rank,
    )


def _check_port(endpoint: str, port: int | None) -> None:
    if port is not None and not endpoint.endswith(f":{port}"):
        raise InvalidError(f"a prefill must listen on its bootstrap port {port}, not at {endpoint}; unset DISAGG_PORTS")


def _opening_senders(create: Callable[..., None]) -> Callable[..., None]:
    """SGLang does not show a sender its prompt. Warm-ups and health checks get a sender of another back end."""

    def create_and_open(request: Any, *others: Any) -> None:
        create(request, *others)
        if isinstance(request.disagg_kv_sender, Sender):
            request.disagg_kv_sender.open(request.origin_input_ids)

    return create_and_open


def _opening_receivers(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_and_open(request: Any, is_rebootstrap: bool = False) -> Any:
        entry = create(request, is_rebootstrap)
        if isinstance(entry.kv_receiver, Receiver):
            entry.kv_receiver.open(request.origin_input_ids)
            if is_rebootstrap:
                entry.kv_receiver.fail(InvalidError("disagg cannot have a retracted request prefilled again"))
        return entry

    return create_and_open
