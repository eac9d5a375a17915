"""Starts a rank's transceiver, and answers what SGLang's scheduler asks of a rank.

A prefill's first rank listens on the bootstrap port. So a decoder needs no other address, and proves the secret there.
"""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.network import NetworkAddress

from disagg import InvalidError, RankGroup, RequestParams, RxSession, Transceiver, log_to
from disagg._plugins.callers import caller_with
from disagg._plugins.errors import refuse
from disagg._plugins.groups import NestedGroup
from disagg.torch import TorchGroup

from . import _cache, _options, _weights
from ._aux import AuxRows
from ._rank import Rank
from ._receiver import Receiver
from ._sender import Sender

_log = logging.getLogger("sglang.disagg")

_GATHER_SECONDS = 600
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
        refuse({f"a cache with the state `{kind.value}`": True for kind in kv_args.state_types})
        queue = caller_with("_init_kv_manager")
        assert queue is not None
        is_prefill = mode == DisaggregationMode.PREFILL
        self.rank = _start(queue, queue.bootstrap_port if is_prefill else None)
        if is_prefill:
            queue.create_sender = _opening_senders(queue.create_sender)
        else:
            queue._create_receiver_and_enqueue = _opening_receivers(queue._create_receiver_and_enqueue)
            # SGLang would free a failed request's pages after 30 s, though a frozen sender can still write them.
            queue.transfer_queue.enable_deferred_kv_release = True
            queue.transfer_queue.deferred_kv_release_timeout = math.inf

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


def _start(queue: Any, port: int | None) -> Rank:
    """Every rank of the server must call this."""
    log_to(_log)
    parallel, pool, config = get_parallel(), queue.token_to_kv_pool, queue.scheduler.model_config
    ranks: RankGroup = TorchGroup(parallel.tp_group.cpu_group)
    if parallel.pp_size > 1:
        ranks = NestedGroup(ranks, TorchGroup(parallel.pp_group.cpu_group))
    settings = _options.settings(port if ranks.rank == 0 else None)

    model = queue.scheduler.tp_worker.model_runner.model
    identity = os.environ.get(_weights.IDENTITY_VARIABLE, "")
    started_at = psutil.Process().create_time()
    weights, fingerprints = (None, {}) if identity else _weights.watch(model, config, ranks, started_at)

    ends = ranks.all_gather(str(pool.start_layer + pool.layer_num).encode(), _GATHER_SECONDS)
    tensor = parallel.attn_tp_rank, parallel.attn_tp_size
    place = _cache.Place(max(map(int, ends)), config.get_total_num_kv_heads(), tensor, parallel.attn_dp_rank)
    attention = {layer.layer_id: layer for layer in model.modules() if isinstance(layer, RadixAttention)}
    cache = _cache.register(pool, place, attention, identity, fingerprints)
    aux = AuxRows(queue.metadata_buffers)

    transceiver = Transceiver(cache, ranks, settings)
    if ranks.rank == 0:
        _announce(transceiver, cache.model.identity, port)
    return Rank(transceiver, cache.device == "cpu", pool.page_size, aux, weights)


def _announce(transceiver: Transceiver, identity: str, port: int | None) -> None:
    endpoint = transceiver.params().to_dict()["ctx_info_endpoint"]
    if port is not None and not endpoint.endswith(f":{port}"):
        raise InvalidError(f"a prefill must listen on its bootstrap port {port}, not at {endpoint}; unset DISAGG_PORTS")
    links = ", ".join(transceiver.transports())
    _log.info("The transceiver is at %s, with the links %s, and model identity %s", endpoint, links, identity)
    if port is not None and endpoint.startswith(("127.", "[::1]")):
        _log.warning("Only decoders on this host can reach it. Between hosts or pods, set DISAGG_SECRETS_FILE.")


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
