//! The mistakes that routers and engines make, which a node must not turn into wrong bytes.
//!
//! Nothing here expects a refusal. With a guard taken out, the checks of bytes and owners fail.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::cache::{BlockList, Description};
use disagg_core::planner::{Area, Wanted};
use disagg_core::request::RequestParams;
use disagg_core::session::{Direction, Origin};

use super::engine::SessionRecord;
use super::{Instance, Rank, Request, Session, World};
use crate::{cases, oracle};

/// Long enough for any claim to arrive, and far shorter than a lease, where there are no faults.
const MOMENT: Duration = Duration::from_secs(1);

/// What an engine does wrong with one request's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageMistake {
    /// It names a page that is in use on its rank, in place of one of its own.
    TakenPage,
    /// Under context parallelism, it also grants pages for the blocks of its fellow ranks.
    EveryBlock,
}

/// How a router keeps apart the requests that it gives one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Naming {
    /// It does not, so it uses no id twice.
    IdAlone,
    /// It passes the context side's answer on, and raises the attempt unless that side has restarted.
    Answers,
    /// It chooses nonces.
    Nonces,
    /// It ties each request to its prompt.
    Prompts,
}

impl Naming {
    pub const ALL: [Self; 4] = [Self::IdAlone, Self::Answers, Self::Nonces, Self::Prompts];

    /// What both sides are called with.
    pub fn mark(self, request: &Request) -> RequestParams {
        let params = request.params.clone();
        match self {
            Self::IdAlone | Self::Answers => params,
            Self::Nonces => params.with_nonce(request.prompt),
            Self::Prompts => params.with_prompt(&[request.prompt as u32]),
        }
    }
}

/// The same caches, for a model of that shape with other weights.
pub(super) fn with_other_weights(caches: &cases::Instance) -> cases::Instance {
    let rename = |cache: &Arc<Description>| {
        let model = cache.model().clone().with_identity("fine-tuned");
        let renamed = Description::new(
            model,
            cache.holding().clone(),
            cache.table().clone(),
            cache.region_bytes().to_vec(),
        );
        Arc::new(renamed.expect("the same layout"))
    };
    cases::Instance { ranks: caches.ranks.iter().map(rename).collect() }
}

impl World {
    /// The request as the context side's answer describes it.
    pub(super) fn answered(&self, sender: Rank, request: &Request) -> Request {
        let mut answer = request.clone();
        let origin = Origin::of(&self.processes[sender.0].greeting);
        answer.params.nonce = Some(origin.nonce(request.id(), &request.params));
        answer
    }

    /// Puts a page that an open session uses into `lists`, which are about to be given for `session`.
    pub(super) fn substitute_a_taken_page(&mut self, session: Session, lists: &mut [BlockList]) {
        let ours = &self.records[session.0];
        let live = live_pages(self, ours);
        let Some(LivePage { group, ordinal, .. }) = self.rng.choice(live) else { return };
        let clashes = |(index, theirs): &(usize, &SessionRecord)| {
            let is_open = theirs.rank == ours.rank && (theirs.id.is_some() || *index == session.0);
            is_open
                && (*index == session.0 || [ours.direction, theirs.direction].contains(&Direction::Receive))
        };
        let taken =
            self.records.iter().enumerate().filter(clashes).flat_map(|(_, theirs)| live_pages(self, theirs));
        // A window's ring of pages may repeat one, so only a receiver is given one of its own pages twice.
        let own = |page| ours.direction == Direction::Send && lists[group].contains(&Some(page));
        let taken: Vec<_> = taken.filter(|page| page.group == group && !own(page.id)).collect();
        if let Some(page) = self.rng.choice(taken) {
            lists[group][ordinal] = Some(page.id);
        }
    }

    /// Plays two routers that give one id to two prompts, and choose no nonce. It draws only those orders of events
    /// in which the context side can detect the clash.
    pub(super) fn clash_on_an_id(&mut self, id: u64, context: &Instance, generation: [&Instance; 2]) {
        let mut first = Request::new(id, context, Wanted::all(1));
        first.params = first.params.generation_first();
        let second = Request { prompt: !id, ..first.clone() };
        let offers = self.on_each(context, &first, Self::offer);
        match self.rng.u32(..6) {
            // Both receivers claim before prefill.
            0 => {
                self.on_each(generation[0], &first, Self::receive);
                self.run_for(MOMENT);
                self.on_each(generation[1], &second, Self::receive);
                self.run_for(MOMENT);
            }
            // The second prompt is offered while the first is open.
            1 => {
                self.on_each(context, &second, Self::send);
                self.on_each(generation[1], &second, Self::receive);
            }
            // The first prompt's answer outlives its instance.
            2 => {
                let answer = self.answered(context.group(0)[0], &first);
                let restarted = self.restart(context);
                self.run_for(MOMENT);
                self.on_each(&restarted, &second, Self::send);
                self.on_each(generation[0], &answer, Self::receive);
                return self.settle();
            }
            // Another attention-DP group has the second prompt, and the receiver asks them all.
            5 => {
                for rank in context.group(1) {
                    self.send(rank, &second).expect("room for a token");
                }
                first.params.ctx_dp_rank = None;
                self.on_each(generation[0], &first, Self::receive);
            }
            // The first is cancelled, and its receiver comes after the second's offer.
            order => {
                for &offer in &offers {
                    self.cancel(offer);
                }
                let second = if order == 3 { second } else { second.next_attempt() };
                self.on_each(context, &second, Self::send);
                self.on_each(generation[0], &first, Self::receive);
            }
        }
        for offer in offers {
            self.prefill(offer, &Area::ALL);
            self.finish(offer);
        }
        self.settle();
    }

    /// Makes one call on each rank of an instance's first group, and gives the sessions that it opened.
    fn on_each(
        &mut self,
        instance: &Instance,
        request: &Request,
        open: fn(&mut Self, Rank, &Request) -> disagg_core::Result<Session>,
    ) -> Vec<Session> {
        instance.group(0).into_iter().filter_map(|rank| open(self, rank, request).ok()).collect()
    }
}

/// A page of a session that a transfer may touch.
struct LivePage {
    group: usize,
    ordinal: usize,
    id: u32,
}

fn live_pages(world: &World, record: &SessionRecord) -> Vec<LivePage> {
    let memory = &world.processes[record.rank.0].memory;
    let wanted = Wanted::all(record.request.wanted.prompt_tokens);
    let mut live = Vec::new();
    for (group, list) in record.pages.iter().flat_map(|pages| pages.blocks().iter().enumerate()) {
        let needs = |life, size, token| oracle::is_wanted(life, wanted, size, token);
        let needed = memory.needed(group, wanted.prompt_tokens, false, needs);
        let pages = list.iter().enumerate().filter(|(ordinal, _)| needed[*ordinal]);
        live.extend(pages.filter_map(|(ordinal, page)| Some(LivePage { group, ordinal, id: (*page)? })));
    }
    live
}
