"""A worker's half: turns the scheduler's orders into sessions, and reports what becomes of them."""

import time
from contextlib import suppress
from dataclasses import dataclass

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from disagg import (
    Aux,
    CancelledError,
    Error,
    Grant,
    Pages,
    RequestParams,
    RxSession,
    Status,
    Transceiver,
    TxSession,
)
from disagg._plugins.fallbacks import Fallbacks

from ._messages import (
    CancelLoad,
    CancelOffer,
    Claim,
    Decline,
    Ending,
    Finish,
    FirstToken,
    Load,
    Open,
    Order,
    Orders,
    Reports,
    Send,
)
from ._registration import Registration
from ._streaming import Streaming, queued_work

_log = init_logger("vllm.disagg")

# A cancelled offer's copies end within moments. Until they do, the transceiver would refuse a load into its blocks.
_CANCEL_SECONDS = 0.1


@dataclass
class _Sending:
    session: TxSession | None
    """`None` if it could not be opened."""
    tokens: int
    is_history: bool
    is_finished: bool = False


@dataclass
class _Receiving:
    order: Load
    session: RxSession
    began: float


class WorkerSide:
    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.streaming = Streaming(registration.layout, registration.streams_by_layer)
        self._transceiver: Transceiver | None = registration.start()
        self._postponed: list[Order] = []
        self._offers: dict[str, _Sending] = {}
        self._claims: dict[str, RxSession] = {}
        self._loads: dict[str, _Receiving] = {}
        self._quarantine: dict[int, RxSession] = {}
        self._results = KVConnectorTransferResults()
        self._reports = Reports()
        self._fallbacks = Fallbacks(self.transceiver)

    @property
    def transceiver(self) -> Transceiver:
        assert self._transceiver, "the cache is asleep"
        return self._transceiver

    def stop(self) -> None:
        """Has every peer let go of the cache's memory."""
        if self._transceiver:
            self._transceiver.shutdown()
            self._transceiver = None

    def restart(self) -> None:
        """Every worker of the engine must call this."""
        if not self._transceiver:
            self._transceiver = self.registration.start()
            self._fallbacks = Fallbacks(self._transceiver)
            self.obey(Orders([]))

    def obey(self, orders: Orders) -> None:
        self._postponed += orders.orders
        if self._transceiver:
            due, self._postponed = self._postponed, []
            for order in due:
                self._obey(order)

    def take_results(self) -> KVConnectorTransferResults:
        self._poll_offers()
        self._poll_loads()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_reports(self) -> Reports | None:
        if self._reports.offers or self._reports.loads:
            self._count_fallbacks()
        reports, self._reports = self._reports, Reports()
        return None if reports == self._reports else reports

    def take_successful_loads(self, seconds: float) -> Reports:
        """For a scheduler on this thread. It waits that long for the oldest load, and leaves failures to the steps."""
        if seconds and self._loads:
            with suppress(TimeoutError):
                next(iter(self._loads.values())).session.released().wait(seconds)
        reports = Reports()
        for name, load in list(self._loads.items()):
            status = load.session.status()
            if status.released and not status.error:
                reports.loads.append(_ending_of_load(self._loads.pop(name), status))
                reports.released_pins[load.order.pin] += 1
        if reports.loads:
            self._count_fallbacks()
        return reports

    def _obey(self, order: Order) -> None:
        match order:
            case Open():
                self._open(order)
            case Send():
                self._send(order)
            case Finish():
                self._finish(order)
            case CancelOffer() if order.request in self._offers:
                self._cancel_offer(order.request)
            case Claim():
                self._claim(order)
            case Load():
                self._load(order)
            case CancelLoad() if order.request in self._claims:
                self._claims.pop(order.request).cancel()
            case CancelLoad() if order.request in self._loads:
                self._loads[order.request].session.cancel()
            case Decline():
                with suppress(Error):
                    self.transceiver.decline(RequestParams.from_json(order.params))

    def _open(self, order: Open) -> None:
        offer = self._offers[order.request] = _Sending(None, order.tokens, order.history is not None)
        params, pages = RequestParams.from_json(order.params), Pages(order.tokens)
        try:
            if order.history is None:
                offer.session = self.transceiver.send(params, pages)
            else:
                offer.session = self.transceiver.send_history(params, pages, order.history)
        except Error as error:
            _log_failure(order.request, "sent", error)

    def _send(self, order: Send) -> None:
        offer = self._offers[order.request]
        if offer.session is None:
            return
        try:
            self.registration.check_weights()
            pages = self.registration.layout.pages(order.tables, offer.tokens)
            if order.is_computed:
                self.streaming.send_computed(offer.session, pages, order.step)
            else:
                self.streaming.add(offer.session, order.tokens, pages)
        except Error as error:
            offer.session.abort(error)

    def _finish(self, order: Finish) -> None:
        offer = self._offers[order.request]
        offer.is_finished = True
        token = order.first_token
        if offer.session:
            try:
                offer.session.finish(Aux([token.id], user=token.details) if token else None)
                offer.session.keep_for(order.keep_seconds)
            except Error as error:
                offer.session.abort(error)

    def _cancel_offer(self, name: str) -> None:
        offer = self._offers[name]
        if offer.session:
            offer.session.cancel()
        if offer.session and not offer.is_finished:
            with suppress(TimeoutError):
                offer.session.released().wait(_CANCEL_SECONDS)
        if not offer.is_finished:
            del self._offers[name]

    def _claim(self, order: Claim) -> None:
        try:
            self._claims[order.request] = self.transceiver.claim(RequestParams.from_json(order.params))
        except Error as error:
            _log_failure(order.request, "loaded", error)

    def _load(self, order: Load) -> None:
        session = self._claims.pop(order.request, None)
        if session is None:
            self._end_load(order, Ending(order.request, "InvalidError"))
            self._reports.released_pins[order.pin] += 1
            return
        self._loads[order.request] = _Receiving(order, session, time.monotonic())
        layout = self.registration.layout
        try:
            self.registration.check_weights()
            if order.needs_zeroing:
                layout.clear_unloaded(order.tables, order.tokens)
            # Even an event that has nothing to wait for would need a turn on a GPU that is shared.
            is_idle = layout.device.type != "cuda" or torch.cuda.current_stream(layout.device).query()
            after = None if is_idle else queued_work(layout.device)
            pages = layout.pages(order.tables, order.tokens.stop)
            session.grant(Grant(pages, cached_tokens=order.tokens.start, after=after, ready=is_idle))
        except Error as error:
            session.abort(error)

    def _poll_offers(self) -> None:
        for name, offer in list(self._offers.items()):
            status = offer.session.status() if offer.session else None
            if offer.is_finished and (status is None or status.released):
                if status and status.path:
                    self.streaming.is_mapped = status.path == "mapped"
                if status and not offer.is_history:
                    _log_failure(name, "sent", status.error)
                self._reports.offers.append(_ending(name, status) if status else Ending(name, "InvalidError"))
                self._results.finished_sending.add(name)
                del self._offers[name]
            elif offer.session and status and status.error:
                # vLLM never tries a load again, so do not keep the blocks for that.
                offer.session.cancel()

    def _poll_loads(self) -> None:
        for name, load in list(self._loads.items()):
            status = load.session.status()
            # A success waits for its release, as vLLM takes a running request's blocks to be shared if they are pinned.
            if status.error or status.released:
                _log_failure(name, "loaded", status.error, is_expected=load.order.is_optional)
                self._end_load(load.order, _ending_of_load(load, status))
                self._quarantine[load.order.pin] = load.session
                del self._loads[name]
        for pin, session in list(self._quarantine.items()):
            if session.status().released:
                self._reports.released_pins[pin] += 1
                del self._quarantine[pin]

    def _end_load(self, order: Load, ending: Ending) -> None:
        self._reports.loads.append(ending)
        self._results.finished_recving.add(order.request)
        if ending.error and not order.is_optional:
            self._results.failed_recving.add(order.request)

    def _count_fallbacks(self) -> None:
        if self._transceiver:
            self._reports.fallbacks += self._fallbacks.take_new()


def _ending(name: str, status: Status) -> Ending:
    return Ending(name, type(status.error).__name__ if status.error else None, status.bytes, status.path)


def _ending_of_load(load: _Receiving, status: Status) -> Ending:
    ending = _ending(load.order.request, status)
    ending.seconds = time.monotonic() - load.began
    aux = None if status.error else load.session.wait().aux
    if aux and aux.first_tokens:
        ending.first_token = FirstToken(aux.first_tokens[0], aux.user)
    return ending


def _log_failure(request: str, verb: str, error: Error | None, is_expected: bool = False) -> None:
    if error:
        log = _log.debug if is_expected or isinstance(error, CancelledError) else _log.error
        log("Request %s was not %s: %s", request, verb, error)
