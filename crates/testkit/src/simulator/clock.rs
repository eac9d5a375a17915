//! Virtual time: the events that are due, those that a test holds back, and the trace of those that ran.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use disagg_core::request::RequestId;
use disagg_core::session::Time;

use super::{ProcessState, Rank, World};

/// `DISAGG_TEST_TRACE` overrides it.
const TRACE_LINES: usize = 60;

/// The kind of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// A deadline, or a heartbeat's arrival.
    Timer,
    /// A part of discovery or of a handshake.
    Handshake,
    /// A message arrives, such as `"claim"`, `"grant"`, `"written"` or `"aux"`. Later ones wait behind it.
    Message(&'static str),
    /// A connection's end arrives.
    Hangup,
    /// A sender copies one piece of a slice: into the receiver's pages, or into a chunk.
    Piece,
    /// A sender learns that a copy has ended.
    Copied,
    /// A chunk arrives.
    Chunk,
    /// A chunk is put into its pages.
    Scatter,
    /// A slice's checksums are computed.
    Checksum,
    /// A receiver learns that a link is fenced.
    Fence,
    /// Signals are polled.
    Poll,
    /// The engine or the router calls.
    Call(&'static str),
    /// Something goes wrong.
    Fault(&'static str),
}

/// What a hold or the trace knows of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Label {
    /// Its kind.
    pub step: Step,
    /// The rank that it runs on. It waits while that is stalled.
    pub rank: Option<Rank>,
    /// The rank at the other end.
    pub peer: Option<Rank>,
    /// The request that it is about.
    pub request: Option<RequestId>,
}

impl Label {
    pub(super) fn outside(step: Step) -> Self {
        Self { step, rank: None, peer: None, request: None }
    }

    pub(super) fn on(rank: Rank, step: Step) -> Self {
        Self { rank: Some(rank), ..Self::outside(step) }
    }

    pub(super) fn with(self, peer: Rank) -> Self {
        Self { peer: Some(peer), ..self }
    }

    pub(super) fn about(self, request: RequestId) -> Self {
        Self { request: Some(request), ..self }
    }
}

/// A [hold](World::hold) on some events. They stay back until this is given to [`World::release`].
#[derive(Debug)]
#[must_use]
pub struct Hold(usize);

/// Events run by time, and those of one time in the order in which they were made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    time: Time,
    number: u64,
}

struct TraceLine {
    time: Time,
    label: Label,
    detail: String,
}

pub(super) struct Event {
    /// It keeps this while it is held or parked, and so keeps its place in line.
    turn: Turn,
    label: Label,
    run: Box<dyn FnOnce(&mut World)>,
}

struct HeldEvents {
    matches: Box<dyn FnMut(&Label) -> bool>,
    events: Vec<Event>,
}

#[derive(Default)]
pub(super) struct Clock {
    pub now: Time,
    count: u64,
    due: BTreeMap<Turn, Event>,
    holds: Vec<Option<HeldEvents>>,
    trace: VecDeque<TraceLine>,
}

impl Clock {
    pub fn requeue(&mut self, events: Vec<Event>) {
        self.due.extend(events.into_iter().map(|event| (event.turn, event)));
    }

    pub fn has_only_timers(&self) -> bool {
        self.due.values().all(|event| event.label.step == Step::Timer)
    }

    pub fn has_due(&self, step: Step) -> bool {
        self.due.values().any(|event| event.label.step == step)
    }

    pub fn note(&mut self, label: Label, detail: String) {
        self.trace.push_back(TraceLine { time: self.now, label, detail });
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let lines = std::env::var("DISAGG_TEST_TRACE").ok().and_then(|lines| lines.parse().ok());
        let skipped = self.trace.len().saturating_sub(lines.unwrap_or(TRACE_LINES));
        eprintln!("the last events, after {skipped} others (DISAGG_TEST_TRACE sets how many are shown):");
        for TraceLine { time, label, detail } in self.trace.iter().skip(skipped) {
            let Label { step, rank, peer, request } = label;
            let [rank, peer] = [("on", rank), ("with", peer)]
                .map(|(word, rank)| rank.map(|rank| format!(" {word} {rank:?}")).unwrap_or_default());
            let request = request.map(|request| format!(", request {request}")).unwrap_or_default();
            eprintln!("{time:>12.3?} {step:?}{rank}{peer}{request} {detail}");
        }
    }
}

impl World {
    /// The time since the world began.
    pub fn now(&self) -> Time {
        self.clock.now
    }

    /// Lets time pass.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.clock.now + duration;
        while self.run_one(end) {}
        self.clock.now = end;
    }

    /// Runs the next event that is due by `end`, and says whether there was one.
    pub fn run_one(&mut self, end: Time) -> bool {
        let Some(next) = self.clock.due.first_entry().filter(|next| next.key().time <= end) else {
            return false;
        };
        let event = next.remove();
        self.clock.now = self.clock.now.max(event.turn.time);
        let label = event.label;
        match label.rank.map(|rank| (rank, self.state(rank))) {
            Some((rank, ProcessState::Stalled)) => self.processes[rank.0].parked.push(event),
            Some((_, ProcessState::Exited)) => {}
            Some((_, ProcessState::Dying)) if label.step != Step::Piece => {}
            _ => self.run_unless_held(event),
        }
        true
    }

    /// Keeps back every event that `matches` when it falls due.
    pub fn hold(&mut self, matches: impl FnMut(&Label) -> bool + 'static) -> Hold {
        self.clock.holds.push(Some(HeldEvents { matches: Box::new(matches), events: Vec::new() }));
        Hold(self.clock.holds.len() - 1)
    }

    /// Ends a hold. Its events run next, in their order.
    ///
    /// # Panics
    /// If it caught nothing, since the test then proves less than it says.
    pub fn release(&mut self, hold: Hold) {
        let events = self.clock.holds[hold.0].take().map(|held| held.events).unwrap_or_default();
        assert!(!events.is_empty(), "the hold caught nothing");
        self.clock.requeue(events);
    }

    pub(super) fn after(&mut self, delay: Duration, label: Label, run: impl FnOnce(&mut Self) + 'static) {
        self.clock.count += 1;
        let turn = Turn { time: self.clock.now + delay, number: self.clock.count };
        self.clock.due.insert(turn, Event { turn, label, run: Box::new(run) });
    }

    pub(super) fn soon(&mut self, label: Label, run: impl FnOnce(&mut Self) + 'static) {
        let delay = self.delay();
        self.after(delay, label, run);
    }

    pub(super) fn delay(&mut self) -> Duration {
        let most = self.conditions.delay * if self.rng.u32(..16) == 0 { 8 } else { 1 };
        self.up_to(most)
    }

    pub(super) fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(..=most.as_micros() as u64))
    }

    fn run_unless_held(&mut self, event: Event) {
        for held in self.clock.holds.iter_mut().flatten() {
            if (held.matches)(&event.label) {
                return held.events.push(event);
            }
        }
        if event.label.step != Step::Timer {
            self.clock.note(event.label, String::new());
        }
        (event.run)(self);
    }
}
