//! Which ranks a supervisor starts, on which device, and whether they fit there.

use disagg_transceiver::transport::Token;
use disagg_transceiver::{Device, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::supervisors::Supervisors;
use crate::{invalid, output};

const MAX_RANKS: u32 = 256;
/// Roughly what a rank takes besides its pools: rings, and on a GPU a CUDA context.
const HOST_RANK_BYTES: u64 = 32 << 20;
const GPU_RANK_BYTES: u64 = 640 << 20;

/// One rank's number and device.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RankPlacement {
    /// Among the context ranks and then the generation ranks.
    pub rank: u32,
    gpu: Option<u32>,
    pub shares_gpu: bool,
}

impl RankPlacement {
    pub fn device(&self) -> Device {
        self.gpu.map_or(Device::Host, Device::Cuda)
    }
}

/// The memory from which a rank's pools come. Ordinals cannot tell GPUs apart, since a launcher may show each rank
/// only its own.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct MemoryId {
    host: String,
    /// `None` for the host's own memory.
    pci_address: Option<String>,
}

/// Places the ranks that this supervisor starts. All supervisors must call it.
pub fn assign(supervisors: &mut Supervisors, job: &Job) -> Result<Vec<RankPlacement>> {
    let (ours, local_rank) = match supervisors.launch {
        Some(launch) => (launch.rank..launch.rank + 1, launch.local_rank),
        None => (0..job.ranks(), 0),
    };
    let find_memory = || {
        let gpu = if job.on_gpu { Some(local_rank % Device::gpu_count()?) } else { None };
        let device = gpu.map_or(Device::Host, Device::Cuda);
        Ok((gpu, MemoryId { host: host_id()?, pci_address: device.pci_address()? }))
    };
    let (gpu, memory) = supervisors.agree(find_memory())?;
    let device = gpu.map_or(Device::Host, Device::Cuda);
    let all = supervisors.group.gather(&(memory.clone(), ours.clone()))?;
    let sharers =
        Vec::from_iter(all.into_iter().filter(|(other, _)| *other == memory).flat_map(|(_, ranks)| ranks));
    supervisors.agree(check_fits(job, device, &sharers))?;
    Ok(ours.map(|rank| RankPlacement { rank, gpu, shares_gpu: job.on_gpu && sharers.len() > 1 }).collect())
}

/// Checks that there is one process for each rank, and that one host can run them if it must.
pub fn check_count(supervisors: &Supervisors, [context, generation]: [u32; 2]) -> Result<()> {
    let ranks = context + generation;
    match supervisors.launch {
        Some(launch) if launch.size != ranks => Err(invalid(format!(
            "{} is {}, but --ctx and --gen need {context} + {generation} = {ranks} ranks; start one process for each",
            launch.source, launch.size
        ))),
        None if ranks > MAX_RANKS => Err(invalid(format!(
            "{ranks} ranks are more than the {MAX_RANKS} processes that one host should run"
        ))),
        _ => Ok(()),
    }
}

/// An id that all processes under one running kernel share, whatever their containers. If the kernel hides its boot
/// id, each process gets a random one.
pub fn host_id() -> Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .or_else(|_| Token::random().map(|token| u128::from_ne_bytes(token.bytes()).to_string()))
}

/// Checks that the pools of all `sharers` fit on `device` together. Each rank checks its own too, but they start at
/// once and would all see the same memory free.
fn check_fits(job: &Job, device: Device, sharers: &[u32]) -> Result<()> {
    let ranks = job.shape.describe(job.pool_prompts())?.concat();
    let pools = sharers
        .iter()
        .flat_map(|&rank| ranks[rank as usize].region_bytes())
        .fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    let needed = pools
        .saturating_add(sharers.len() as u64 * if job.on_gpu { GPU_RANK_BYTES } else { HOST_RANK_BYTES });
    let free = device.free_bytes()?;
    if needed > free {
        let [needed, free] = [needed, free].map(output::size);
        let message = format!(
            "the ranks' pools need {needed}, but {device} has {free} free; lower --tokens or --concurrency"
        );
        return Err(Error::new(ErrorKind::Exhausted, message));
    }
    Ok(())
}
