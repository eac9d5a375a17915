//! Two instances with a small model, and words for what has become of a session.

use std::time::Duration;

use disagg_core::model::{DType, Model};
use disagg_core::planner::Wanted;
use disagg_core::session::{Awaited, SessionState};
use disagg_core::{Census, ErrorKind};
use disagg_testkit::cases::{Blueprint, Case, Layout};
use disagg_testkit::simulator::{Conditions, Hold, Instance, Link, Rank, Request, Session, Step, World};

/// Long enough for all that is not held back, and far shorter than any deadline.
pub const MOMENT: Duration = Duration::from_millis(400);
pub const SECOND: Duration = Duration::from_secs(1);
/// Two blocks.
pub const PROMPT: u32 = 32;
pub const BYTES_PER_TOKEN: u64 = 256;

pub fn model() -> Model {
    Model::attention(2, 4, 8, DType::Bf16).unwrap()
}

/// Both sides' pools have room for these prompts at once.
pub fn case(models: [&Model; 2], topologies: [&str; 2], block_tokens: u32, prompts: &[u32]) -> Case {
    let context = Blueprint::new(models[0], topologies[0], Layout::hnd(block_tokens));
    let generation = Blueprint::new(models[1], topologies[1], Layout::nhd(block_tokens));
    Case::new(context, generation, &Vec::from_iter(prompts.iter().copied().map(Wanted::all)))
}

pub struct Scene {
    pub world: World,
    pub case: Case,
    pub context: Instance,
    pub generation: Instance,
    /// The first rank of each.
    pub sender: Rank,
    pub receiver: Rank,
}

impl Scene {
    pub fn one_to_one(link: Link) -> Self {
        Self::new(Conditions::over(link), ["tp1", "tp1"])
    }

    pub fn new(conditions: Conditions, topologies: [&str; 2]) -> Self {
        Self::of(conditions, case([&model(); 2], topologies, 16, &[PROMPT; 4]))
    }

    pub fn of(conditions: Conditions, case: Case) -> Self {
        let mut world = World::new(0, conditions);
        let [context, generation] = [&case.context, &case.generation].map(|side| world.start(side));
        Self { sender: context.ranks[0], receiver: generation.ranks[0], world, case, context, generation }
    }

    pub fn request(&self, id: u64) -> Request {
        Request::new(id, &self.context, Wanted::all(PROMPT))
    }

    /// Sends from every rank of the request's group.
    pub fn send(&mut self, request: &Request) -> Vec<Session> {
        let ranks = self.context.group(request.params.ctx_dp_rank.unwrap());
        ranks.into_iter().map(|rank| self.world.send(rank, request).unwrap()).collect()
    }

    pub fn receive(&mut self, request: &Request) -> Vec<Session> {
        self.generation.group(0).into_iter().map(|rank| self.world.receive(rank, request).unwrap()).collect()
    }

    /// Opens both sides of a request and lets it run. Gives the sessions of the first ranks.
    pub fn run(&mut self, request: &Request) -> (Session, Session) {
        let sessions = (self.send(request)[0], self.receive(request)[0]);
        self.pause();
        sessions
    }

    pub fn pause(&mut self) {
        self.world.run_for(MOMENT);
    }

    pub fn hold(&mut self, step: Step) -> Hold {
        self.world.hold(move |label| label.step == step)
    }

    /// Lets the first event of a kind pass, and holds the rest.
    pub fn hold_after_first(&mut self, step: Step) -> Hold {
        let mut seen = false;
        self.world.hold(move |label| label.step == step && std::mem::replace(&mut seen, true))
    }

    pub fn release(&mut self, hold: Hold) {
        self.world.release(hold);
        self.pause();
    }

    /// What each session of a rank waits for.
    pub fn awaited(&self, rank: Rank) -> Vec<Awaited> {
        self.world.node(rank).open_requests().map(|request| request.awaits).collect()
    }

    pub fn is_released(&self, session: Session) -> bool {
        self.world.status(session).released
    }

    pub fn is_pending(&self, session: Session) -> bool {
        !self.world.status(session).state.is_final()
    }

    #[track_caller]
    pub fn assert_complete(&self, sessions: impl IntoIterator<Item = Session>) {
        for session in sessions {
            let status = self.world.status(session);
            assert!(status.state == SessionState::FullyTransferred && status.released, "{status:?}");
        }
    }

    #[track_caller]
    pub fn assert_failed(&self, session: Session, kind: ErrorKind, words: &[&str]) {
        let status = self.world.status(session);
        let error = status.error.as_ref().unwrap_or_else(|| panic!("no error: {status:?}"));
        assert!(
            error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)),
            "{error:?}"
        );
    }

    /// Without waiting for any deadline.
    #[track_caller]
    pub fn assert_nothing_is_kept(&self) {
        for &rank in self.context.ranks.iter().chain(&self.generation.ranks) {
            let kept = (self.world.node(rank).census(), self.world.pages_in_use(rank));
            assert_eq!(kept, (Census::default(), 0), "{rank:?}");
        }
    }
}
