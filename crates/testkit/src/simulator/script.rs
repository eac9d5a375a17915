//! One rank's calls for one request of a random schedule, one after another with pauses between.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use disagg_core::planner::Area;
use disagg_core::{ErrorKind, Result, error};

use super::mistakes::PageMistake;
use super::{DeviceWork, Label, Rank, Request, Session, Step, World};
use crate::cases::Transfer;

pub(super) struct Script<'a> {
    world: &'a mut World,
    rank: Rank,
    request: &'a Request,
    /// How far from now the last call is.
    time: Duration,
    faulty: bool,
    /// Later calls are skipped if the first was refused.
    session: Rc<Cell<Option<Session>>>,
}

impl<'a> Script<'a> {
    pub fn new(
        world: &'a mut World,
        rank: Rank,
        request: &'a Request,
        start: Duration,
        faulty: bool,
    ) -> Self {
        Self { world, rank, request, time: start, faulty, session: Rc::default() }
    }

    pub fn send(&mut self, shape: &Transfer) {
        if self.world.chance(30) {
            self.open("offer and keep", World::offer_and_keep);
        } else {
            self.open("offer", World::offer);
        }
        if self.faulty && self.world.chance(10) {
            self.then("prefill too much", World::prefill_too_much);
        }
        // A history is whole before it is offered. Otherwise the oracle could not check an opaque block that a prefix ends in.
        let slices = if self.request.is_history { vec![Area::ALL] } else { shape.slices.clone() };
        for area in slices {
            if self.world.chance(50) {
                self.then("prefill", move |world, session| world.prefill(session, &area));
            } else {
                self.then_fire(
                    "prefill later",
                    move |world, session| Ok(world.prefill_later(session, &area)),
                );
            }
        }
        if self.world.chance(30) {
            self.then("end of slices", World::end_slices);
        }
        self.then("finish", World::finish);
    }

    pub fn receive(&mut self) {
        if self.world.chance(10) {
            let rank = self.rank;
            let request = self.request.clone();
            self.later("connect ahead", move |world| world.connect_ahead(rank, &request));
        }
        if self.world.chance(40) || self.request.mistake == Some(PageMistake::TakenPage) {
            return self.open("receive", World::receive);
        }
        self.open("claim", World::claim);
        self.time += 4 * self.world.delay();
        if self.world.chance(30) {
            return self.then_fire("grant later", World::grant_later);
        }
        self.then("grant", |world, session| {
            if let Err(error) = world.grant(session) {
                world.abort(session, &error);
            }
        });
    }

    pub fn open(&mut self, name: &'static str, open: fn(&mut World, Rank, &Request) -> Result<Session>) {
        let rank = self.rank;
        let request = self.request.clone();
        let session = self.session.clone();
        self.later(name, move |world| match open(world, rank, &request) {
            Ok(opened) => session.set(Some(opened)),
            Err(error)
                if error.kind() == ErrorKind::Invalid && request.mistake == Some(PageMistake::TakenPage) =>
            {
                world.traffic.refused_pages += 1;
            }
            Err(error) => assert!(
                matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Duplicate | ErrorKind::Shutdown),
                "{name} was refused: {error}"
            ),
        });
    }

    fn then(&mut self, name: &'static str, call: impl FnOnce(&mut World, Session) + 'static) {
        let session = self.session.clone();
        self.later(name, move |world| {
            if let Some(session) = session.get() {
                call(world, session);
            }
        });
    }

    fn then_fire(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&mut World, Session) -> Result<DeviceWork> + 'static,
    ) {
        let fails = self.faulty && self.world.chance(2);
        let result = if fails { Err(error!(Device, "the device failed")) } else { Ok(()) };
        let label = self.label("fire");
        let delay = 4 * self.world.delay();
        self.then(name, move |world, session| match call(world, session) {
            Ok(work) => world.after(delay, label, |world| world.fire(work, result)),
            Err(error) => world.abort(session, &error),
        });
    }

    fn later(&mut self, name: &'static str, call: impl FnOnce(&mut World) + 'static) {
        self.time += self.world.delay();
        self.world.after(self.time, self.label(name), call);
    }

    fn label(&self, name: &'static str) -> Label {
        Label::on(self.rank, Step::Call(name)).about(self.request.id())
    }
}
