"""What a scheduler sends: a prefill's cache, and a decoder's for the next turn.

With the calls in turn, a prefill is offered when it ends. With both at once it is opened when it arrives, and each step
sends what it computes. Either way vLLM keeps a finished request's blocks until every worker reports their release.
"""

import itertools
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from disagg import RequestParams

from ._engine import Engine, remember
from ._first_token import allow_an_end_token, first_token_of
from ._layout import BlockTables
from ._messages import CancelOffer, Ending, Finish, Open, Send
from ._prompts import stop_after
from ._routing import Answer, Place, Sequence, params_at_once, params_in

_ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)

# Meanwhile the decoder holds blocks for the request. If those kept out an earlier request whose prefill fills our own
# cache, neither could go on. So a prefill that queues for longer is offered in turn after all.
_MOST_SECONDS_QUEUED = 2


@dataclass
class _Prefill:
    call: Answer
    place: Place
    tokens: int
    """How many move, which may be none."""
    tag: str
    sampling: str | None
    """Set if the first token is handed over."""
    arrival: float
    streamed_tokens: int = 0
    last_step: int | None = None


@dataclass
class _Finished:
    """A prefill that has ended in this step, whose outputs are yet to come."""

    request: Request
    order: Finish | None
    sampling: str | None


@dataclass
class _Offer:
    """A finished request that keeps its blocks."""

    call_id: int | None
    """`None` for a history."""
    blocks: int
    endings: list[Ending]


class Offers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: OrderedDict[str, Answer] = OrderedDict()
        self._prefills: dict[str, _Prefill] = {}
        self._streams: dict[str, _Prefill] = {}
        self._offers: dict[str, _Offer] = {}
        self._histories: dict[str, None] = {}
        """Those of the offers that may still be withdrawn to make room, the oldest first."""
        self._withdrawn_history: str | None = None
        self._just_finished: dict[str, _Finished] = {}
        self._step_numbers = itertools.count()
        self.held_blocks = 0

    def begin_prefill(self, request: Request, keys: dict[str, Any]) -> None:
        engine = self._engine
        sequence = Sequence.of(request.request_id)
        is_vouched_for = bool(keys.get("first_token"))
        may_be_ignored = not is_vouched_for and not keys.get("at_once") and engine.cache.keeps_every_token
        if may_be_ignored:
            allow_an_end_token(request)
        sampling = engine.sampling(request) if is_vouched_for or may_be_ignored else None
        call = self._join_call(sequence, keys, has_first_token=sampling is not None)
        if call is None:
            return
        tokens = engine.prompts.movable_tokens(request, call.has_first_token, call.held_back)
        prefill = _Prefill(call, sequence.place, tokens, engine.tag(request, tokens), sampling, time.monotonic())
        self._prefills[request.request_id] = prefill
        if tokens:
            stop_after(request, tokens)
        if tokens and call.is_at_once:
            self._streams[request.request_id] = prefill
            self._open(request.request_id, prefill)

    def withdraw(self, call_id: int) -> None:
        for name in [name for name, prefill in self._prefills.items() if prefill.call.params.id == call_id]:
            self._end_stream(name)
            del self._prefills[name]
        self._engine.orders += [CancelOffer(name) for name, offer in self._offers.items() if offer.call_id == call_id]

    def make_room(self) -> bool:
        """A history only saves time, so the oldest gives way to a request. Returns whether blocks are about to be free."""
        if self._histories and self._withdrawn_history not in self._offers:
            self._withdrawn_history = next(iter(self._histories))
            del self._histories[self._withdrawn_history]
            self._engine.orders.append(CancelOffer(self._withdrawn_history))
        return self._withdrawn_history in self._offers

    def add_step(self, step: SchedulerOutput) -> int | None:
        """Returns a number for the step, if it has prefills."""
        self._stream(step)
        prefills = [self._prefills[name] for name in step.num_scheduled_tokens if name in self._prefills]
        number = next(self._step_numbers) if prefills else None
        for prefill in prefills:
            prefill.last_step = number
        return number

    def finish_prefill(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        """Returns the call's answer."""
        name = request.request_id
        prefill = self._prefills.pop(name, None)
        if prefill is None or request.status not in _ENDED_WELL:
            self._end_stream(name)
            return None
        finish = Finish(name) if prefill.tokens else None
        if finish:
            if not self._streams.pop(name, None):
                self._open(name, prefill)
                tokens = range(prefill.tokens)
                self._engine.orders.append(Send(name, tokens, tables, is_computed=True, step=prefill.last_step))
            self._hold(finish, prefill.call.params.id, tables)
        self._just_finished[name] = _Finished(request, finish, prefill.sampling)
        return prefill.call.write()

    def offer_history(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` with which the next turn's prefill can load it."""
        engine = self._engine
        name = request.request_id
        # The last token was sampled, but has not been through the model.
        tokens = list(request.all_token_ids[: request.num_tokens - engine.prompts.held_back])
        # A step that is under way may have overwritten the state already.
        can_move = not engine.cache.has_state and request.prompt_embeds is None and request.status in _ENDED_WELL
        is_wanted = engine.options.history_seconds and len(tokens) >= max(1, engine.options.least_history_tokens)
        if not (can_move and is_wanted and Sequence.of(name).place == Place()):
            return None
        params = engine.address.with_id(_new_id()).with_nonce()
        tagged = params.with_tag(engine.prompts.history_tag(request, len(tokens)))
        engine.orders.append(Open(name, tagged.to_json(), len(tokens), history=tokens))
        engine.orders.append(Send(name, range(len(tokens)), tables, is_computed=True))
        self._hold(Finish(name, keep_seconds=engine.options.history_seconds), None, tables)
        self._histories[name] = None
        history = params.with_history(tokens).to_dict()
        return {"do_remote_decode": True, "do_remote_prefill": False, "disagg_history": history}

    def holds(self, request: Request) -> bool:
        return request.request_id in self._offers

    def complete_prefills(self, clients: Iterable[EngineCoreOutputs]) -> None:
        """A request's log-probabilities are only in the step's outputs, which come after its finish."""
        if not self._just_finished:
            return
        for client in clients:
            for index, output in enumerate(client.outputs):
                finished = self._just_finished.get(output.request_id)
                if finished is None:
                    continue
                # Even after an end token the router must call the decoder, which gives the client its answer.
                output.finish_reason = FinishReason.LENGTH
                output.stop_reason = None
                if finished.order and finished.sampling:
                    finished.order.first_token = first_token_of(finished.request, client, index, finished.sampling)
        self._just_finished.clear()

    def note(self, endings: list[Ending], released: Iterable[str]) -> None:
        """Takes some workers' reports, and the requests of which all have reported."""
        for ending in endings:
            self._offers[ending.request].endings.append(ending)
        for name in released:
            if offer := self._offers.pop(name, None):
                self._histories.pop(name, None)
                self.held_blocks -= offer.blocks
                self._engine.stats.count_offer(offer.endings, is_history=offer.call_id is None)

    def _join_call(self, sequence: Sequence, keys: dict[str, Any], has_first_token: bool) -> Answer | None:
        """`None` if no answer will tell the decoder of this sequence."""
        engine = self._engine
        call = self._calls.get(sequence.call)
        # A client may use its request id again, and then a place comes up twice.
        if call and sequence.place not in call.places:
            call.places.add(sequence.place)
            return call
        given = params_in(keys) if "disagg" in keys else RequestParams().with_id(_new_id())
        is_at_once = bool(keys.get("at_once")) and _endpoint(given) == _endpoint(engine.address)
        if sequence.place.prompt and not is_at_once:
            return None
        params = engine.address.with_id(given.id)
        # The answer leaves before the workers hear of the offer, so the nonce is drawn here.
        params = params_at_once(params) if is_at_once else params.with_nonce()
        call = Answer(params, {sequence.place}, has_first_token, engine.is_one_of_several, is_at_once)
        call.held_back = engine.prompts.held_back
        remember(self._calls, sequence.call, call)
        return call

    def _stream(self, step: SchedulerOutput) -> None:
        """Has the workers send what this step computes."""
        for name, prefill in list(self._streams.items()):
            has_queued_too_long = time.monotonic() - prefill.arrival > _MOST_SECONDS_QUEUED
            if name in (step.preempted_req_ids or ()):
                self._fall_back_to_turns(name)
            elif name in step.num_scheduled_tokens:
                computed = self._engine.scheduler.requests[name].num_computed_tokens + step.num_scheduled_tokens[name]
                tokens = range(prefill.streamed_tokens, min(computed, prefill.tokens))
                if tokens:
                    prefill.streamed_tokens = tokens.stop
                    tables = self._engine.manager.get_block_ids(name)
                    self._engine.orders.append(Send(name, tokens, tables, is_computed=False))
            elif has_queued_too_long and not prefill.streamed_tokens:
                self._fall_back_to_turns(name)

    def _open(self, name: str, prefill: _Prefill) -> None:
        params = prefill.place.params(prefill.call.params).with_tag(prefill.tag)
        self._engine.orders.append(Open(name, params.to_json(), prefill.tokens))

    def _hold(self, finish: Finish, call_id: int | None, tables: BlockTables) -> None:
        blocks = sum(len(table) - table.count(0) for table in tables)
        self._offers[finish.request] = _Offer(call_id, blocks, [])
        self.held_blocks += blocks
        self._engine.orders.append(finish)

    def _end_stream(self, name: str) -> None:
        """No receiver can succeed with an offer that was not finished, so its blocks may be freed at once."""
        if self._streams.pop(name, None):
            self._engine.orders.append(CancelOffer(name))

    def _fall_back_to_turns(self, name: str) -> None:
        """The decoder's load fails, and the answer tells the router to call it again."""
        prefill = self._prefills[name]
        self._end_stream(name)
        params = self._engine.address.with_id(prefill.call.params.id).with_nonce()
        prefill.call = replace(prefill.call, params=params, places={prefill.place}, is_at_once=False)


def _new_id() -> int:
    # 53 bits survive any JSON library.
    return secrets.randbits(53)


def _endpoint(params: RequestParams) -> object:
    return params.to_dict().get("ctx_info_endpoint")
