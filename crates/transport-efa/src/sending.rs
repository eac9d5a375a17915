//! The sender's side of one rail: cuts jobs into numbered writes, and keeps them within both ends' queues.
//!
//! A write's own completion says only that its source is free, and writes land in any order. So each carries
//! its number as completion data, and a job ends when the receiver reports that all up to its last have arrived.
//! Where a provider cannot take such data, each write waits for its delivery instead.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use disagg_core::planner::Run;
use disagg_core::{Result, ensure, error};
use disagg_transport::native::Next;
use disagg_transport::onesided::{Segment, find_segment, rest_of};
use tokio::sync::{mpsc, oneshot};

use crate::fabric::{Completion, Endpoint, Key, MAX_PIECES, Piece};
use crate::handshake::Offer;
use crate::link::{IDLE, MAX_RAIL_MESSAGES, RailMessage, Role, SPIN};
use crate::provider::Rail;
use crate::registry::RING;
use crate::window::{Window, tag};

/// A provider in software copies while it is called, so this also bounds a step, to about a millisecond.
const LARGEST_WRITE: u64 = 2 << 20;
/// A rail with work in flight is stepped this often even if its wait object is silent.
const BUSY: Duration = Duration::from_millis(10);

/// `done` is dropped unanswered only once the runs are no longer read.
pub struct Job {
    /// Those that are not posted yet. There is at least one at first.
    pub runs: VecDeque<Run>,
    pub done: oneshot::Sender<()>,
}

/// A job whose writes are all posted.
struct PostedJob {
    /// How many writes the rail had posted with its last.
    end: u64,
    done: oneshot::Sender<()>,
}

pub struct Sending {
    /// It is first, so that it is closed before any job is dropped.
    rail: Rail,
    theirs: Vec<Segment<Key>>,
    limits: Limits,
    jobs: mpsc::UnboundedReceiver<Job>,
    current: Option<Job>,
    posted_jobs: VecDeque<PostedJob>,
    /// The writes that have asked for a report and not had it yet, each as the value of `posted` just after it.
    questions: VecDeque<u64>,
    /// How many writes the provider has taken.
    posted: u64,
    /// The writes that no longer read their source.
    sent: Window,
    /// How many writes the receiver has reported.
    arrived: u64,
    /// How many writes had been posted when new keys came, until the receiver is told that those have ended.
    posted_with_old_keys: Option<u64>,
    peer_dozes: bool,
    last_work: Instant,
}

/// The lesser of what the two ends allow.
struct Limits {
    writes: u64,
    bytes: u64,
    pieces: usize,
    questions: usize,
    /// Whether writes carry their number as completion data.
    is_tagged: bool,
}

/// The pieces of one write, and how far they reach into a job's runs.
#[derive(Default)]
struct Cut {
    pieces: [Piece; MAX_PIECES],
    count: usize,
    bytes: u64,
    whole_runs: usize,
    bytes_of_next: u64,
}

impl Sending {
    /// One of `rails` rails, and the way to give it jobs.
    pub fn new(rail: Rail, offer: Offer, rails: usize) -> (mpsc::UnboundedSender<Job>, Self) {
        let limits = Limits {
            writes: offer.depth.clamp(1, rail.depth) as u64,
            bytes: offer.largest_write.min(rail.nic.largest_write).clamp(1, LARGEST_WRITE),
            pieces: offer.pieces.clamp(1, rail.nic.pieces),
            // The receiver may also say that it dozes, and send new keys.
            questions: MAX_RAIL_MESSAGES / rails - 2,
            is_tagged: rail.nic.takes_completion_data(),
        };
        let (queue, jobs) = mpsc::unbounded_channel();
        let sending = Self {
            rail,
            theirs: offer.segments,
            limits,
            jobs,
            current: None,
            posted_jobs: VecDeque::new(),
            questions: VecDeque::new(),
            posted: 0,
            sent: Window::new(),
            arrived: 0,
            posted_with_old_keys: None,
            peer_dozes: false,
            last_work: Instant::now(),
        };
        (queue, sending)
    }

    /// How many writes have left both ends' queues.
    fn ended(&self) -> u64 {
        if self.limits.is_tagged { self.sent.ended().min(self.arrived) } else { self.sent.ended() }
    }

    /// Whether there is a job to post, and room for its next write.
    fn can_post(&mut self) -> bool {
        if self.current.is_none() {
            self.current = self.jobs.try_recv().ok();
        }
        self.current.is_some()
            && self.posted - self.ended() < self.limits.writes
            && self.questions.len() < self.limits.questions
    }

    /// Posts the current job's next write, and gives its size; nothing if the provider refuses it for now.
    fn post(&mut self) -> Result<Option<u64>> {
        let Some(job) = &self.current else { return Ok(None) };
        let cut = self.cut(&job.runs)?;
        let is_tagged = self.limits.is_tagged;
        let is_last = cut.whole_runs == job.runs.len();
        // Ask for a report twice in each window, so that one comes before the window is full.
        let asks = is_tagged && (is_last || (self.posted + 1).is_multiple_of(self.limits.writes.div_ceil(2)));
        let pieces = &cut.pieces[..cut.count];
        let place = self.posted as usize % self.rail.depth;
        if !self.rail.endpoint.write(pieces, place, is_tagged.then(|| tag(self.posted, asks)))? {
            return Ok(None);
        }

        self.posted += 1;
        if asks {
            self.questions.push_back(self.posted);
        }
        if is_last && let Some(job) = self.current.take() {
            self.posted_jobs.push_back(PostedJob { end: self.posted, done: job.done });
        } else if let Some(Job { runs, .. }) = &mut self.current {
            runs.drain(..cut.whole_runs);
            runs[0] = rest_of(runs[0], cut.bytes_of_next);
        }
        Ok(Some(cut.bytes))
    }

    /// As much of the start of `runs` as one write can take.
    fn cut(&self, runs: &VecDeque<Run>) -> Result<Cut> {
        let mut cut = Cut::default();
        while let Some(&run) = runs.get(cut.whole_runs)
            && cut.count < self.limits.pieces
            && cut.bytes < self.limits.bytes
        {
            let run = rest_of(run, cut.bytes_of_next);
            let ours = find_segment(&self.rail.sources, run.from)?;
            let theirs = find_segment(&self.theirs, run.to)?;
            let len = run.len.min(ours.room).min(theirs.room).min(self.limits.bytes - cut.bytes);
            let to = Key { base: theirs.handle.base.wrapping_add(theirs.offset), key: theirs.handle.key };
            cut.pieces[cut.count] = Piece { from: *ours.handle, offset: ours.offset, to, len };
            cut.count += 1;
            cut.bytes += len;
            cut.bytes_of_next += len;
            if len == run.len {
                cut.whole_runs += 1;
                cut.bytes_of_next = 0;
            }
        }
        Ok(cut)
    }

    /// Reads completions, and answers the jobs that have ended. Returns whether there was any completion.
    fn collect(&mut self) -> Result<bool> {
        let depth = self.rail.depth as u64;
        let posted = self.posted;
        let worked = self.rail.endpoint.poll(|completion| {
            let unknown = || error!(Device, "libfabric reports a write that we did not make");
            let Completion::Sent(place) = completion else { return Err(unknown()) };
            // At most `depth` writes are open, so only one of them can have this place.
            let number = self.sent.ended() + (place as u64).wrapping_sub(self.sent.ended()) % depth;
            if number >= posted {
                return Err(unknown());
            }
            self.sent.note(tag(number, false))?;
            Ok(())
        })?;
        let ended = self.ended();
        while let Some(job) = self.posted_jobs.pop_front_if(|job| job.end <= ended) {
            let _ = job.done.send(());
        }
        Ok(worked)
    }
}

impl Role for Sending {
    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.rail.endpoint
    }

    fn hear(&mut self, message: RailMessage) -> Result<()> {
        match message {
            RailMessage::Arrived(count) => {
                let is_possible = (self.arrived..=self.posted).contains(&count);
                ensure!(is_possible, Protocol, "the receiver counts {count} of {} writes", self.posted);
                self.arrived = count;
                self.last_work = Instant::now();
                self.questions.retain(|&question| question > count);
            }
            RailMessage::Dozing => self.peer_dozes = true,
            RailMessage::Keys(pools) => {
                let ring = self.theirs.drain(..).filter(|segment| segment.region == RING);
                self.theirs =
                    pools.into_iter().filter(|segment| segment.region != RING).chain(ring).collect();
                self.posted_with_old_keys = Some(self.posted);
            }
            RailMessage::Wake | RailMessage::KeysTaken => {
                return Err(error!(Protocol, "the receiver says what only a sender may"));
            }
        }
        Ok(())
    }

    fn step(&mut self, say: &mut dyn FnMut(RailMessage)) -> Result<Next> {
        let mut bytes = 0;
        let mut refused = false;
        while !refused && bytes < LARGEST_WRITE && self.can_post() {
            match self.post()? {
                Some(posted) => bytes += posted,
                None => refused = true,
            }
        }
        let worked = self.collect()? || bytes > 0;
        if self.posted_with_old_keys.is_some_and(|posted| self.ended() >= posted) {
            self.posted_with_old_keys = None;
            say(RailMessage::KeysTaken);
        }
        let is_busy = self.current.is_some() || !self.posted_jobs.is_empty();
        if is_busy && self.peer_dozes {
            self.peer_dozes = false;
            say(RailMessage::Wake);
        }
        if worked {
            self.last_work = Instant::now();
            return Ok(Next::Again);
        }
        let endpoint = &self.rail.endpoint;
        // After a refusal the wait object is of no use, since it does not announce that the provider has room again.
        let can_wait = endpoint.events().is_some() && !refused;
        Ok(if can_wait && !endpoint.may_sleep() {
            Next::Again
        } else if !is_busy {
            IDLE
        } else if can_wait {
            Next::Sleep(Some(BUSY))
        } else if self.last_work.elapsed() < SPIN {
            Next::Spin
        } else {
            Next::Sleep(Some(SPIN))
        })
    }
}
