//! The link's limit: a request's bytes as one contiguous buffer, by the link's plainest call, at the best
//! thread or stream count.

mod library;
mod plain;

use std::time::Duration;

use disagg_transceiver::{Device, LinkInfo, Path, Result};

use super::job::{Job, World};

/// A request that moves nothing still needs something to be compared with.
const LEAST_BYTES: u64 = 4096;
const MAX_THREADS: usize = 16;

/// What a process does for the measurement.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Sender,
    Receiver,
    Onlooker,
}

/// In 10^9 bytes a second. Every process calls it, and the conductor names the link.
pub fn measure(world: &mut World, job: &Job, part: Part, link: Option<LinkInfo>) -> Result<f64> {
    let (link, bytes) = (world.share(link)?, job.shape.bytes()?.max(LEAST_BYTES));
    // A link that cannot read GPU memory has the limit that it has on the host.
    let device = if link.path == Path::HostStaged { Device::Host } else { job.device() };
    let times = match (link.transport.as_str(), part) {
        ("local", Part::Sender) => plain::copies(job.device(), bytes)?,
        ("tcp", Part::Sender) => plain::sockets(bytes)?,
        ("local" | "tcp", _) => Vec::new(),
        (name, _) => library::transfers(world, part, &*job.links.transport(name)?, device, bytes)?,
    };
    let best = world.share(times.into_iter().min())?;
    Ok(bytes as f64 / best.as_secs_f64() / 1e9)
}

/// The thread or stream counts to try.
fn counts() -> impl Iterator<Item = usize> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    std::iter::successors(Some(1), |count| Some(count * 2)).take_while(move |&count| count <= cores)
}

fn rounds(bytes: u64) -> usize {
    ((1 << 30) / bytes).clamp(4, 50) as usize
}

/// The first round warms up, and does not count.
fn median(mut times: Vec<Duration>) -> Duration {
    times[1..].sort_unstable();
    times[times.len().div_ceil(2)]
}
