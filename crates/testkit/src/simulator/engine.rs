//! What an engine does: allocates pages, runs prefill, and calls its node.

use std::sync::{Arc, OnceLock};

use disagg_core::cache::Pages;
use disagg_core::planner::{Area, Wanted};
use disagg_core::request::{Aux, Grant, KvSlice, RequestId, RequestParams, Signal};
use disagg_core::session::{AfterDelivery, Direction, HeldGrant, HeldSource, SessionId, Status, Wait};
use disagg_core::{Error, Halt, Node, Result, error};

use super::memory::Pin;
use super::mistakes::Slip;
use super::{Instance, Label, Rank, Step, World};
use crate::oracle;

pub(super) type Watch = (Wait, Arc<dyn Signal>, Halt);

/// One request, as one side sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What the router passes.
    pub params: RequestParams,
    /// The prompt's length, and the prefix that the receiver has.
    pub wanted: Wanted,
    /// Decides its cache and its aux. It is the id, unless that is used for several prompts.
    pub prompt: u64,
    pub(super) slip: Option<Slip>,
}

impl Request {
    /// A request that the first attention-DP group of `context` prefills.
    pub fn new(id: u64, context: &Instance, wanted: Wanted) -> Self {
        let mut params = RequestParams::default().with_id(id);
        params.ctx_info_endpoint = Some(format!("127.0.0.1:{}", context.first_port));
        params.ctx_dp_rank = Some(0);
        Self { params, wanted, prompt: id, slip: None }
    }

    /// The same request, for another try.
    #[must_use]
    pub fn next_attempt(&self) -> Self {
        Self { params: self.params.clone().next_attempt(), ..*self }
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
pub struct Gate {
    session: Session,
    /// What prefill writes when it fires.
    area: Option<Area>,
    flag: Flag,
}

#[derive(Clone, Debug, Default)]
struct Flag(Arc<OnceLock<Result<()>>>);

impl Signal for Flag {
    fn fired(&self) -> Result<bool> {
        self.0.get().cloned().transpose().map(|fired| fired.is_some())
    }
}

/// What the engine knows of a session.
pub(super) struct Account {
    pub rank: Rank,
    pub part: Direction,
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

impl Account {
    pub fn content(&self) -> Option<oracle::Request> {
        Some(
            oracle::Request::new(self.request.prompt ^ self.weights, self.pages.clone()?)
                .wanting(self.request.wanted),
        )
    }
}

impl World {
    /// A session's last report.
    pub fn status(&self, session: Session) -> &Status {
        &self.accounts[session.0].status
    }

    /// Opens a sending session, on pages that prefill has yet to write.
    ///
    /// # Errors
    /// If the pool is full, or the node refuses.
    pub fn offer(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_account(rank, Direction::Send, request);
        let source = self.new_source(session)?;
        self.open(session, |node| node.open_send(&request.params, source, AfterDelivery::Release))
    }

    /// The same, with a source that stays after a success too.
    ///
    /// # Errors
    /// The same.
    pub fn offer_and_keep(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_account(rank, Direction::Send, request);
        let source = self.new_source(session)?;
        self.open(session, |node| node.open_send(&request.params, source, AfterDelivery::KeepForAll))
    }

    /// Writes a slice's bytes, and pushes it.
    pub fn prefill(&mut self, session: Session, area: &Area) {
        self.fill(session, area);
        self.push(session, slice(area));
    }

    /// Pushes a slice whose pages hold garbage until the gate fires.
    pub fn prefill_later(&mut self, session: Session, area: &Area) -> Gate {
        let flag = Flag::default();
        self.push(session, slice(area).after(flag.clone()));
        Gate { session, area: Some(area.clone()), flag }
    }

    /// Pushes a slice that ends after the prompt, and checks that no token of it is dropped in silence.
    pub fn prefill_too_much(&mut self, session: Session) {
        let end = self.accounts[session.0].request.wanted.prompt_tokens;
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
        let aux = self.accounts[session.0].request.aux();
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
        let session = self.new_account(rank, Direction::Receive, request);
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

    /// Gives a claim pages that nothing may write until the gate fires.
    ///
    /// # Errors
    /// If the pool is full.
    pub fn grant_later(&mut self, session: Session) -> Result<Gate> {
        let flag = Flag::default();
        let grant = self.new_grant(session, Some(flag.clone()))?;
        self.accounts[session.0].busy = true;
        self.call(session, |node, id| node.grant(id, grant)).expect("a valid grant");
        Ok(Gate { session, area: None, flag })
    }

    /// Claims and grants in one step.
    ///
    /// # Errors
    /// If the pool is full, or the node refuses.
    pub fn receive(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_account(rank, Direction::Receive, request);
        let grant = self.new_grant(session, None)?;
        self.open(session, |node| node.open_receive(&request.params, Some(grant)))
    }

    /// Tells the context side that a request will not be received.
    ///
    /// # Errors
    /// If the node refuses.
    pub fn decline(&mut self, rank: Rank, request: &Request) -> Result<Session> {
        let session = self.new_account(rank, Direction::Receive, request);
        self.open(session, |node| node.decline(&request.params))
    }

    /// Connects to the ranks that would send a request, unless the node refuses.
    pub fn connect_ahead(&mut self, rank: Rank, request: &Request) {
        let process = &mut self.processes[rank.0];
        process.warmups.extend(process.node.at(self.clock.now).connect(&request.params));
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

    /// Ends the device work behind a gate.
    pub fn fire(&mut self, Gate { session, area, flag }: Gate, result: Result<()>) {
        if result.is_ok() {
            self.accounts[session.0].busy = false;
            area.inspect(|area| self.fill(session, area));
        }
        flag.0.get_or_init(|| result);
        self.poll_soon(self.accounts[session.0].rank);
    }

    pub(super) fn watch(&mut self, rank: Rank, watch: Watch) {
        self.processes[rank.0].watches.push(watch);
        self.poll_soon(rank);
    }

    fn poll_soon(&mut self, rank: Rank) {
        self.soon(Label::on(rank, Step::Poll), move |world| {
            for (wait, signal, halt) in std::mem::take(&mut world.processes[rank.0].watches) {
                match signal.fired() {
                    _ if halt.is_set() => {}
                    Ok(false) => world.processes[rank.0].watches.push((wait, signal, halt)),
                    fired => world.step(rank, |node| node.on_signal(wait, fired.map(drop))),
                }
            }
        });
    }

    fn new_account(&mut self, rank: Rank, part: Direction, request: &Request) -> Session {
        let identity = self.processes[rank.0].greeting.cache.model().identity();
        self.accounts.push(Account {
            rank,
            part,
            request: request.clone(),
            weights: (identity.len() as u64) << 32,
            id: None,
            status: Status::default(),
            pages: None,
            busy: false,
        });
        Session(self.accounts.len() - 1)
    }

    fn open(
        &mut self,
        session: Session,
        open: impl FnOnce(&mut Node) -> Result<SessionId>,
    ) -> Result<Session> {
        let rank = self.accounts[session.0].rank;
        let process = &mut self.processes[rank.0];
        let opened = open(process.node.at(self.clock.now));
        if let Ok(id) = opened {
            assert!(process.sessions.insert(id, session).is_none(), "{id:?} was given out twice");
            self.accounts[session.0].id = Some(id);
        }
        self.carry_out(rank);
        opened.map(|_| session)
    }

    fn call<T>(&mut self, session: Session, call: impl FnOnce(&mut Node, SessionId) -> T) -> T {
        let Account { rank, id, .. } = self.accounts[session.0];
        self.step(rank, |node| call(node, id.expect("an open session")))
    }

    fn push(&mut self, session: Session, slice: KvSlice) {
        self.call(session, |node, id| node.push_slice(id, slice)).expect("a valid slice");
    }

    fn fill(&mut self, session: Session, area: &Area) {
        let account = &self.accounts[session.0];
        let memory = &mut self.processes[account.rank.0].memory;
        account.content().inspect(|content| oracle::fill(&memory.cache, content, area, &mut memory.images));
    }

    fn new_source(&mut self, session: Session) -> Result<HeldSource> {
        let pages = self.allocate(session)?;
        let account = &self.accounts[session.0];
        Ok(HeldSource::new(account.request.params.id()?, pages, &self.processes[account.rank.0].occupancy))
    }

    fn new_grant(&mut self, session: Session, after: Option<Flag>) -> Result<HeldGrant> {
        let cached_tokens = self.accounts[session.0].request.wanted.cached_tokens;
        let mut grant = Grant::new(self.allocate(session)?).cached_tokens(cached_tokens);
        if let Some(flag) = after {
            grant = grant.after(flag);
        }
        let account = &self.accounts[session.0];
        Ok(HeldGrant::new(account.request.params.id()?, grant, &self.processes[account.rank.0].occupancy))
    }

    fn allocate(&mut self, session: Session) -> Result<Pages> {
        let account = &mut self.accounts[session.0];
        let wanted = account.request.wanted;
        let part = account.part;
        let needs =
            |life, size, token| part == Direction::Send || oracle::is_wanted(life, wanted, size, token);
        let slip = account.request.slip;
        let every_block = slip == Some(Slip::EveryBlock) && part == Direction::Receive;
        let memory = &mut self.processes[account.rank.0].memory;
        let lists = memory.allocate(session, wanted.prompt_tokens, every_block, needs);
        let mut lists = lists.ok_or_else(|| error!(Exhausted, "the pool is full"))?;
        let own = Pages::new(wanted.prompt_tokens, lists.clone());
        assert!(account.pages.replace(own).is_none(), "{session:?} has pages already");
        if slip == Some(Slip::TakenPage) {
            self.slip_in_a_taken_page(session, &mut lists);
        }
        Ok(Pages::new(wanted.prompt_tokens, lists).pinned_by(Pin(session, self.unpinned.clone())))
    }
}

fn slice(area: &Area) -> KvSlice {
    KvSlice::chunk(area.tokens.clone()).layers(area.layers.clone())
}
