//! What an engine does: allocates pages, runs prefill, and calls its node.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use disagg_core::cache::Pages;
use disagg_core::planner::{Area, Wanted};
use disagg_core::request::{Aux, Grant, KvSlice, RequestId, RequestParams, Signal};
use disagg_core::session::{AfterDelivery, Direction, HeldGrant, HeldSource, SessionId, Status, Wait};
use disagg_core::{Error, Halt, Node, Result, error};

use super::memory::Pin;
use super::mistakes::PageMistake;
use super::{Instance, Label, Rank, Step, World};
use crate::oracle;

/// A signal that a node has asked to have polled.
pub(super) struct PendingSignal {
    pub wait: Wait,
    pub signal: Arc<dyn Signal>,
    pub halt: Halt,
}

/// One request, as one side sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What the router passes.
    pub params: RequestParams,
    /// The prompt's length, and the prefix that the receiver has.
    pub wanted: Wanted,
    /// Stands for the prompt, which decides the cache's content and the aux. It equals the request's id, unless several
    /// prompts share that id.
    pub prompt: u64,
    /// Whether it is offered as a history, of which a receiver may take any prefix.
    pub is_history: bool,
    pub(super) mistake: Option<PageMistake>,
}

impl Request {
    /// A request that the first attention-DP group of `context` prefills.
    pub fn new(id: u64, context: &Instance, wanted: Wanted) -> Self {
        let mut params = RequestParams::default().with_id(id);
        params.ctx_info_endpoint = Some(format!("127.0.0.1:{}", context.first_port));
        params.ctx_dp_rank = Some(0);
        Self { params, wanted, prompt: id, is_history: false, mistake: None }
    }

    /// The same request, for another try.
    #[must_use]
    pub fn next_attempt(&self) -> Self {
        Self { params: self.params.clone().next_attempt(), ..*self }
    }

    /// A history's receiver's side of it, for the first `tokens` tokens.
    #[must_use]
    pub fn prefix(&self, tokens: u32) -> Self {
        let wanted = Wanted { prompt_tokens: tokens, cached_tokens: self.wanted.cached_tokens.min(tokens) };
        let prefix = Self { wanted, ..self.clone() };
        Self { params: self.params.clone().with_prompt(&prefix.tokens()), ..prefix }
    }

    fn tokens(&self) -> Vec<u32> {
        Vec::from_iter((0..self.wanted.prompt_tokens).map(|position| self.prompt as u32 ^ position << 16))
    }

    pub(super) fn id(&self) -> RequestId {
        self.params.id().expect("a request with an id")
    }

    pub(super) fn aux(&self) -> Aux {
        Aux::first_token(self.prompt as u32).with_user(self.prompt.to_le_bytes())
    }
}

/// One session on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session(pub(super) usize);

/// Device work that a session waits for, until [`World::fire`].
#[derive(Debug)]
#[must_use]
pub struct DeviceWork {
    session: Session,
    /// What prefill writes when it fires.
    area: Option<Area>,
    flag: Flag,
}

#[derive(Clone, Debug, Default)]
struct Flag(Arc<OnceLock<Result<()>>>);

impl Signal for Flag {
    fn fired(&self) -> Result<bool> {
        match self.0.get() {
            None => Ok(false),
            Some(Ok(())) => Ok(true),
            Some(Err(error)) => Err(error.clone()),
        }
    }

    fn stream_event(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

/// What the engine knows of a session.
pub(super) struct SessionRecord {
    pub rank: Rank,
    pub direction: Direction,
    pub request: Request,
    /// Stands for the weights that its rank has loaded, on which the cache depends too.
    pub weights: u64,
    /// `None` if the node refused it.
    pub id: Option<SessionId>,
    pub status: Status,
    /// Its pages, without their pin, until they are back in the pool.
    pub pages: Option<Pages>,
    /// Whether earlier device work still uses them.
    pub busy: bool,
}

impl SessionRecord {
    pub fn content(&self) -> Option<oracle::Request> {
        let pages = self.pages.clone()?;
        let id = self.request.prompt ^ self.weights;
        Some(oracle::Request::new(id, pages).wanting(self.request.wanted))
    }
}

impl World {
    /// A session's last report.
    pub fn status(&self, session: Session) -> &Status {
        &self.records[session.0].status
    }

    /// Opens a sending session, on pages that prefill has yet to write.
    ///
    /// # Errors
    /// If the pool is full, or the node refuses.
    pub fn offer(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_record(rank, Direction::Send, request);
        let source = self.new_source(session)?;
        self.open(session, |node| node.open_send(&request.params, source, AfterDelivery::Release))
    }

    /// Like [`offer`](Self::offer), but the session keeps its source after a successful delivery.
    ///
    /// # Errors
    /// As for [`offer`](Self::offer).
    pub fn offer_and_keep(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_record(rank, Direction::Send, request);
        let source = self.new_source(session)?;
        self.open(session, |node| node.open_send(&request.params, source, AfterDelivery::KeepForAll))
    }

    /// Writes a slice's bytes, and pushes it.
    pub fn prefill(&mut self, session: Session, area: &Area) {
        self.fill(session, area);
        self.push(session, slice(area));
    }

    /// Pushes a slice whose pages hold garbage until the returned work is [fired](Self::fire).
    pub fn prefill_later(&mut self, session: Session, area: &Area) -> DeviceWork {
        let flag = Flag::default();
        self.push(session, slice(area).after(flag.clone()));
        DeviceWork { session, area: Some(area.clone()), flag }
    }

    /// Pushes a slice that ends after the prompt, and checks that no token of it is dropped in silence.
    pub fn prefill_too_much(&mut self, session: Session) {
        let end = self.records[session.0].request.wanted.prompt_tokens;
        let pushed = self.call(session, |node, id| node.push_slice(id, KvSlice::chunk(end..end + 1)));
        assert!(
            pushed.is_err() || self.status(session).state.is_final(),
            "a token beyond the prompt was taken"
        );
    }

    /// Says that no slice follows, ahead of the aux.
    pub fn end_slices(&mut self, session: Session) {
        self.push(session, KvSlice::end());
    }

    /// Supplies the aux.
    pub fn finish(&mut self, session: Session) {
        let aux = self.records[session.0].request.aux();
        self.call(session, |node, id| node.finish(id, aux));
    }

    /// Offers, prefills and finishes a request.
    ///
    /// # Errors
    /// As for [`offer`](Self::offer).
    pub fn send(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.offer(rank, request)?;
        self.prefill(session, &Area::ALL);
        self.finish(session);
        Ok(session)
    }

    /// Opens a receiving session without pages.
    ///
    /// # Errors
    /// If the node refuses.
    pub fn claim(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_record(rank, Direction::Receive, request);
        self.open(session, |node| node.open_receive(&request.params, None))
    }

    /// Gives a claim a page for each wanted block, and for no other.
    ///
    /// # Errors
    /// If the pool is full.
    pub fn grant(&mut self, session: Session) -> Result<()> {
        let grant = self.new_grant(session, None)?;
        self.call(session, |node, id| node.grant(id, grant)).expect("a valid grant");
        Ok(())
    }

    /// Gives a claim pages that nothing may write until the returned work is [fired](Self::fire).
    ///
    /// # Errors
    /// If the pool is full.
    pub fn grant_later(&mut self, session: Session) -> Result<DeviceWork> {
        let flag = Flag::default();
        let grant = self.new_grant(session, Some(flag.clone()))?;
        self.records[session.0].busy = true;
        self.call(session, |node, id| node.grant(id, grant)).expect("a valid grant");
        Ok(DeviceWork { session, area: None, flag })
    }

    /// Claims and grants in one step.
    ///
    /// # Errors
    /// If the pool is full, or the node refuses.
    pub fn receive(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_record(rank, Direction::Receive, request);
        let grant = self.new_grant(session, None)?;
        self.open(session, |node| node.open_receive(&request.params, Some(grant)))
    }

    /// Tells the context side that a request will not be received.
    ///
    /// # Errors
    /// If the node refuses.
    pub fn decline(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_record(rank, Direction::Receive, request);
        self.open(session, |node| node.decline(&request.params))
    }

    /// Connects to the ranks that would send a request, unless the node refuses.
    pub fn connect_ahead(&mut self, rank: Rank, request: &Request) {
        let process = &mut self.processes[rank.0];
        if let Ok(id) = process.node.at(self.clock.now).connect(&request.params) {
            process.warmups.insert(id);
        }
        self.carry_out(rank);
    }

    /// Ends a session with `error`.
    pub fn abort(&mut self, session: Session, error: &Error) {
        self.call(session, |node, id| node.abort(id, error));
    }

    /// Cancels a session.
    pub fn cancel(&mut self, session: Session) {
        self.abort(session, &error!(Cancelled, "the engine cancelled the request"));
    }

    /// Ends some device work, which fires its signal.
    pub fn fire(&mut self, DeviceWork { session, area, flag }: DeviceWork, result: Result<()>) {
        if result.is_ok() {
            self.records[session.0].busy = false;
            if let Some(area) = &area {
                self.fill(session, area);
            }
        }
        flag.0.get_or_init(|| result);
        self.start_armed_copies();
        self.poll_soon(self.records[session.0].rank);
    }

    pub(super) fn poll_signal(&mut self, rank: Rank, pending: PendingSignal) {
        self.processes[rank.0].pending_signals.push(pending);
        self.poll_soon(rank);
    }

    fn poll_soon(&mut self, rank: Rank) {
        self.soon(Label::on(rank, Step::Poll), move |world| {
            for pending in std::mem::take(&mut world.processes[rank.0].pending_signals) {
                let fired = pending.signal.fired();
                if pending.halt.is_set() {
                    continue;
                }
                match fired {
                    Ok(false) => world.processes[rank.0].pending_signals.push(pending),
                    Ok(true) => world.step(rank, |node| node.on_signal(pending.wait, Ok(()))),
                    Err(error) => world.step(rank, |node| node.on_signal(pending.wait, Err(error))),
                }
            }
        });
    }

    fn new_record(&mut self, rank: Rank, direction: Direction, request: &Request) -> Session {
        let identity = self.processes[rank.0].greeting.cache.model().identity();
        self.records.push(SessionRecord {
            rank,
            direction,
            request: request.clone(),
            weights: (identity.len() as u64) << 32,
            id: None,
            status: Status::default(),
            pages: None,
            busy: false,
        });
        Session(self.records.len() - 1)
    }

    fn open(
        &mut self,
        session: Session,
        open: impl FnOnce(&mut Node) -> Result<SessionId>,
    ) -> Result<Session> {
        let rank = self.records[session.0].rank;
        let process = &mut self.processes[rank.0];
        let opened = open(process.node.at(self.clock.now));
        if let Ok(id) = opened {
            assert!(process.sessions.insert(id, session).is_none(), "{id:?} was given out twice");
            self.records[session.0].id = Some(id);
        }
        self.carry_out(rank);
        opened.map(|_| session)
    }

    fn call<T>(&mut self, session: Session, call: impl FnOnce(&mut Node, SessionId) -> T) -> T {
        let SessionRecord { rank, id, .. } = self.records[session.0];
        self.step(rank, |node| call(node, id.expect("an open session")))
    }

    fn push(&mut self, session: Session, slice: KvSlice) {
        self.call(session, |node, id| node.push_slice(id, slice)).expect("a valid slice");
    }

    fn fill(&mut self, session: Session, area: &Area) {
        let record = &self.records[session.0];
        let memory = &mut self.processes[record.rank.0].memory;
        if let Some(content) = record.content() {
            oracle::fill(&memory.cache, &content, area, &mut memory.images);
        }
    }

    fn new_source(&mut self, session: Session) -> Result<HeldSource> {
        let pages = self.allocate(session)?;
        let record = &self.records[session.0];
        let mut source =
            HeldSource::new(record.request.params.id()?, pages, &self.processes[record.rank.0].occupancy);
        if record.request.is_history {
            source.offer_prefixes(&record.request.tokens())?;
        }
        Ok(source)
    }

    fn new_grant(&mut self, session: Session, after: Option<Flag>) -> Result<HeldGrant> {
        let cached_tokens = self.records[session.0].request.wanted.cached_tokens;
        let mut grant = Grant::new(self.allocate(session)?).cached_tokens(cached_tokens);
        if let Some(flag) = after {
            grant = grant.after(flag);
        }
        let record = &self.records[session.0];
        Ok(HeldGrant::new(record.request.params.id()?, grant, &self.processes[record.rank.0].occupancy))
    }

    fn allocate(&mut self, session: Session) -> Result<Pages> {
        let record = &mut self.records[session.0];
        let wanted = record.request.wanted;
        let direction = record.direction;
        let needs =
            |life, size, token| direction == Direction::Send || oracle::is_wanted(life, wanted, size, token);
        let mistake = record.request.mistake;
        let every_block = mistake == Some(PageMistake::EveryBlock) && direction == Direction::Receive;
        let memory = &mut self.processes[record.rank.0].memory;
        let lists = memory.allocate(session, wanted.prompt_tokens, every_block, needs);
        let mut lists = lists.ok_or_else(|| error!(Exhausted, "the pool is full"))?;
        let own = Pages::new(wanted.prompt_tokens, lists.clone());
        assert!(record.pages.replace(own).is_none(), "{session:?} has pages already");
        if mistake == Some(PageMistake::TakenPage) {
            self.substitute_a_taken_page(session, &mut lists);
        }
        Ok(Pages::new(wanted.prompt_tokens, lists)
            .pinned_by(Pin { session, unpinned: self.unpinned.clone() }))
    }
}

fn slice(area: &Area) -> KvSlice {
    KvSlice::chunk(area.tokens.clone()).layers(area.layers.clone())
}
