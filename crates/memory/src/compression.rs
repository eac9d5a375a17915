//! Gathers and scatters chunks that cross a link [compressed](disagg_core::wire::compression).
//!
//! A GPU converts a chunk in the same batch as its gather or scatter, so that only the compressed bytes cross the bus.
//! It may refuse, and then the host converts the chunk within its slot, as it does for a cache of its own. The GPU
//! refuses where DMA alone could move the chunk and a kernel would wait for the model's, and for a chunk that does not
//! convert, which the host then finds too.

use disagg_core::wire::compression::GROUP_BYTES;
use disagg_core::{Result, error};

use crate::{Copied, CopyEngine, CopyJob, End, Region, host};

/// What a gather that tries to compress has left in its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gathered {
    /// The compressed form, at the slot's start.
    Compressed,
    /// What a plain gather would have, since the chunk's values do not fit or it was halted.
    Plain(Copied),
}

impl CopyEngine {
    /// Like [`copy_chunk`](Self::copy_chunk) into a slot on the host, but compresses the chunk if it fits.
    ///
    /// # Errors
    /// If the job has no such slot, or the device fails.
    pub async fn gather_compressed(&self, job: CopyJob) -> Result<Gathered> {
        let slot = slot_of(&job.to, &job)?;
        match self.try_on_gpu(&job, &slot).await? {
            Some(Copied::All) => return Ok(Gathered::Compressed),
            Some(Copied::Halted) => return Ok(Gathered::Plain(Copied::Halted)),
            None => {}
        }
        let copied = self.copy_chunk(job).await?;
        let is_compressed = copied == Copied::All && host::compression::compress(&slot)?;
        Ok(if is_compressed { Gathered::Compressed } else { Gathered::Plain(copied) })
    }

    /// Like [`copy_chunk`](Self::copy_chunk) from a slot on the host, which starts with the chunk's compressed form.
    ///
    /// # Errors
    /// If the job has no such slot, the bytes are not a compressed chunk, or the device fails.
    pub async fn scatter_compressed(&self, job: CopyJob) -> Result<Copied> {
        let slot = slot_of(&job.from, &job)?;
        if let Some(copied) = self.try_on_gpu(&job, &slot).await? {
            return Ok(copied);
        }
        host::compression::expand(&slot)?;
        self.copy_chunk(job).await
    }

    /// `None` if there is no GPU, or it refuses.
    async fn try_on_gpu(&self, job: &CopyJob, slot: &Region) -> Result<Option<Copied>> {
        if !self.device().is_gpu() || slot.len() < GROUP_BYTES as u64 {
            return Ok(None);
        }
        // The compressed form never reaches the slot's last byte, and both the host and the GPU can write there.
        let refusal = slot.slice(slot.len() - 1..slot.len())?;
        refusal.fill(0)?;
        let copied = self.copy_chunk(CopyJob { refusal: Some(refusal.clone()), ..job.clone() }).await?;
        let mut is_refused = [0];
        refusal.read(0, &mut is_refused)?;
        Ok((is_refused == [0]).then_some(copied))
    }
}

fn slot_of(end: &End, job: &CopyJob) -> Result<Region> {
    match end {
        End::Packed(slot) if !slot.device().is_gpu() => slot.slice(0..job.bytes()),
        _ => Err(error!(Invalid, "a compressed chunk needs a slot on the host")),
    }
}
