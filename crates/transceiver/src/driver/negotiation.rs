//! Finds the best transport that works between two ranks, by an [`attempt`](super::attempt) at each in turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::session::{Direction, Pairing, Path};
use disagg_core::wire::{LinkFailure, LinkOffer};
use disagg_core::{Error, ErrorKind, Result, error};
use disagg_transport::{LinkSetup, Transport};

use super::Driver;
use super::attempt::{Attempt, Made, Verdict, is_failure};
use super::connection::Connection;
use super::link::LinkEnd;
use super::rings::RingShare;

/// What an end is after.
pub(super) enum Wish {
    AnyLink,
    /// A link over one of these, which are better than the one that the pair has.
    Upgrade(Vec<LinkFailure>),
}

/// The link that a negotiation has ended in.
pub(super) struct Chosen {
    pub made: Made,
    pub ring_share: RingShare,
    /// The better transports that the network has failed, and which may work later.
    pub worth_retrying: Vec<LinkFailure>,
}

/// Why a negotiation has ended in no link.
pub(super) struct Refusal {
    pub reason: Error,
    /// Whether that is the network's fault, so that another try might succeed.
    pub may_pass: bool,
}

/// A negotiation whose two ends have said what they can do.
pub(super) struct Negotiation<'a> {
    driver: &'a Driver,
    pairing: &'a Pairing,
    ours: LinkOffer,
    theirs: LinkOffer,
    ring_share: RingShare,
    /// The transports that gave no link, or were put off.
    passed: Vec<Passed>,
}

/// A transport that both ends have.
struct Candidate {
    transport: Arc<dyn Transport>,
    /// Its place in the receiver's order. The best is 0.
    place: usize,
    card_turn: u32,
}

struct Passed {
    transport: String,
    place: usize,
    reason: Error,
    /// Whether the network has failed it of late. It may have been put off for that, or tried on a spare card.
    has_failed_before: bool,
}

impl<'a> Negotiation<'a> {
    pub async fn open(
        driver: &'a Driver,
        connection: &mut Connection,
        pairing: &'a Pairing,
        wish: Wish,
    ) -> Result<Self> {
        let settings = &driver.settings;
        let ring_share = driver.rings.take(pairing.identity(), pairing.direction);
        let mut ours = LinkOffer {
            transports: driver.transports().iter().map(|transport| transport.name().into()).collect(),
            named: !settings.transports.is_empty(),
            strict: settings.strict,
            on_gpu: driver.resources.engine.device().is_gpu(),
            direct: !settings.force_staging,
            ring: ring_share.shape,
            is_narrow: ring_share.is_narrow(),
            allows_more_sockets: settings.streams.is_none()
                && !connection.peer_ip.to_canonical().is_loopback(),
            timeout_ms: settings.transfer_timeout.as_millis().try_into().ok(),
            failures: Vec::new(),
            is_upgrade: false,
        };
        match wish {
            Wish::AnyLink if pairing.direction == Direction::Send => {}
            Wish::AnyLink => ours.failures = driver.failures.unmended(&pairing.endpoint),
            Wish::Upgrade(better) => {
                ours.transports.retain(|name| better.iter().any(|failure| failure.transport == *name));
                ours.failures = better;
                ours.is_upgrade = true;
            }
        }
        connection.send(&ours);
        let theirs = connection.receive().await?;
        Ok(Self { driver, pairing, ours, theirs, ring_share, passed: Vec::new() })
    }

    /// The shorter of the two ends'.
    pub fn transfer_timeout(&self) -> Duration {
        let timeouts = [self.ours.timeout_ms, self.theirs.timeout_ms];
        timeouts.into_iter().flatten().min().map_or(Duration::MAX, Duration::from_millis)
    }

    pub fn is_upgrade(&self) -> bool {
        self.receiver().is_upgrade
    }

    /// The outer result is the connection's. The inner one is the link's, and fails at both ends or neither.
    pub async fn run(mut self, connection: &mut Connection) -> Result<Result<Chosen, Refusal>> {
        let setup = self.setup(connection)?;
        let candidates = self.candidates();
        if candidates.is_empty() {
            return Ok(Err(self.refusal(error!(
                Mismatch,
                "the transports are {} on the context side and {} on the generation side",
                self.sender().transports.join(", "),
                self.receiver().transports.join(", ")
            ))));
        }
        let start = Instant::now();
        let mut last_resort = None;
        for (index, Candidate { transport, place, card_turn }) in candidates.iter().enumerate() {
            let is_put_off = self.passed.iter().any(|passed| passed.place == *place);
            if is_put_off && last_resort.is_some() {
                continue;
            }
            // One that hangs must leave time for the next, and one that is last, time to be named.
            let left = self.driver.settings.connect_timeout.saturating_sub(start.elapsed());
            let time_limit = if index + 1 < candidates.len() { left / 2 } else { left * 9 / 10 };
            let mut setup = setup.clone();
            setup.card_turn = *card_turn;
            let direction = self.pairing.direction;
            let attempt =
                Attempt { transport: transport.clone(), setup: setup.clone(), direction, time_limit };
            let judge = |end: &LinkEnd| self.judge(transport.name(), *place, end, &setup);
            match attempt.run(connection, &self.driver.resources.runtime, judge).await? {
                Ok(made) if !made.verdict.is_last_resort => return Ok(Ok(self.choose(made, *place))),
                Ok(made) if last_resort.is_none() => last_resort = Some((made, *place)),
                Ok(made) => disagg_transport::drop_aside(made.end),
                Err(reason) => {
                    let must_stop = self.is_strict() && is_failure(&reason);
                    self.pass(transport.name(), *place, *card_turn, reason);
                    if must_stop {
                        let reasons = list(self.passed.iter());
                        return Ok(Err(
                            self.refusal(error!(Unavailable, "{reasons}; strict mode tries nothing slower"))
                        ));
                    }
                }
            }
        }
        Ok(match last_resort {
            Some((made, place)) => Ok(self.choose(made, place)),
            None => Err(self.refusal(error!(Unavailable, "{}", list(self.passed.iter())))),
        })
    }

    fn refusal(&self, reason: Error) -> Refusal {
        Refusal { reason, may_pass: self.passed.iter().any(Passed::may_work_later) }
    }

    fn sender(&self) -> &LinkOffer {
        if self.pairing.direction == Direction::Send { &self.ours } else { &self.theirs }
    }

    fn receiver(&self) -> &LinkOffer {
        if self.pairing.direction == Direction::Send { &self.theirs } else { &self.ours }
    }

    fn is_strict(&self) -> bool {
        self.ours.strict || self.theirs.strict
    }

    fn setup(&self, connection: &Connection) -> Result<LinkSetup> {
        let Self { driver, ours, theirs, .. } = self;
        let mut setup = driver.settings.link_setup(&driver.resources);
        setup.ring = ours.ring.meet(theirs.ring)?;
        setup.is_narrow = ours.is_narrow || theirs.is_narrow;
        setup.allows_more_sockets = ours.allows_more_sockets && theirs.allows_more_sockets;
        setup.card_ring = (!setup.is_narrow).then(|| setup.ring.for_a_card());
        setup.peer_on_gpu = theirs.on_gpu;
        setup.allow_direct = ours.direct && theirs.direct;
        setup.local_ip = connection.local_ip;
        setup.peer_ip = connection.peer_ip;
        setup.named = ours.named && theirs.named;
        setup.encrypts = self.pairing.terms.is_encrypted;
        setup.entrance = Some(driver.entrance.clone());
        Ok(setup)
    }

    /// The transports of both ends, in the order in which they are tried.
    ///
    /// One that has just failed is put off until the others have had their turn, since requests may be waiting, and a
    /// dead card takes long to time out. It is [tried again](super::upgrade) while they move.
    fn candidates(&mut self) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for transport in self.driver.transports().iter() {
            let place_in =
                |offer: &LinkOffer| offer.transports.iter().position(|name| name == transport.name());
            if let Some(place) = place_in(self.receiver())
                && place_in(self.sender()).is_some()
            {
                candidates.push(Candidate { transport: transport.clone(), place, card_turn: 0 });
            }
        }
        candidates.sort_by_key(|candidate| candidate.place);
        if self.is_strict() {
            return candidates;
        }
        let last_place = candidates.last().map(|candidate| candidate.place);
        for Candidate { transport, place, card_turn } in &mut candidates {
            let mut failures = self.receiver().failures.iter();
            let Some(failure) = failures.find(|failure| failure.transport == transport.name()).cloned()
            else {
                continue;
            };
            *card_turn = failure.card_turn;
            if !self.is_upgrade() && Some(*place) != last_place {
                let LinkFailure { transport, reason, .. } = failure;
                self.passed.push(Passed { transport, place: *place, reason, has_failed_before: true });
            }
        }
        candidates.sort_by_key(|candidate| self.passed.iter().any(|passed| passed.place == candidate.place));
        candidates
    }

    fn pass(&mut self, transport: &str, place: usize, card_turn: u32, reason: Error) {
        self.passed.retain(|passed| passed.place != place);
        let passed = Passed { transport: transport.into(), place, reason, has_failed_before: card_turn > 0 };
        if self.pairing.direction == Direction::Receive && passed.may_work_later() && !self.is_upgrade() {
            self.driver.failures.note_failure(&self.pairing.endpoint, transport, &passed.reason);
        }
        self.passed.push(passed);
    }

    fn passed_before(&self, place: usize) -> impl Iterator<Item = &Passed> {
        self.passed.iter().filter(move |passed| passed.place < place)
    }

    /// Beside what the transport says itself, a link is a fallback if a better one applied but failed, or if `auto`
    /// found nothing that keeps the bytes on the GPUs.
    fn judge(&self, name: &str, place: usize, end: &LinkEnd, setup: &LinkSetup) -> Result<Verdict> {
        let mut facts = end.profile().facts(name, setup);
        let is_auto = !self.ours.named && !self.theirs.named;
        let leaves_gpus = setup.device.is_gpu()
            && setup.peer_on_gpu
            && facts.staged == Path::HostStaged
            && facts.direct.is_none();
        let is_last_resort = is_auto && leaves_gpus;
        let failures = list(self.passed_before(place).filter(|passed| passed.has_failed()));
        let mut reasons = Vec::new();
        if !failures.is_empty() {
            reasons.push(format!("{name} is used instead of {failures}"));
        } else if is_last_resort && facts.fallback.is_none() {
            reasons.push(format!(
                "{name} stages GPU memory through the host; {}",
                list(self.passed_before(place))
            ));
        }
        reasons.extend(facts.fallback.take());
        if reasons.is_empty() {
            return Ok(Verdict { facts, is_last_resort });
        }
        let reason = reasons.join("; ");
        if self.is_strict() {
            // A later transport may yet keep the bytes on the GPUs, and would be no fallback.
            let kind = if is_last_resort { ErrorKind::Unavailable } else { ErrorKind::Mismatch };
            return Err(Error::new(kind, format!("strict mode refuses a fallback: {reason}")));
        }
        facts.fallback = Some(reason);
        Ok(Verdict { facts, is_last_resort })
    }

    fn choose(mut self, made: Made, place: usize) -> Chosen {
        let profile = made.end.profile();
        if self.theirs.is_narrow || profile.staging.is_none() {
            self.ring_share.give_back();
        }
        let mut worth_retrying = Vec::new();
        if self.pairing.direction == Direction::Receive {
            let transport = &made.verdict.facts.transport;
            self.driver.failures.note_link(&self.pairing.endpoint, transport);
            let mut retry = |transport: &str, reason: Error| {
                worth_retrying.push(LinkFailure { transport: transport.into(), reason, card_turn: 0 });
            };
            for passed in self.passed_before(place).filter(|passed| passed.may_work_later()) {
                retry(&passed.transport, passed.reason.clone());
            }
            if profile.is_on_spare_card {
                retry(transport, error!(PeerLost, "its best network card has failed"));
            }
        }
        Chosen { made, ring_share: self.ring_share, worth_retrying }
    }
}

impl Passed {
    fn has_failed(&self) -> bool {
        self.has_failed_before || is_failure(&self.reason)
    }

    /// Whether the network has failed it. A limit or a missing driver would fail it again.
    fn may_work_later(&self) -> bool {
        self.has_failed_before || matches!(self.reason.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
    }
}

fn list<'a>(passed: impl Iterator<Item = &'a Passed>) -> String {
    Vec::from_iter(passed.map(|passed| format!("{}: {}", passed.transport, passed.reason))).join("; ")
}
