//! The sender's half: gives each slice to the path that suits it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use disagg_core::planner::View;
use disagg_core::session::{Delivery, Write};
use disagg_core::{Error, Result, error};
use disagg_memory::{Copied, CopyJob, End, Region};

use super::direct::DirectWriter;
use super::operations::Operations;
use super::paths::Paths;
use super::slice::Done;
use super::staged::Staged;
use super::{Control, Position, Resources, Stage};
use crate::{Direct, Outlet};

/// Sends slices over one link. Dropping it stops the chunks; the outlet goes when the last copy has ended.
pub struct Sender {
    /// The box lets its last holder take it out, and choose where it is dropped.
    outlet: Arc<Box<dyn Outlet>>,
    resources: Resources,
    control: Arc<dyn Control>,
    operations: Arc<Operations>,
    direct: Arc<DirectWriter>,
    staged: Option<Arc<Staged>>,
}

impl Sender {
    /// Takes over `outlet`.
    pub fn new(outlet: Box<dyn Outlet>, resources: Resources, control: Arc<dyn Control>) -> Self {
        let outlet = Arc::new(outlet);
        let operations = Arc::<Operations>::default();
        let staging = outlet.profile().staging.clone();
        let staged = staging.map(|(ring, carriage)| {
            Staged::new(
                outlet.clone(),
                ring,
                carriage,
                resources.clone(),
                control.clone(),
                operations.clone(),
            )
        });
        let direct = DirectWriter::new(outlet.clone(), operations.clone(), resources.clone());
        Self { outlet, resources, control, operations, direct, staged }
    }

    /// Starts a slice. `done` is called once, on any thread and perhaps before this returns, when its source
    /// is no longer read.
    pub fn write(&self, write: Write, done: impl FnOnce(Result<Delivery>) + Send + 'static) {
        let Some(destination) = write.destination.clone() else { return self.stage_all(write, done) };
        match (self.outlet.profile().direct, self.outlet.mapping()) {
            // An armed copy's time is mostly prefill's, so it does not count as the wire's.
            (Direct::Mapped, Some(mapping)) if write.trigger.is_some() => {
                self.copy_mapped(write, mapping, destination, done)
            }
            (Direct::Mapped, Some(mapping)) => {
                self.copy_mapped(write, mapping, destination, self.time_wire(done))
            }
            (Direct::Writes { from }, _) => {
                let paths = Paths::choose(&write.source, &destination, from);
                self.write_by_bands(write, paths, done);
            }
            _ => self.stage_all(write, done),
        }
    }

    /// The receiver has emptied a slot.
    ///
    /// # Errors
    /// If that slot held nothing.
    pub fn on_credit(&self, slot: u32) -> Result<()> {
        self.staged
            .as_ref()
            .ok_or_else(|| error!(Protocol, "it sent a credit on a link without a ring"))?
            .on_credit(slot)
    }

    /// The receiver has changed its mind about compressed chunks.
    pub fn on_compression_wanted(&self, is_wanted: bool) {
        if let Some(staged) = &self.staged {
            staged.on_compression_wanted(is_wanted);
        }
    }

    /// How far the oldest send or write has come.
    pub fn position(&self) -> Option<Position> {
        self.operations.oldest()
    }

    /// Sends one byte on each stream that has been quiet since the last call. That keeps firewalls from forgetting a
    /// library's connections, and finds a dead one before a request does.
    pub fn probe(&self) {
        if let Some(staged) = &self.staged {
            staged.probe();
        }
    }

    /// See [`Outlet::broken`].
    pub async fn broken(&self) -> Error {
        self.outlet.broken().await
    }

    fn stage_all(&self, write: Write, done: impl FnOnce(Result<Delivery>) + Send + 'static) {
        let all = write.start..write.source.len();
        stage(self.staged.as_ref(), write, vec![all], Box::new(done));
    }

    /// The direct bands go first, so any chunk proves that they have landed, and the last one completes the slice.
    fn write_by_bands(
        &self,
        write: Write,
        paths: Paths,
        done: impl FnOnce(Result<Delivery>) + Send + 'static,
    ) {
        if paths.direct.is_empty() {
            return self.stage_all(write, done);
        }
        if paths.staged.is_empty() {
            return self.direct.write(write, paths.direct, Box::new(self.time_wire(done)));
        }
        let staged = self.staged.clone();
        let rest = write.clone();
        let stage_the_rest = move |written| match written {
            Ok(Delivery::Direct) => stage(staged.as_ref(), rest, paths.staged, Box::new(done)),
            stopped => done(stopped),
        };
        self.direct.write(write, paths.direct, Box::new(self.time_wire(stage_the_rest)));
    }

    fn time_wire<F: FnOnce(Result<Delivery>)>(&self, done: F) -> impl FnOnce(Result<Delivery>) + use<F> {
        let control = self.control.clone();
        let start = Instant::now();
        move |result| {
            control.spent(Stage::Wire, start.elapsed());
            done(result);
        }
    }

    fn copy_mapped(
        &self,
        write: Write,
        mapping: Arc<[Region]>,
        destination: Arc<View>,
        done: impl FnOnce(Result<Delivery>) + Send + 'static,
    ) {
        let range = 0..write.source.len();
        let from = End::Pages(self.resources.pools.clone(), write.source);
        let job = match CopyJob::new(from, End::Pages(mapping, destination), range, write.halt) {
            Ok(job) => job.with_ticket(write.ticket).with_trigger(write.trigger),
            Err(error) => return done(Err(error)),
        };
        // Dropping the outlet tells the receiver that its pages are safe, so it must outlive the copy.
        let outlet = self.outlet.clone();
        let runtime = self.resources.runtime.clone();
        self.resources.engine.submit(job, move |copied| {
            // If the link has gone, this unmaps, which can wait on the device. The thread may be the heartbeats'.
            if let Some(outlet) = Arc::into_inner(outlet) {
                let _runtime = runtime.enter();
                crate::drop_aside(outlet);
            }
            done(
                copied.map(|copied| if copied == Copied::All { Delivery::Direct } else { Delivery::Halted }),
            );
        });
    }
}

fn stage(staged: Option<&Arc<Staged>>, write: Write, ranges: Vec<Range<u64>>, done: Done) {
    match staged {
        _ if write.trigger.is_some() => done(Err(error!(Invalid, "the link is mapped, but has no mapping"))),
        Some(staged) => staged.write(write, ranges, done),
        None => done(Err(error!(Invalid, "the link has neither a mapping nor a ring"))),
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.direct.close();
        if let Some(staged) = &self.staged {
            staged.close();
        }
        self.outlet.close();
    }
}
