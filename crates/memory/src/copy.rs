//! A checked copy, and the engine that runs it on the host or on a GPU.

use std::ops::Range;
use std::sync::Arc;

use disagg_core::planner::{Side, View};
use disagg_core::schedule::Ticket;
use disagg_core::session::Trigger;
use disagg_core::{Halt, Result, ensure, error};

use crate::{Device, Poller, Region, cuda, host};

/// Indexes whatever a job has one of for each end.
pub(crate) const FROM: usize = 0;
pub(crate) const TO: usize = 1;

/// One end of a copy.
#[derive(Clone, Debug)]
pub enum End {
    /// Pages: a rank's regions, and a view of them.
    Pages(Arc<[Region]>, Arc<View>),
    /// A buffer that holds the copied range in packed order, from its start.
    Packed(Region),
}

impl End {
    /// The end as the planner walks it.
    pub fn side(&self) -> Side<'_> {
        match self {
            Self::Pages(_, view) => Side::Pages(view),
            Self::Packed(_) => Side::Packed,
        }
    }

    /// The regions that its addresses count from.
    pub fn regions(&self) -> &[Region] {
        match self {
            Self::Pages(regions, _) => regions,
            Self::Packed(region) => std::slice::from_ref(region),
        }
    }

    /// Checks that `range` of the packed order lies inside the end's regions.
    ///
    /// # Errors
    /// If it does not.
    pub fn check(&self, range: &Range<u64>) -> Result<()> {
        let inside = match self {
            Self::Packed(region) => range.end.checked_sub(range.start).is_some_and(|len| len <= region.len()),
            Self::Pages(regions, view) => {
                let fits =
                    view.reach().iter().zip(regions.iter()).all(|(reach, region)| *reach <= region.len());
                fits && view.reach().len() <= regions.len()
                    && range.start <= range.end
                    && range.end <= view.len()
            }
        };
        ensure!(inside, Invalid, "a copy reaches outside its memory");
        Ok(())
    }
}

/// A range of a slice's packed order, to be copied between two ends. It keeps their memory alive.
#[derive(Clone, Debug)]
pub struct CopyJob {
    pub(crate) from: End,
    pub(crate) to: End,
    pub(crate) range: Range<u64>,
    pub(crate) halt: Halt,
    pub(crate) ticket: Ticket,
    pub(crate) trigger: Option<Trigger>,
    /// If there is one, a GPU is asked to [convert](crate::compression) the chunk, and sets this byte if it has not.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) refusal: Option<Region>,
}

impl CopyJob {
    /// A copy that stops early, where it can, once `halt` is set.
    ///
    /// # Errors
    /// If it would reach outside a region, or the ends do not belong together.
    pub fn new(from: End, to: End, range: Range<u64>, halt: Halt) -> Result<Self> {
        from.check(&range)?;
        to.check(&range)?;
        let pair = match (from.side(), to.side()) {
            (Side::Pages(from), Side::Pages(to)) => from.pairs_with(to),
            (Side::Packed, Side::Packed) => false,
            _ => true,
        };
        ensure!(pair, Invalid, "the ends of a copy differ in shape");
        Ok(Self { from, to, range, halt, ticket: Ticket::numbered(0), trigger: None, refusal: None })
    }

    /// How many bytes it moves.
    pub(crate) fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Says whose it is, and how urgent. Jobs without a ticket go in order, as those of one transfer.
    #[must_use]
    pub fn with_ticket(self, ticket: Ticket) -> Self {
        Self { ticket, ..self }
    }

    /// Holds it back until `trigger`, if there is one, has fired. Only a GPU's engine takes such a job.
    #[must_use]
    pub fn with_trigger(self, trigger: Option<Trigger>) -> Self {
        Self { trigger, ..self }
    }

    /// Whether some of its runs may be as short as one element.
    pub(crate) fn has_rows_in_parts(&self) -> bool {
        [&self.from, &self.to].into_iter().any(|end| match end {
            End::Pages(_, view) => view.bands().iter().any(|band| band.unit_bytes < band.row_bytes),
            End::Packed(_) => false,
        })
    }

    /// Which end is packed, if one is.
    pub(crate) fn packed_end(&self) -> Option<usize> {
        [&self.from, &self.to].iter().position(|end| matches!(end, End::Packed(_)))
    }

    /// The same, if that end is in host memory.
    #[cfg(feature = "cuda")]
    pub(crate) fn packed_on_host(&self) -> Option<usize> {
        [&self.from, &self.to]
            .iter()
            .position(|end| matches!(end, End::Packed(region) if !region.device().is_gpu()))
    }

    /// The start of each region of both ends, as `device` addresses them.
    pub(crate) fn bases(&self, device: Device) -> Result<[Vec<u64>; 2]> {
        let bases =
            |end: &End| end.regions().iter().map(|region| region.address_from(device)).collect::<Result<_>>();
        Ok([bases(&self.from)?, bases(&self.to)?])
    }
}

/// How a copy ended. Either way it touches no memory any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    /// Every byte is in place, and visible to other processes and streams.
    All,
    /// It was halted first.
    Halted,
}

/// How much of the machine a [`CopyEngine`] may use.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Copy threads on the host. By default one per core, up to 8.
    pub threads: Option<usize>,
    /// The most SMs that copies occupy on a GPU. By default there is no cap.
    pub max_sms: Option<u32>,
}

/// Runs copies on one device. Dropping it lets those already submitted finish.
pub struct CopyEngine {
    device: Device,
    copier: Copier,
    /// The poller, if it is the engine's alone.
    own_poller: Option<Poller>,
}

enum Copier {
    Host(host::HostCopier),
    Cuda(cuda::GpuCopier, cuda::Checksummer),
}

impl CopyEngine {
    /// Starts the threads and, on a GPU, loads the kernel and reserves its memory.
    ///
    /// # Errors
    /// If the device is not there.
    pub fn new(device: Device, options: EngineOptions) -> Result<Self> {
        let poller = Poller::start()?;
        let mut engine = Self::polled_by(&poller, device, options).inspect_err(|_| poller.close())?;
        engine.own_poller = Some(poller);
        Ok(engine)
    }

    /// Like [`new`](Self::new), but a rank's `poller` launches the GPU's copies and sees their ends.
    ///
    /// # Errors
    /// If the device is not there.
    pub fn polled_by(poller: &Poller, device: Device, options: EngineOptions) -> Result<Self> {
        let copier = match device {
            Device::Host => Copier::Host(host::HostCopier::new(options.threads)?),
            Device::Cuda(ordinal) => Copier::Cuda(
                cuda::GpuCopier::new(ordinal, options.max_sms, poller)?,
                cuda::Checksummer::new(ordinal)?,
            ),
        };
        Ok(Self { device, copier, own_poller: None })
    }

    /// Its device. Every region of a job must be [reachable](Region::reachable_from) from it.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Starts a copy whose bytes nobody will read soon. `done` may be called before this returns.
    pub fn submit(&self, job: CopyJob, done: impl FnOnce(Result<Copied>) + Send + 'static) {
        match &self.copier {
            Copier::Host(_) if job.trigger.is_some() => done(Err(error!(Invalid, "only a GPU arms a copy"))),
            Copier::Host(copier) => copier.submit(job, Box::new(done)),
            Copier::Cuda(copier, _) => copier.submit(job, Box::new(done)),
        }
    }

    /// On the poller's thread, launches the GPU's copies now rather than in the next turn. Elsewhere it does nothing.
    /// Copies that have ended may report meanwhile.
    pub fn launch_early(&self) {
        if let Copier::Cuda(copier, _) = &self.copier {
            copier.launch_early();
        }
    }

    /// Says that a copy will soon be submitted. A launch after a pause takes 29 µs where the next takes 4, so the poller
    /// makes an empty one now.
    pub fn warm_up(&self) {
        if let Copier::Cuda(copier, _) = &self.copier {
            copier.warm_up();
        }
    }

    /// Has its threads end once the copies under way have, as dropping it does. Submit none afterwards.
    pub fn close(&self) {
        if let Copier::Host(copier) = &self.copier {
            copier.close();
        }
        if let Some(poller) = &self.own_poller {
            poller.close();
        }
    }

    /// The [checksum](disagg_core::planner::checksum) of each cell of `view`, computed where the memory is. It
    /// blocks, and after a halt gives only some.
    ///
    /// # Errors
    /// If the view reaches outside the regions, or the device fails.
    pub fn checksums(&self, regions: &Arc<[Region]>, view: &Arc<View>, halt: &Halt) -> Result<Vec<u32>> {
        End::Pages(regions.clone(), view.clone()).check(&(0..view.len()))?;
        match &self.copier {
            Copier::Host(_) => host::checksums(regions, view, halt),
            // SAFETY: that was just checked.
            Copier::Cuda(_, checksummer) => unsafe { checksummer.run(regions, view, halt) },
        }
    }

    /// Copies one staging chunk. On the host that happens on the calling thread, whose cache then holds it.
    /// If the future is dropped, the copy goes on.
    ///
    /// # Errors
    /// If a region is out of the device's reach, or the device fails.
    pub async fn copy_chunk(&self, job: CopyJob) -> Result<Copied> {
        if let Copier::Host(_) = self.copier {
            return host::copy_here(&job);
        }
        let (sender, receiver) = futures_channel::oneshot::channel();
        self.submit(job, move |result| drop(sender.send(result)));
        receiver.await.map_err(|_| error!(Device, "the copy engine has stopped"))?
    }
}

impl Drop for CopyEngine {
    fn drop(&mut self) {
        self.close();
    }
}
