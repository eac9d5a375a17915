"""The scheduler's half: reads each request's `kv_transfer_params`, and takes part in every step."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from disagg import Error, InvalidError, RequestParams
from disagg._plugins.callers import caller_with
from disagg._plugins.errors import UnsupportedError

from . import _releases
from ._engine import Engine
from ._first_token import HandedToken
from ._layout import BlockTables
from ._loads import Loads
from ._messages import Introduction, Orders, Reports
from ._metrics import Stats
from ._offers import Offers
from ._routing import params_in
from ._worker import WorkerSide

_log = init_logger("vllm.disagg")

# An engine with only loads to wait for sleeps 1 ms between empty steps, and learns of a load two steps late. Waiting
# here instead holds up a new request for at most this long.
_IDLE_WAIT_SECONDS = 0.003


class SchedulerSide:
    def __init__(self, engine: Engine, worker: WorkerSide | None) -> None:
        """`worker` is the engine's only one, if that runs on this thread. Then neither waits for a step to be heard."""
        self._engine = engine
        self._worker = worker
        self._offers = Offers(engine)
        self._loads = Loads(engine)
        self._first_tokens: list[HandedToken] = []
        self._core: Any = None
        """The engine's process, unless the engine runs in its client's."""
        self._without_blocks: set[str] = set()
        self._reported_blocks = 0

    def bind(self, manager: KVCacheManager) -> None:
        """No hook lets a connector add a token to an answer, so this wraps the two calls that make up a step."""
        scheduler = caller_with("update_from_output")
        if scheduler is None:
            raise UnsupportedError("a scheduler that is not derived from vLLM's own")
        self._engine.manager = manager
        self._engine.scheduler = scheduler
        self._core = caller_with("process_output_sockets")
        scheduler.schedule = self._before(scheduler.schedule)
        scheduler.update_from_output = self._after(scheduler.update_from_output)

    def introduce(self, introduction: Introduction) -> None:
        self._engine.cache = introduction
        self._engine.address = RequestParams.from_json(introduction.params)

    def add(self, request: Request) -> None:
        try:
            self._read(request, request.kv_transfer_params or {})
        except Error as error:
            _log.error("Request %s has bad kv_transfer_params: %s", request.request_id, error)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        tokens = self._loads.tokens_to_load(request, cached_tokens)
        if tokens is not None:
            self._without_blocks.add(request.request_id)
        return tokens

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        self._without_blocks.discard(request.request_id)
        self._loads.allocated(request, blocks, tokens_to_load)

    def finish(self, request: Request, tables: BlockTables) -> tuple[bool, dict[str, Any] | None]:
        """Returns whether vLLM must keep the request's blocks, and its answer's `kv_transfer_params`."""
        self._loads.finish(request)
        answer = self._offers.finish_prefill(request, tables)
        keys = request.kv_transfer_params or {}
        # A first token that is handed over can end a request outside a step, and vLLM then drops its answer.
        if keys.get("do_remote_prefill") and self._engine.transfer.is_kv_consumer and request.num_output_tokens > 1:
            answer = self._offers.offer_history(request, tables)
        return self._offers.holds(request), answer

    def take_orders(self, step: SchedulerOutput) -> Orders:
        if self._without_blocks:
            self._offers.make_room()
            self._without_blocks.clear()
        number = self._offers.add_step(step)
        return self._take_orders(number)

    def make_room(self) -> bool:
        return self._offers.make_room()

    def note(self, output: KVConnectorOutput) -> None:
        meta = output.kv_connector_worker_meta
        reports = meta if isinstance(meta, Reports) else Reports()
        self._engine.stats.count("fallbacks", reports.fallbacks)
        self._offers.note(reports.offers, output.finished_sending or ())
        self._loads.note(reports, output.finished_recving or ())

    def needs_steps(self) -> bool:
        return bool(self._engine.orders or self._first_tokens or self._loads.has_pins or self._engine.stats.data)

    def take_stats(self) -> Stats | None:
        stats = self._engine.stats
        held_blocks = self._offers.held_blocks + self._loads.held_blocks
        if stats.is_empty() and held_blocks == self._reported_blocks:
            return None
        self._engine.stats = Stats()
        stats.data["held_blocks"] = self._reported_blocks = held_blocks
        return stats

    def _read(self, request: Request, keys: object) -> None:
        transfer = self._engine.transfer
        if not isinstance(keys, dict):
            # vLLM's own scheduler would die of them.
            request.kv_transfer_params = None
            raise InvalidError("they must be an object")
        if keys.get("do_remote_prefill") and transfer.is_kv_consumer:
            self._loads.claim_prompt(request, keys)
        elif keys.get("do_remote_decode") and transfer.is_kv_producer:
            self._offers.begin_prefill(request, keys)
            if keys.get("disagg_history"):
                self._loads.claim_history(request, keys)
        elif keys.get("withdraw") and transfer.is_kv_producer:
            self._offers.withdraw(params_in(keys).id)
        elif keys:
            _log.warning("Request %s: its kv_transfer_params ask nothing of a %s", request.request_id, transfer.kv_role)

    def _take_orders(self, step: int | None = None) -> Orders:
        orders = Orders(self._engine.orders, step)
        self._engine.orders = []
        return orders

    def _before(self, schedule: Callable[..., SchedulerOutput]) -> Callable[..., SchedulerOutput]:
        def schedule_what_has_loaded(*arguments: Any, **named: Any) -> SchedulerOutput:
            if self._worker and self._loads.under_way:
                self._take_loads_of(self._worker)
            return schedule(*arguments, **named)

        return schedule_what_has_loaded

    def _take_loads_of(self, worker: WorkerSide) -> None:
        engine = self._engine
        running, waiting = engine.scheduler.get_request_counts()
        has_other_work = running or waiting > self._loads.under_way or engine.orders or self._first_tokens
        # Data-parallel engines take their steps together.
        may_wait = not has_other_work and engine.config.parallel_config.data_parallel_size == 1
        reports = worker.take_successful_loads(_IDLE_WAIT_SECONDS if may_wait else 0)
        if reports.loads:
            self._loads.note(reports, ())
            loaded = {ending.request for ending in reports.loads}
            engine.scheduler._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving=loaded))
            self._first_tokens += self._loads.hand_over_first_tokens()
            if self._core:
                self._send_first_tokens()

    def _send_first_tokens(self) -> None:
        """With the step's outputs they would leave only once the request's next step has been launched."""
        outputs = self._with_first_tokens({})
        if hasattr(self._core, "_attach_weight_version"):
            self._core._attach_weight_version(outputs)
        for of_client in outputs.items():
            self._core.output_queue.put_nowait(of_client)

    def _with_first_tokens(self, outputs: dict[int, EngineCoreOutputs]) -> dict[int, EngineCoreOutputs]:
        # They go in front, since the same step may have a request's second token.
        for token in self._first_tokens:
            _releases.put_first(outputs.setdefault(token.client, EngineCoreOutputs()), token.output, token.logprobs)
        self._first_tokens.clear()
        return outputs

    def _after(self, update: Callable[..., dict[int, EngineCoreOutputs]]) -> Callable[..., object]:
        def update_with_first_tokens(*arguments: Any, **named: Any) -> dict[int, EngineCoreOutputs]:
            outputs = update(*arguments, **named)
            self._offers.complete_prefills(outputs.values())
            if self._worker:
                self._worker.obey(self._take_orders())
            self._first_tokens += self._loads.hand_over_first_tokens()
            return self._with_first_tokens(outputs)

        return update_with_first_tokens
