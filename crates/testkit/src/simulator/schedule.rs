//! Draws a whole run from a seed: the instances, the requests, and what goes wrong when.

use std::time::Duration;

use disagg_core::planner::Wanted;
use disagg_core::session::{Direction, Limits, ReceiverState, SessionState};
use disagg_core::staging::RingShape;
use disagg_core::{ErrorKind, error};
use fastrand::Rng;

use super::mistakes::{Naming, PageMistake, with_other_weights};
use super::network::{RECEIVER, SENDER};
use super::script::Script;
use super::{Conditions, Instance, Label, Link, ProcessState, Rank, Request, Session, Step, Tally, World};
use crate::cases::{Case, Transfer};

const MS: Duration = Duration::from_millis(1);

/// Runs the schedule of one seed. One in four has no faults but for links that break, and then every request must
/// succeed, until its routers clash on an id.
///
/// # Panics
/// If a promise is broken.
pub fn run_schedule(seed: u64) -> Tally {
    let case = Case::random(seed);
    let mut rng = Rng::with_seed(!seed);
    let faulty = rng.u32(..4) > 0;
    let mut world = World::new(rng.u64(..), conditions(&mut rng, faulty));
    let mut instances = vec![world.start(&case.context), world.start(&case.generation)];
    for _ in 0..rng.u32(..3) {
        instances.push(world.start(if rng.bool() { &case.context } else { &case.generation }));
    }
    if faulty && world.chance(10) {
        instances.push(world.start(&with_other_weights(&case.generation)));
    }
    let naming = Naming::ALL[rng.usize(..Naming::ALL.len())];
    let mut router = Router { world, instances, faulty, naming, last_prompt: 0, last_offer: None };
    for _ in 0..rng.u32(1..=3) {
        router.wave(&case.transfers);
    }
    if !faulty {
        router.check_all_succeeded();
        let rival = router.world.start(&case.generation);
        let Router { world, instances, last_prompt, .. } = &mut router;
        world.clash_on_an_id(*last_prompt + 1, &instances[0], [&instances[1], &rival]);
    }
    router.end()
}

fn conditions(rng: &mut Rng, faulty: bool) -> Conditions {
    let mut conditions = Conditions::over(Link::ALL[rng.usize(..Link::ALL.len())]);
    if rng.bool() {
        conditions.links = Link::ALL.into();
    }
    let mut pick = |choices: [u32; 4]| choices[rng.usize(..4)];
    conditions.repeats = pick([0, 0, 10, 50]);
    conditions.checksums = pick([0, 0, 0, 1]) == 1;
    conditions.limits.idle_timeout = pick([1, 500, 20_000, 600_000]) * MS;
    conditions.ring =
        RingShape::new(pick([1, 1, 2, 8]), pick([1, 2, 2, 8]), pick([2048, 8192, 1 << 20, 1 << 20]).into());
    if faulty {
        // Some are so tight that they end while messages are on their way.
        conditions.limits = Limits {
            lease: pick([4, 12, 60, 100]) * MS,
            transfer_timeout: pick([4, 20, 60, 60]) * MS,
            peer_timeout: pick([20, 80, 160, 160]) * MS,
            aux_slots: pick([1, 2, 64, 64]) as usize,
            ..conditions.limits
        };
    }
    conditions
}

struct Router {
    world: World,
    /// Any of them may be the context side of one request and the generation side of another.
    instances: Vec<Instance>,
    faulty: bool,
    naming: Naming,
    last_prompt: u64,
    last_offer: Option<LastOffer>,
}

struct LastOffer {
    context: usize,
    /// It changes when the instance restarts.
    first_rank: Rank,
    request: Request,
}

impl Router {
    /// Launches one request of each shape, with faults and retries if the run is faulty.
    ///
    /// The pools have room for one request of each shape, so later waves reuse the pages of earlier ones.
    fn wave(&mut self, shapes: &[Transfer]) {
        let requests: Vec<_> = shapes.iter().map(|shape| self.launch(shape)).collect();
        if !self.faulty {
            for _ in 0..2 {
                let until = self.world.up_to(20 * MS);
                self.world.run_for(until);
                if self.world.chance(50) {
                    self.break_links();
                }
            }
            // A handshake has a deadline of the driver's, which a pause does not stop.
            if self.world.chance(30) && !self.world.clock.has_due(Step::Handshake) {
                self.world.pause_all(2 * self.world.conditions.limits.peer_timeout);
            }
            return self.world.settle();
        }
        for _ in 0..self.world.rng.u32(1..=6) {
            let pause = self.world.up_to(8 * MS);
            self.world.run_for(pause);
            self.fault();
        }
        for (context, mut request) in requests {
            let last_attempt = request.params.attempt + 2;
            while request.params.attempt < last_attempt && self.world.chance(50) {
                let pause = self.world.up_to(10 * MS);
                self.world.run_for(pause);
                self.give_up(&request);
                request = request.next_attempt();
                self.launch_receivers(context, &request);
            }
        }
        if self.world.chance(30) {
            self.world.settle();
        }
    }

    /// Gives the context instance, and the request as its receivers know it.
    fn launch(&mut self, shape: &Transfer) -> (usize, Request) {
        let (context, mut request) = self.next_request(shape);
        let (dp_rank, senders) = self.some_group(context);
        request.params.ctx_dp_rank = self.world.chance(60).then_some(dp_rank);
        if self.naming != Naming::Answers && self.world.chance(40) {
            request.params = request.params.generation_first();
        }
        request.params = self.naming.mark(&request).with_priority(self.world.rng.i32(-1..=1));
        request.is_history = self.world.chance(15);
        let is_shared = self.instances.len() > 2 && self.world.chance(25);
        if is_shared {
            request.params = request.params.for_receivers(2);
        }
        let first_rank = self.instances[context].ranks[0];
        self.last_offer = Some(LastOffer { context, first_rank, request: request.clone() });
        request.mistake = self.some_mistake();
        let start = self.world.up_to(10 * MS);
        for &rank in &senders {
            Script::new(&mut self.world, rank, &request, start, self.faulty).send(shape);
        }
        if self.naming == Naming::Answers {
            request = self.world.answered(senders[0], &request);
        }
        request.mistake = self.some_mistake();
        if request.is_history {
            request = self.some_prefix(context, request);
        }
        if is_shared {
            for skip in 1..=2 {
                self.launch_receivers_at(context + skip, &request);
            }
        } else {
            self.launch_receivers(context, &request);
        }
        (context, request)
    }

    /// Only a faulty receiver wants a prefix that the history has moved on from, or that is another prompt's.
    fn some_prefix(&mut self, context: usize, mut history: Request) -> Request {
        let all = history.wanted.prompt_tokens;
        let some = Wanted::all(self.world.rng.u32(1..=all));
        let mut buffers = self.instances[context].caches.ranks[0].model().buffers().iter();
        let is_kept = buffers.all(|buffer| some.is_kept_until(all, buffer.life, 1));
        if self.faulty && self.world.chance(10) {
            history.prompt = !history.prompt;
        }
        history.prefix(if is_kept || self.faulty { some.prompt_tokens } else { all })
    }

    /// A new prompt and its context instance. Now and then it gets the id of the last.
    fn next_request(&mut self, shape: &Transfer) -> (usize, Request) {
        self.last_prompt += 1;
        let reuses_id = self.faulty && self.naming != Naming::IdAlone && self.world.chance(40);
        let last_offer = self.last_offer.take();
        let offer_to_reuse = if reuses_id { last_offer } else { None };
        let Some(last) = offer_to_reuse else {
            let context =
                if self.world.chance(60) { 0 } else { self.world.rng.usize(..self.instances.len()) };
            return (context, Request::new(self.last_prompt, &self.instances[context], shape.wanted));
        };
        let context = &self.instances[last.context];
        let mut request = Request::new(last.request.id().0, context, shape.wanted);
        request.prompt = self.last_prompt;
        if self.naming == Naming::Answers && context.ranks[0] == last.first_rank {
            request.params.attempt = last.request.params.attempt + 1;
        }
        (last.context, request)
    }

    fn some_mistake(&mut self) -> Option<PageMistake> {
        match self.world.rng.u32(..12) {
            0 if self.faulty => Some(PageMistake::TakenPage),
            1 if self.faulty => Some(PageMistake::EveryBlock),
            _ => None,
        }
    }

    fn launch_receivers(&mut self, context: usize, request: &Request) {
        let count = self.instances.len();
        let skip = if self.world.chance(60) { 1 } else { self.world.rng.usize(1..count) };
        self.launch_receivers_at(context + skip, request);
    }

    fn launch_receivers_at(&mut self, instance: usize, request: &Request) {
        let (_, receivers) = self.some_group(instance % self.instances.len());
        let start = self.world.up_to(6 * MS);
        let declines = self.faulty && self.world.chance(6);
        for rank in receivers {
            let mut script = Script::new(&mut self.world, rank, request, start, self.faulty);
            if declines {
                script.open("decline", World::decline);
            } else {
                script.receive();
            }
        }
    }

    /// Fails what is open of an attempt, as the ranks' agreement would. Now and then it is left to run.
    fn give_up(&mut self, request: &Request) {
        if self.world.chance(20) {
            return;
        }
        for session in self.open_sessions() {
            let record = &self.world.records[session.0];
            if record.direction == Direction::Receive && record.request.id() == request.id() {
                let label = Label::on(record.rank, Step::Call("give up")).about(request.id());
                self.world
                    .soon(label, move |world| world.abort(session, &error!(Timeout, "the router gave up")));
            }
        }
    }

    fn fault(&mut self) {
        let instance = self.world.rng.usize(..self.instances.len()).min(self.world.rng.usize(1..4));
        let ranks = &self.instances[instance].ranks;
        let rank = ranks[self.world.rng.usize(..ranks.len())];
        let outside = |name| Label::outside(Step::Fault(name)).with(rank);
        match self.world.rng.u32(..24) {
            0..5 => self.cancel(),
            5..8 => self.sever(),
            8..10 => {
                self.world.soon(outside("stall"), move |world| world.stall(rank));
                if self.world.chance(60) {
                    let pause = 8 * MS + self.world.up_to(2 * self.world.conditions.limits.peer_timeout);
                    self.world.after(pause, outside("resume"), move |world| world.resume(rank));
                }
            }
            10..12 => {
                let links = self.world.rng.u32(1..=4);
                self.world.soon(outside("write error"), move |world| world.fail_writes(rank, links));
            }
            12 => self.world.soon(outside("crash"), move |world| world.crash(rank)),
            13 => {
                self.world.clock.note(outside("restart of the instance"), String::new());
                self.instances[instance] = self.world.restart(&self.instances[instance]);
            }
            14 => {
                self.world.soon(Label::on(rank, Step::Fault("shutdown")), move |world| world.shut_down(rank))
            }
            15 => self.world.soon(Label::on(rank, Step::Fault("drain")), move |world| world.drain(rank)),
            16 => self
                .world
                .soon(Label::on(rank, Step::Fault("evict")), move |world| world.evict_the_silent(rank)),
            19.. => self.break_links(),
            17.. if self.world.conditions.checksums => {
                self.world.soon(outside("flipped bit"), move |world| {
                    world.spoil_next_write(rank, |bytes| bytes[0] ^= 1)
                })
            }
            _ => {}
        }
    }

    /// Cancels one request on some ranks of one side, or of both.
    fn cancel(&mut self) {
        let open = self.open_sessions();
        let Some(victim) = self.world.rng.choice(&open).map(|session| &self.world.records[session.0]) else {
            return;
        };
        let request = victim.request.id();
        let direction = victim.direction;
        let both_sides = self.world.chance(30);
        let share = if self.world.chance(70) { 100 } else { 50 };
        for session in open {
            let record = &self.world.records[session.0];
            let label = Label::on(record.rank, Step::Fault("cancel")).about(request);
            if record.request.id() == request
                && (both_sides || record.direction == direction)
                && self.world.chance(share)
            {
                self.world.soon(label, move |world| world.cancel(session));
            }
        }
    }

    /// Breaks one link, or about half of them.
    fn break_links(&mut self) {
        let count = self.world.connections.len();
        let share = if self.world.rng.bool() { 50 } else { 100 / count.max(1) as u32 };
        for index in 0..count {
            if self.world.chance(share) {
                let side = if self.world.rng.bool() { SENDER } else { RECEIVER };
                self.world.break_link_of(index, side);
            }
        }
    }

    fn sever(&mut self) {
        let Some(index) = self.world.rng.choice(0..self.world.connections.len()) else { return };
        let [sender, receiver] = self.world.connections[index].ends.each_ref().map(|end| end.rank);
        let told: Vec<_> = [sender, receiver].into_iter().filter(|_| self.world.chance(70)).collect();
        self.world
            .clock
            .note(Label::on(sender, Step::Fault("sever")).with(receiver), format!("{told:?} notice"));
        self.world.sever_connection(index, &told);
    }

    fn check_all_succeeded(&self) {
        for record in &self.world.records {
            let status = &record.status;
            assert!(
                status.state == SessionState::FullyTransferred,
                "without a fault, {:?} is {status:?}",
                record.id
            );
        }
    }

    fn end(self) -> Tally {
        let mut world = self.world;
        let mut tally = Tally::default();
        world.settle();
        for rank in (0..world.processes.len()).map(Rank) {
            if world.state(rank) == ProcessState::Running {
                tally.quarantined_pages += world.node(rank).census().quarantined_pages as u64;
            } else if world.chance(70) {
                world.resume(rank);
            } else {
                world.crash(rank);
            }
        }
        world.settle();
        for rank in world.running_ranks() {
            if world.pages_in_use(rank) > 0 {
                // A sender behind a lost connection must first notice.
                world.run_for(3 * world.conditions.limits.peer_timeout);
                world.evict_the_silent(rank);
            }
            assert_eq!(world.pages_in_use(rank), 0, "{rank:?} keeps pages, though nobody is stalled");
        }
        tally.armed_copies = world.traffic.armed_copies as u64;
        tally.resumed_claims = world.traffic.resumed_claims as u64;
        tally.refused_pages = world.traffic.refused_pages as u64;
        for record in &world.records {
            let state = record.status.state;
            let completed = state == SessionState::FullyTransferred;
            tally.reused_ids += u64::from(completed && record.request.prompt != record.request.id().0);
            let have_it =
                record.status.receivers().iter().filter(|receiver| receiver.state == ReceiverState::Received);
            tally.shared += u64::from(have_it.count() > 1 && record.request.params.receivers.is_some());
            tally.prefixes +=
                u64::from(completed && record.request.is_history && record.direction == Direction::Receive);
            tally.completed += u64::from(completed);
            tally.retried += u64::from(completed && record.request.params.attempt > 0);
            tally.failed += u64::from(state == SessionState::Error);
            tally.corrupt += u64::from(
                record.status.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Corrupt),
            );
            tally.cancelled += u64::from(state == SessionState::Cancelled);
        }
        tally
    }

    fn some_group(&mut self, instance: usize) -> (u32, Vec<Rank>) {
        let instance = &self.instances[instance];
        let caches = &instance.caches.ranks;
        let dp_rank = caches[self.world.rng.usize(..caches.len())].holding().dp_rank();
        (dp_rank, instance.group(dp_rank))
    }

    fn open_sessions(&self) -> Vec<Session> {
        let records = self.world.records.iter().enumerate();
        let open = records.filter(|(_, record)| record.id.is_some() && !record.status.released);
        open.map(|(index, _)| Session(index)).collect()
    }
}
