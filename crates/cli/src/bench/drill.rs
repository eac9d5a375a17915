//! Two mishaps in mid-transfer, which a link must survive: a cancel, and a context rank that is killed.
//!
//! The context ranks offer a request layer by layer, but never its last layer or its aux, so even the fastest link
//! is in mid-transfer. The mishap comes as the first bytes reach the receiver of one pair.

use std::io::Read;
use std::time::Duration;

use disagg_transceiver::{Error, ErrorKind, Grant, KvSlice, Pages, Result, Session, SessionState};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use super::clock::{self, now};
use super::content;
use super::group::Group;
use super::job::{PATIENCE, Pair, Part, Wave, WaveKind};
use super::prefill::layers;
use super::rank::Rank;
use super::site::lost;
use super::world::{Team, World};
use crate::failed;

/// The request that meets the mishap.
const DOOMED: u64 = 1;
/// The one that shows that the link still works after a cancel.
pub const SEQUEL: Wave = Wave { requests: 2..3, kind: WaveKind::WarmUp };

#[derive(Clone, Copy, Default)]
pub struct Aftermath {
    /// From a cancel to the release of the pages; from a kill to the last report of it.
    pub took: Duration,
    /// Whether pages came back only when the dead rank was evicted.
    pub quarantined: bool,
}

/// What one rank saw of a kill, on the shared clock.
#[derive(Default, Serialize, Deserialize)]
struct Sighting {
    death: Option<Duration>,
    report: Option<Duration>,
}

/// A rank's share of the doomed request.
struct Doomed {
    session: Box<dyn std::ops::Deref<Target = Session>>,
    pages: Pages,
}

/// The conductor's part in [`Rank::cancel`], up to the sequel.
pub fn watch_cancel(world: &mut World) -> Result<Aftermath> {
    world.barrier()?;
    world.agree_on_start()?;
    let took = world.share(None)?;
    world.barrier().map(|()| Aftermath { took, quarantined: false })
}

/// The conductor's part in [`Rank::kill`].
pub fn watch_kill(world: &mut World) -> Result<Aftermath> {
    let mut survivors = Group::new(world.split(Team::Survivors)?, PATIENCE);
    world.connect(Part::Onlooker, 1)?;
    world.barrier()?;
    world.agree_on_start()?;
    let sightings = survivors.gather(&Sighting::default())?;
    let death = sightings.iter().find_map(|sighting| sighting.death).unwrap_or_default();
    let report = sightings.iter().filter_map(|sighting| sighting.report).max().unwrap_or_default();
    let quarantined = survivors.gather(&false)?.contains(&true);
    Ok(Aftermath { took: report.saturating_sub(death), quarantined })
}

impl Rank {
    /// The receiver cancels. Its pages must be released, and stay as it refills them while another request comes.
    pub fn cancel(&mut self, pair: Pair) -> Result<()> {
        let doomed = self.begin()?;
        let mut took = None;
        match (pair.part(self.seat.rank), &doomed) {
            (Part::Receiver, Some(doomed)) => {
                self.await_first_bytes(doomed)?;
                let start = now();
                self.let_go(doomed)?;
                took = Some(now() - start);
                content::wipe(&self.cache)?;
            }
            (Part::Sender, Some(doomed)) => self.await_failure(doomed, ErrorKind::Cancelled)?,
            _ => {}
        }
        self.world.share(took)?;
        // As an engine's agreement would, the cancel now reaches the ranks that the pair has nothing to do with.
        if let (Some(doomed), None) = (&doomed, took) {
            self.let_go(doomed)?;
            content::wipe(&self.cache)?;
        }
        self.world.barrier()?;
        // Holding the pages keeps the sequel out of them, so its check finds any late write.
        let _pages = doomed.map(|doomed| doomed.pages);
        self.wave(&SEQUEL, None)
    }

    /// The sender is killed. All its receivers must hear of that, and get their pages back, by eviction at worst.
    pub fn kill(&mut self, pair: Pair) -> Result<()> {
        let part = pair.part(self.seat.rank);
        let team = if part == Part::Sender { Team::Victim } else { Team::Survivors };
        let mut survivors = Group::new(self.world.split(team)?, PATIENCE);
        let mut line = self.world.connect(part, 1)?.pop();
        let is_bereft = self.job.pairs()?.contains(&Pair { receiver: self.seat.rank, ..pair });
        let doomed = self.begin()?;
        let mut sighting = Sighting::default();
        match (part, &mut line, &doomed) {
            (Part::Sender, Some(line), _) => {
                line.read_exact(&mut [0]).map_err(lost)?;
                clock::tell(line, self.world.clock.to_shared(now())).map_err(lost)?;
                return kill_process(getpid(), Signal::KILL).map_err(failed);
            }
            (Part::Receiver, Some(line), Some(doomed)) => {
                self.await_first_bytes(doomed)?;
                sighting.death = Some(clock::ask(line).map_err(lost)?);
            }
            _ => {}
        }
        if let (Some(doomed), true) = (&doomed, is_bereft) {
            self.await_failure(doomed, ErrorKind::PeerLost)?;
            sighting.report = Some(self.world.clock.to_shared(now()));
        }
        survivors.gather(&sighting)?;
        let quarantined = doomed.as_ref().map_or(Ok(false), |doomed| self.reclaim(doomed))?;
        survivors.gather(&quarantined).map(drop)
    }

    /// Starts the doomed request, unless this rank is in another attention-DP group. No byte moves until every
    /// rank has it open.
    fn begin(&mut self) -> Result<Option<Doomed>> {
        let requests = self.allocate(DOOMED..DOOMED + 1)?;
        if self.is_context {
            content::fill(&self.cache, &requests)?;
        }
        self.world.barrier()?;
        let transceiver = self.face.transceiver();
        let params = self.params.clone().with_id(DOOMED);
        let Some((_, pages)) = requests.into_iter().next() else {
            return self.world.agree_on_start().map(|_| None);
        };
        if !self.is_context {
            let grant = Grant::new(pages.clone()).cached_tokens(self.job.shape.cached_tokens).ready();
            let session = Box::new(transceiver.receive(&params, grant)?);
            return self.world.agree_on_start().map(|_| Some(Doomed { session, pages }));
        }
        let session = Box::new(transceiver.send(&params, &pages)?);
        self.patiently("the grants", session.ready())??;
        self.world.agree_on_start()?;
        let mut layers = layers(&self.cache);
        layers.truncate(layers.len().max(2) - 1);
        layers.into_iter().try_for_each(|layer| session.send(KvSlice::layer(layer).ready()))?;
        Ok(Some(Doomed { session, pages }))
    }

    fn await_first_bytes(&self, doomed: &Doomed) -> Result<()> {
        self.patiently("the first bytes", doomed.session.reached(SessionState::Transferring))?
    }

    fn await_failure(&self, doomed: &Doomed, expected: ErrorKind) -> Result<()> {
        match self.patiently("the news", doomed.session.outcome())? {
            Err(error) if error.kind() == expected => Ok(()),
            Err(error) => Err(failed(format!("the request was not reported as {expected}: {error}"))),
            Ok(()) => Err(failed("the request completed, although it was never finished")),
        }
    }

    fn let_go(&self, doomed: &Doomed) -> Result<()> {
        doomed.session.cancel();
        self.patiently("the release of its pages", doomed.session.released())?
    }

    /// Waits for the pages as long as a shutdown would, and says whether it then had to evict the dead rank.
    fn reclaim(&self, doomed: &Doomed) -> Result<bool> {
        let transceiver = self.face.transceiver();
        doomed.session.cancel();
        if let Some(released) = within(transceiver.settings().shutdown_timeout, doomed.session.released())? {
            return released.map(|()| false);
        }
        let unfenced = transceiver.snapshot().unfenced;
        unfenced.iter().for_each(|endpoint| _ = transceiver.evict(endpoint));
        self.let_go(doomed).map(|()| !unfenced.is_empty())
    }

    fn patiently<T>(&self, what: &str, event: impl Future<Output = T>) -> Result<T> {
        let settings = self.face.transceiver().settings();
        let timeout = settings.transfer_timeout + settings.peer_timeout;
        within(timeout, event)?
            .ok_or_else(|| Error::new(ErrorKind::Timeout, format_args!("it waited {timeout:?} for {what}")))
    }
}

fn within<T>(timeout: Duration, event: impl Future<Output = T>) -> Result<Option<T>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(failed)?;
    Ok(runtime.block_on(async { tokio::time::timeout(timeout, event).await.ok() }))
}
