//! Two faults in mid-transfer, which a link must survive: a cancel, and a context rank that is killed.
//!
//! The context ranks offer a request layer by layer, but never its last layer or its aux, so even the fastest link
//! is in mid-transfer. The fault comes as the first bytes reach the receiver of one pair.

use std::io::Read;
use std::time::Duration;

use disagg_transceiver::{Error, ErrorKind, Grant, KvSlice, Pages, Result, Session, SessionState};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use super::all_ranks::{AllRanks, Team};
use super::clock::{self, now};
use super::content::{self, Allocation};
use super::group::Group;
use super::job::{PATIENCE, Pair, Part, Wave, WaveKind};
use super::prefill::layers;
use super::rank::Rank;
use super::token_listener::lost;
use crate::failed;

/// The id of the request that meets the fault.
const FAULTED_ID: u64 = 1;
/// The request that shows that the link still works after a cancel.
pub const FOLLOW_UP: Wave = Wave { requests: 2..3, kind: WaveKind::WarmUp };

/// How the ranks recovered from a fault.
#[derive(Clone, Copy, Default)]
pub struct Recovery {
    /// From a cancel to the release of the pages; from a kill to the last report of it.
    pub took: Duration,
    /// Whether pages came back only when the dead rank was evicted.
    pub quarantined: bool,
}

/// What one rank saw of a kill, on the shared clock.
#[derive(Default, Serialize, Deserialize)]
struct KillTimes {
    /// When the sender killed itself.
    death: Option<Duration>,
    /// When this rank's session failed for that.
    report: Option<Duration>,
}

/// A rank's share of the request that meets the fault.
struct FaultedRequest {
    session: Box<dyn std::ops::Deref<Target = Session>>,
    pages: Pages,
}

/// The conductor's part in [`Rank::cancel`], up to the follow-up request.
pub fn watch_cancel(all_ranks: &mut AllRanks) -> Result<Recovery> {
    all_ranks.barrier()?;
    all_ranks.agree_on_start()?;
    let took = all_ranks.share(None)?;
    all_ranks.barrier()?;
    Ok(Recovery { took, quarantined: false })
}

/// The conductor's part in [`Rank::kill`].
pub fn watch_kill(all_ranks: &mut AllRanks) -> Result<Recovery> {
    let mut survivors = Group::new(all_ranks.split(Team::Survivors)?, PATIENCE);
    all_ranks.connect(Part::Onlooker, 1)?;
    all_ranks.barrier()?;
    all_ranks.agree_on_start()?;
    let all_times = survivors.gather(&KillTimes::default())?;
    let death = all_times.iter().find_map(|times| times.death).unwrap_or_default();
    let report = all_times.iter().filter_map(|times| times.report).max().unwrap_or_default();
    let quarantined = survivors.gather(&false)?.contains(&true);
    Ok(Recovery { took: report.saturating_sub(death), quarantined })
}

impl Rank {
    /// The receiver cancels. Its pages must be released, and stay as it refills them while another request comes.
    pub fn cancel(&mut self, pair: Pair) -> Result<()> {
        let faulted = self.begin()?;
        let mut took = None;
        match (pair.part(self.placement.rank), &faulted) {
            (Part::Receiver, Some(faulted)) => {
                self.await_first_bytes(faulted)?;
                let start = now();
                self.cancel_and_release(faulted)?;
                took = Some(now() - start);
                content::wipe(&self.cache)?;
            }
            (Part::Sender, Some(faulted)) => self.await_failure(faulted, ErrorKind::Cancelled)?,
            _ => {}
        }
        self.all_ranks.share(took)?;
        // As an engine's agreement would, the cancel now reaches the ranks that the pair has nothing to do with.
        if let Some(faulted) = &faulted
            && took.is_none()
        {
            self.cancel_and_release(faulted)?;
            content::wipe(&self.cache)?;
        }
        self.all_ranks.barrier()?;
        // Holding the pages keeps the follow-up request out of them, so its check finds any late write.
        let _pages = faulted.map(|faulted| faulted.pages);
        self.wave(&FOLLOW_UP, None)
    }

    /// The sender is killed. All its receivers must hear of that, and get their pages back, by eviction at worst.
    pub fn kill(&mut self, pair: Pair) -> Result<()> {
        let part = pair.part(self.placement.rank);
        let team = if part == Part::Sender { Team::Victim } else { Team::Survivors };
        let mut survivors = Group::new(self.all_ranks.split(team)?, PATIENCE);
        let mut stream = self.all_ranks.connect(part, 1)?.pop();
        let loses_a_sender = self.job.pairs()?.contains(&Pair { receiver: self.placement.rank, ..pair });
        let faulted = self.begin()?;
        let mut times = KillTimes::default();
        match (part, &mut stream, &faulted) {
            (Part::Sender, Some(stream), _) => {
                stream.read_exact(&mut [0]).map_err(lost)?;
                clock::tell(stream, self.all_ranks.clock.to_shared(now())).map_err(lost)?;
                return kill_process(getpid(), Signal::KILL).map_err(failed);
            }
            (Part::Receiver, Some(stream), Some(faulted)) => {
                self.await_first_bytes(faulted)?;
                times.death = Some(clock::ask(stream).map_err(lost)?);
            }
            _ => {}
        }
        if let Some(faulted) = &faulted
            && loses_a_sender
        {
            self.await_failure(faulted, ErrorKind::PeerLost)?;
            times.report = Some(self.all_ranks.clock.to_shared(now()));
        }
        survivors.gather(&times)?;
        let quarantined = match &faulted {
            Some(faulted) => self.reclaim(faulted)?,
            None => false,
        };
        survivors.gather(&quarantined)?;
        Ok(())
    }

    /// Starts the request, unless this rank is in another attention-DP group. No byte moves until every
    /// rank has it open.
    fn begin(&mut self) -> Result<Option<FaultedRequest>> {
        let requests = self.allocate(FAULTED_ID..FAULTED_ID + 1)?;
        if self.is_context {
            content::fill(&self.cache, &requests)?;
        }
        self.all_ranks.barrier()?;
        let transceiver = self.blocking.transceiver();
        let params = self.params.clone().with_id(FAULTED_ID);
        let Some(Allocation { pages, .. }) = requests.into_iter().next() else {
            self.all_ranks.agree_on_start()?;
            return Ok(None);
        };
        if !self.is_context {
            let grant = Grant::new(pages.clone()).cached_tokens(self.job.shape.cached_tokens).ready();
            let session = Box::new(transceiver.receive(&params, grant)?);
            self.all_ranks.agree_on_start()?;
            return Ok(Some(FaultedRequest { session, pages }));
        }
        let session = Box::new(transceiver.send(&params, &pages)?);
        self.wait_for("the grants", session.ready())??;
        self.all_ranks.agree_on_start()?;
        let mut layers = layers(&self.cache);
        // Hold the last layer back, unless it is the only one.
        layers.truncate(layers.len().max(2) - 1);
        for layer in layers {
            session.send(KvSlice::layer(layer).ready())?;
        }
        Ok(Some(FaultedRequest { session, pages }))
    }

    fn await_first_bytes(&self, faulted: &FaultedRequest) -> Result<()> {
        self.wait_for("the first bytes", faulted.session.reached(SessionState::Transferring))?
    }

    fn await_failure(&self, faulted: &FaultedRequest, expected: ErrorKind) -> Result<()> {
        match self.wait_for("the news", faulted.session.outcome())? {
            Err(error) if error.kind() == expected => Ok(()),
            Err(error) => Err(failed(format!("the request was not reported as {expected}: {error}"))),
            Ok(()) => Err(failed("the request completed, although it was never finished")),
        }
    }

    fn cancel_and_release(&self, faulted: &FaultedRequest) -> Result<()> {
        faulted.session.cancel();
        self.wait_for("the release of its pages", faulted.session.released())?
    }

    /// Waits for the pages as long as a shutdown would, and says whether it then had to evict the dead rank.
    fn reclaim(&self, faulted: &FaultedRequest) -> Result<bool> {
        let transceiver = self.blocking.transceiver();
        faulted.session.cancel();
        if let Some(released) = within(transceiver.settings().shutdown_timeout, faulted.session.released())? {
            released?;
            return Ok(false);
        }
        let unfenced = transceiver.snapshot().unfenced;
        for endpoint in &unfenced {
            transceiver.evict(endpoint);
        }
        self.cancel_and_release(faulted)?;
        Ok(!unfenced.is_empty())
    }

    fn wait_for<T>(&self, what: &str, event: impl Future<Output = T>) -> Result<T> {
        let settings = self.blocking.transceiver().settings();
        let timeout = settings.transfer_timeout + settings.peer_timeout;
        within(timeout, event)?
            .ok_or_else(|| Error::new(ErrorKind::Timeout, format_args!("it waited {timeout:?} for {what}")))
    }
}

fn within<T>(timeout: Duration, event: impl Future<Output = T>) -> Result<Option<T>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(failed)?;
    Ok(runtime.block_on(async { tokio::time::timeout(timeout, event).await.ok() }))
}
