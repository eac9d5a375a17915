//! Both ends of one link under their pipelines, with gates at which a check can stall either.

use std::sync::Arc;

use disagg_core::planner::{Area, Run};
use disagg_core::schedule::Ticket;
use disagg_core::session::{Delivery, LinkFacts, Path, Serial, Write};
use disagg_core::staging::RingShape;
use disagg_core::wire::{Chunk, TransferId};
use disagg_core::{Halt, Result};
use disagg_memory::Region;
use disagg_transport::pipeline::{Cap, Compression, Control, Judge, Receiver, Resources, Sender};
use disagg_transport::{Carriage, Direct, LinkSetup, Outlet, Payload, Profile, async_trait};
use tokio::sync::{mpsc, watch};

use super::rig::{Ends, Rig, TIMEOUT};
use super::wire::{Record, Slice, Wire};
use crate::cases::Move;
use crate::gate::Gate;

pub(super) struct Link<'a> {
    rig: &'a Rig,
    pub facts: LinkFacts,
    pub direct: Direct,
    /// The ring that the link really has.
    pub staging: Option<(RingShape, Carriage)>,
    asked_ring: RingShape,
    /// `None` once a check has dropped it.
    pub sender: Option<Arc<Sender>>,
    pub receiver: Option<Arc<Receiver>>,
    /// Before the outlet's sends and writes. Holding it stalls the sender.
    pub operations: Arc<Gate>,
    /// Before the receiver hears of a chunk. Holding it stalls the receiver.
    pub notices: Arc<Gate>,
    wire: Arc<Wire>,
}

/// A write that has begun.
pub(super) struct Started {
    /// Its index in the record.
    pub index: usize,
    pub transfer: TransferId,
    pub sender_halt: Halt,
    pub receiver_halt: Halt,
}

/// The part of a profile on which both ends of a link must agree.
#[derive(Debug, PartialEq)]
struct ProfileSummary {
    staged: Path,
    direct: Direct,
    staging: Option<(RingShape, Carriage)>,
}

impl<'a> Link<'a> {
    pub fn new(rig: &'a Rig, ring: RingShape, allow_direct: bool) -> Self {
        let Ends { from, to, outlet, inlet } = rig.ends(ring, allow_direct);
        let transport = &rig.transport;
        let summary = |profile: &Profile, setup| ProfileSummary {
            staged: profile.facts(transport.name(), setup).staged,
            direct: profile.direct,
            staging: profile.staging.as_ref().map(|(ring, carriage)| (ring.shape(), *carriage)),
        };
        let ours = summary(outlet.profile(), &from);
        assert_eq!(ours, summary(inlet.profile(), &to), "the ends' profiles differ");
        let ProfileSummary { direct, staging, .. } = ours;
        let facts = outlet.profile().facts(transport.name(), &from);
        assert!(allow_direct || direct == Direct::Never, "the link is {direct:?}, though staging is forced");
        assert!(staging.is_some() || direct == Direct::Mapped, "only a mapped link can do without a ring");
        assert_eq!(outlet.mapping().is_some(), direct == Direct::Mapped);

        let (notices, chunks) = mpsc::unbounded_channel();
        let (credits, slots) = mpsc::unbounded_channel();
        let wire = Arc::new(Wire { record: watch::Sender::default(), notices, credits });
        let operations = Arc::new(Gate::default());
        let notices = Arc::new(Gate::default());
        let resources = |setup: LinkSetup| Resources {
            pools: setup.pools,
            engine: rig.engine.clone(),
            runtime: rig.runtime.handle().clone(),
            judge: Judge::new(Compression::Off, 1),
            cap: Arc::new(Cap::new(None)),
        };
        let outlet = Box::new(Gated { outlet, gate: operations.clone() });
        let sender = Some(Arc::new(Sender::new(outlet, resources(from), wire.clone())));
        let receiver = Some(Arc::new(Receiver::new(inlet, resources(to), wire.clone())));
        let link = Self {
            rig,
            facts,
            direct,
            staging,
            asked_ring: ring,
            sender,
            receiver,
            operations,
            notices,
            wire,
        };
        link.deliver(chunks, slots);
        link
    }

    /// Carries notices and credits across, for as long as their end lives.
    fn deliver(&self, mut chunks: mpsc::UnboundedReceiver<Chunk>, mut slots: mpsc::UnboundedReceiver<u32>) {
        let receiver = Arc::downgrade(self.receiver());
        let wire = self.wire.clone();
        let gate = self.notices.clone();
        self.rig.runtime.spawn(async move {
            while let Some(chunk) = chunks.recv().await {
                gate.pass().await;
                let Some(receiver) = receiver.upgrade() else { return };
                if let Err(error) = receiver.on_chunk(chunk) {
                    wire.fail(error);
                }
            }
        });
        let sender = Arc::downgrade(self.sender());
        let wire = self.wire.clone();
        self.rig.runtime.spawn(async move {
            while let Some(slot) = slots.recv().await {
                let Some(sender) = sender.upgrade() else { return };
                if let Err(error) = sender.on_credit(slot) {
                    wire.fail(error);
                }
                wire.record.send_modify(|record| record.credits += 1);
            }
        });
    }

    /// A transport may give a link another ring than was asked for. One that has none goes by what was asked.
    pub fn ring(&self) -> RingShape {
        self.staging.map_or(self.asked_ring, |(ring, _)| ring)
    }

    pub fn sender(&self) -> &Arc<Sender> {
        self.sender.as_ref().expect("the sender was dropped")
    }

    pub fn receiver(&self) -> &Arc<Receiver> {
        self.receiver.as_ref().expect("the receiver was dropped")
    }

    pub fn start(&self, step: &Move) -> Started {
        self.start_with(step, Halt::default())
    }

    /// Consecutive slices of one request share a transfer.
    pub fn start_with(&self, step: &Move, sender_halt: Halt) -> Started {
        let index = self.read(|record| record.slices.len());
        let last = self.read(|record| record.slices.last().map(|slice| (slice.transfer, slice.area.clone())));
        let fresh = TransferId {
            request: (step.transfer as u64).into(),
            attempt: 0,
            serial: Serial(index as u64),
            nonce: None,
            is_shared: false,
        };
        let start = |area: &Area| (area.tokens.start, area.layers.start);
        let transfer = match last {
            Some((transfer, area))
                if transfer.request == fresh.request && start(&step.area) > start(&area) =>
            {
                transfer
            }
            _ => fresh,
        };
        let receiver_halt = Halt::default();
        let Move { area, source, destination, .. } = step.clone();
        let ticket = Ticket::numbered(transfer.serial.0);
        let write = Write {
            trigger: None,
            transfer,
            ticket,
            area: area.clone(),
            source,
            destination: self.facts.direct.is_some().then(|| destination.clone()),
            start: 0,
            halt: sender_halt.clone(),
        };
        let halt = receiver_halt.clone();
        let record = self.wire.record.clone();
        let slice =
            Slice { transfer, area, ticket, destination, halt, end: None, placed: Default::default() };
        record.send_modify(|record| record.slices.push(slice));
        self.sender()
            .write(write, move |end| record.send_modify(|record| record.slices[index].end = Some(end)));
        Started { index, transfer, sender_halt, receiver_halt }
    }

    pub fn read<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&self.wire.record.borrow())
    }

    /// Waits for `condition`, on a link that may be broken.
    pub fn until(&self, what: &str, mut condition: impl FnMut(&Record) -> bool) {
        let mut changes = self.wire.record.subscribe();
        let waiting = changes.wait_for(|record| !record.violations.is_empty() || condition(record));
        let in_time = self.rig.within(TIMEOUT, waiting).is_some();
        let violations = self.read(|record| record.violations.clone());
        let failures = self.read(|record| record.failures.clone());
        assert!(violations.is_empty(), "{violations:?}");
        assert!(
            in_time,
            "waited {TIMEOUT:?} for {what}, on a link of {:?} that reported {failures:?}",
            self.staging
        );
    }

    /// Waits for `condition`, on a link that must stay whole.
    pub fn expect(&self, what: &str, mut condition: impl FnMut(&Record) -> bool) {
        self.until(what, |record| !record.failures.is_empty() || condition(record));
        assert_eq!(self.read(|record| record.failures.clone()), [], "the link failed before {what}");
    }

    /// Waits until the sender no longer reads a write's pages.
    pub fn end_of(&self, write: &Started) -> Result<Delivery> {
        self.until("the end of a write", |record| record.slices[write.index].end.is_some());
        self.read(|record| record.slices[write.index].end.clone()).expect("it has ended")
    }

    /// Waits until a write's bytes are in the receiver's pages.
    pub fn arrival_of(&self, write: &Started) -> Delivery {
        self.expect("the end of a write", |record| record.slices[write.index].end.is_some());
        let delivery = self.end_of(write).expect("a write");
        assert_ne!(delivery, Delivery::Halted, "a write stopped though nobody halted it");
        self.expect("a write's chunks", |record| record.slices[write.index].has_arrived());
        delivery
    }

    /// Starts all of `moves` at once, and waits for them and for their credits.
    pub fn carry<'m>(&self, moves: impl IntoIterator<Item = &'m Move>) -> Vec<Delivery> {
        let writes: Vec<_> = moves.into_iter().map(|step| self.start(step)).collect();
        let deliveries = writes.iter().map(|write| self.arrival_of(write)).collect();
        self.expect("the credits", Record::is_drained);
        deliveries
    }
}

/// An outlet whose operations pass a gate, which also counts them.
struct Gated {
    outlet: Box<dyn Outlet>,
    gate: Arc<Gate>,
}

#[async_trait]
impl Outlet for Gated {
    fn profile(&self) -> &Profile {
        self.outlet.profile()
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        self.gate.pass().await;
        self.outlet.send(slot, payload).await
    }

    fn mapping(&self) -> Option<Arc<[Region]>> {
        self.outlet.mapping()
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        self.gate.pass().await;
        self.outlet.write(runs).await
    }

    fn close(&self) {
        self.outlet.close();
    }
}
