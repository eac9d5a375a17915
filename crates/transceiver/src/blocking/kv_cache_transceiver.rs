//! The blocking calls of TensorRT-LLM's transceiver, over one ledger of requests for each direction.

use std::sync::Arc;
use std::time::Instant;

use disagg_core::cache::Pages;
use disagg_core::request::{Grant, KvSlice, RequestParams, ScheduleStyle};
use disagg_core::session::AfterDelivery;
use disagg_core::{Census, Error, ErrorKind, Result, ensure, error};

use super::ledger::Ledger;
use super::rounds::{count_outcomes, rounds};
use super::{Request, RequestState, TransferStatus};
use crate::{RxSession, Transceiver, TxSession};

/// A [`Transceiver`] behind the blocking calls of TensorRT-LLM's transceiver.
///
/// **Only [`TransferStatus::released`], or [`cancel_request`](Self::cancel_request) returning true, lets an
/// engine reuse a request's pages.** Only one of the two happens, and only once. "Failed" does not free them.
///
/// The calls marked *collective* agree over the instance's [`RankGroup`](crate::RankGroup): every rank must
/// make them in the same order. They fail, rather than hang, if a rank makes another call or stays away for
/// the group timeout. A rank that has gone or stayed away breaks the group for good: every open request fails, so does
/// [`health`](Transceiver::health), and only `cancel_request` can still hand pages back. Under attention DP each
/// group agrees by itself, over connections of its own, and need not keep in step with the others.
///
/// Dropping it cancels its requests, and shuts the transceiver down unless that is shared.
///
/// ```
/// use disagg_transceiver::*;
///
/// let cache = KvCacheManager::builder(&Model::named("gpt2", DType::Bf16)?).capacity_tokens(256);
/// let prefill = cache.clone().build()?;
/// let decode = cache.build()?;
/// let mut context = KvCacheTransceiver::new(Transceiver::builder(&prefill).start_blocking()?);
/// let mut generation = KvCacheTransceiver::new(Transceiver::builder(&decode).start_blocking()?);
///
/// let sent = Request::context(context.get_disaggregated_params().with_id(7), 100)?;
/// sent.set_aux(Aux::first_token(42));
/// context.respond_and_send_async(&sent, prefill.allocate(100)?)?;
///
/// let request = Request::generation(sent.params())?;
/// generation.request_and_receive_async(&request, decode.allocate(100)?)?;
/// // With a count instead of `None`, it waits for only so many.
/// let status = generation.check_gen_transfer_status(None)?;
/// assert_eq!((status.completed, status.released), (vec![RequestId(7)], vec![RequestId(7)]));
/// assert_eq!(request.aux().first_tokens, [42]);
/// # Result::<()>::Ok(())
/// ```
pub struct KvCacheTransceiver {
    sends: Ledger<TxSession>,
    receives: Ledger<RxSession>,
    transceiver: Arc<Transceiver>,
}

impl KvCacheTransceiver {
    /// Wraps `transceiver`, which other threads may share, say for a health check.
    pub fn new(transceiver: impl Into<Arc<Transceiver>>) -> Self {
        Self { sends: Ledger::default(), receives: Ledger::default(), transceiver: transceiver.into() }
    }

    /// The transceiver inside.
    pub fn transceiver(&self) -> &Transceiver {
        &self.transceiver
    }

    /// What a router needs to call both sides at once: add a request id, and mark it generation-first.
    pub fn get_disaggregated_params(&self) -> RequestParams {
        self.transceiver.params()
    }

    /// *Collective.* Holds each new generation-first request in `ContextWaitScheduler`, and moves those whose
    /// generation ranks have all granted pages on to `ContextInit`. Call it in every iteration.
    ///
    /// # Errors
    /// If the ranks cannot agree. A request that cannot be opened only fails itself.
    pub fn prepare_context_requests<'a>(
        &mut self,
        requests: impl IntoIterator<Item = &'a Request>,
    ) -> Result<()> {
        self.transceiver.check_group()?;
        for request in requests {
            let is_new = request.state() == RequestState::ContextInit && self.sends.entry(request).is_none();
            if is_new
                && request.params().schedule_style == ScheduleStyle::GenerationFirst
                && self.open_send(request).is_ok()
            {
                request.record().state = RequestState::ContextWaitScheduler;
            }
        }
        self.context_rounds("prepare_context_requests", Some(0))
    }

    /// Offers a request's next slice, which must bring its pages; [`Pages`] alone stand for the whole prompt.
    /// The [last](KvSlice::last) slice also sends the request's aux and moves it to `ContextTransInProgress`.
    ///
    /// # Errors
    /// If the request has failed, another has its id, or the slice is wrong.
    pub fn respond_and_send_async(&mut self, request: &Request, slice: impl Into<KvSlice>) -> Result<()> {
        if let Some(error) = request.error() {
            return Err(error);
        }
        let state = request.state();
        let takes_slices = matches!(state, RequestState::ContextInit | RequestState::ContextWaitScheduler);
        ensure!(takes_slices, Invalid, "request {} is in state {state}, and takes no slice", request.id());
        if self.sends.entry(request).is_none() {
            self.fail_if_group_is_broken(request)?;
            self.open_send(request)?;
        }
        let Some(session) = self.sends.entry(request).and_then(|entry| entry.session.as_ref()) else {
            return Ok(());
        };
        let slice = slice.into();
        let is_last = slice.is_last();
        session.send(slice)?;
        if is_last {
            session.finish(request.aux());
            request.record().state = RequestState::ContextTransInProgress;
        }
        Ok(())
    }

    /// Starts receiving a request, and moves it to `GenerationTransInProgress`. With the `overlap` setting
    /// off it is *collective* and also waits for the outcome, which the next status call lists as usual.
    ///
    /// # Errors
    /// If another request has its id, which leaves that one unharmed; or if it cannot be opened, which the
    /// next status call makes known to all ranks.
    pub fn request_and_receive_async(&mut self, request: &Request, grant: impl Into<Grant>) -> Result<()> {
        let opened = self.open_receive(request, grant.into());
        if self.transceiver.settings().overlap { opened } else { self.wait_for(request, opened) }
    }

    /// *Collective.* Receives a request, and ends with it `GenerationTransComplete` and its aux applied, or
    /// with an error, on all ranks alike. No status call lists it, unless a failure leaves its pages in
    /// quarantine for longer than the `status_wait` setting: then [`has_inflight_transfer`] stays true, and a
    /// later status call lists the release. After any other failure, `cancel_request` hands the pages back.
    ///
    /// # Errors
    /// Why it failed on some rank, or as for [`request_and_receive_async`](Self::request_and_receive_async).
    ///
    /// [`has_inflight_transfer`]: Self::has_inflight_transfer
    pub fn request_and_receive_sync(&mut self, request: &Request, grant: impl Into<Grant>) -> Result<()> {
        let opened = self.open_receive(request, grant.into());
        let is_ours = self.receives.entry(request).is_some()
            && opened.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::Duplicate);
        let waited = self.wait_for(request, opened);
        if is_ours {
            self.receives.forget_news(request);
        }
        waited?;
        match request.error() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// *Collective.* What has become of the requests being sent.
    ///
    /// With `None` it blocks until all whose last slice has been offered have an outcome. With `Some(0)` it
    /// takes one round and does not wait. With `Some(n)` it waits for `n` outcomes, or as many as there can
    /// be, for at most the `status_wait` setting.
    ///
    /// A request that fails after its last slice keeps its pages for a lease, in case of a retry;
    /// `cancel_request` cuts that short. To prefill it again, use the next attempt number.
    ///
    /// # Errors
    /// If the ranks cannot agree.
    pub fn check_context_transfer_status(
        &mut self,
        at_least_request_num: Option<usize>,
    ) -> Result<TransferStatus> {
        self.context_rounds("check_context_transfer_status", at_least_request_num)?;
        Ok(self.sends.take_status())
    }

    /// *Collective.* What has become of the requests being received. It waits as
    /// [`check_context_transfer_status`](Self::check_context_transfer_status) does.
    ///
    /// # Errors
    /// If the ranks cannot agree.
    pub fn check_gen_transfer_status(
        &mut self,
        at_least_request_num: Option<usize>,
    ) -> Result<TransferStatus> {
        let call = "check_gen_transfer_status";
        let agreed =
            count_outcomes(&self.transceiver, &mut self.receives, call, at_least_request_num, |_| true);
        if agreed.is_err() {
            self.fail_all_if_group_is_broken();
        }
        agreed?;
        Ok(self.receives.take_status())
    }

    /// Whether every request being received has been released.
    pub fn check_gen_transfer_complete(&self) -> bool {
        !self.receives.has_any_in_flight()
    }

    /// Whether the request has begun and has not been released.
    pub fn has_inflight_transfer(&self, request: &Request) -> bool {
        self.sends.is_in_flight(request) || self.receives.is_in_flight(request)
    }

    /// Cancels a request on both sides, even one that has not begun here. The other ranks learn of it in the
    /// next status call.
    ///
    /// Returns true if this call hands this rank's pages back to the engine; no status then lists them as released.
    /// False means that they are still in use, so ask again or wait for their release; or that they have been handed
    /// back before.
    pub fn cancel_request(&mut self, request: &Request) -> bool {
        let error = error!(Cancelled, "request {} was cancelled", request.id());
        if self.sends.has_listed_release_of(request) || self.receives.has_listed_release_of(request) {
            request.hand_back_pages();
        }
        // Opening it is what tells the other side, which would otherwise wait out a lease.
        let _ = match request.state() {
            _ if self.has_inflight_transfer(request) => Ok(()),
            RequestState::ContextInit => self.open_send(request),
            RequestState::GenerationInit => {
                self.receives.open(request, || self.transceiver.open_decline(&request.params()))
            }
            _ => Ok(()),
        };
        let is_send_free = self.sends.cancel(request, &error);
        let is_receive_free = self.receives.cancel(request, &error);
        is_send_free && is_receive_free && request.hand_back_pages()
    }

    /// As [`Transceiver::shutdown`].
    pub fn shutdown(&mut self) -> Census {
        self.transceiver.shutdown()
    }

    fn open_send(&mut self, request: &Request) -> Result<()> {
        let params = request.params();
        let pages = Pages::unallocated(request.record().prompt_tokens);
        let opened = self.sends.open(request, || {
            let is_alone = self.transceiver.group.lock().size() == 1;
            let after_delivery = if is_alone { AfterDelivery::Release } else { AfterDelivery::KeepForRetry };
            let session = self.transceiver.open_send(&params, &pages, after_delivery)?;
            request.record().params = session.params().clone();
            Ok(session)
        });
        if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Duplicate) {
            self.transceiver.driver.step(|node| node.note_second_offer(&params, &pages));
        }
        opened
    }

    fn open_receive(&mut self, request: &Request, grant: Grant) -> Result<()> {
        let is_new = request.state() == RequestState::GenerationInit;
        ensure!(is_new, Duplicate, "request {} has been asked for already", request.id());
        self.fail_if_group_is_broken(request)?;
        self.receives.open(request, || self.transceiver.receive(&request.params(), grant))?;
        request.record().state = RequestState::GenerationTransInProgress;
        Ok(())
    }

    /// A failure leaves the other context ranks' sessions alone, so that a retry finds them.
    fn context_rounds(&mut self, call: &str, at_least: Option<usize>) -> Result<()> {
        let stops = |error: &Error| error.kind() == ErrorKind::Cancelled;
        let agreed = count_outcomes(&self.transceiver, &mut self.sends, call, at_least, stops);
        if agreed.is_err() {
            self.fail_all_if_group_is_broken();
        }
        agreed
    }

    fn fail_if_group_is_broken(&self, request: &Request) -> Result<()> {
        let checked = self.transceiver.check_group();
        if let Err(error) = &checked {
            request.fail(error);
        }
        checked
    }

    /// Without the other ranks no request can be decoded, so none may keep its pages for that.
    fn fail_all_if_group_is_broken(&mut self) {
        if let Err(error) = self.transceiver.check_group() {
            self.sends.fail_all(&error);
            self.receives.fail_all(&error);
        }
    }

    /// Takes part in the rounds even if this rank could not open the request, since the others may have.
    fn wait_for(&mut self, request: &Request, opened: Result<()>) -> Result<()> {
        let is_duplicate = opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Duplicate);
        let mut failed_at = None;
        let patience = self.transceiver.settings().status_wait;
        let satisfied = |ledger: &Ledger<RxSession>| match ledger.entry(request) {
            _ if is_duplicate => true,
            // It has ended but is not released yet, so its pages may be in quarantine. Wait only so long for them.
            Some(entry) if entry.has_agreed_outcome => {
                failed_at.get_or_insert_with(Instant::now).elapsed() >= patience
            }
            Some(entry) => !entry.awaited,
            None => true,
        };
        let has_news = |ledger: &Ledger<RxSession>| {
            ledger.entry(request).is_none_or(|entry| {
                entry.vote().released || (entry.vote().error.is_some() && !entry.has_agreed_outcome)
            })
        };
        let agreed = rounds(
            &self.transceiver,
            &mut self.receives,
            "request_and_receive_sync",
            |_| true,
            satisfied,
            has_news,
        );
        if agreed.is_err() {
            self.fail_all_if_group_is_broken();
        }
        if !is_duplicate && self.receives.entry(request).is_some_and(|entry| !entry.has_agreed_outcome) {
            let alone = || error!(Invalid, "not every rank is receiving request {}", request.id());
            self.receives.cancel(request, &agreed.clone().err().unwrap_or_else(alone));
        }
        agreed.and(opened)
    }
}

impl std::fmt::Debug for KvCacheTransceiver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KvCacheTransceiver").field("transceiver", &self.transceiver).finish_non_exhaustive()
    }
}
