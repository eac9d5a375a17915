//! The link's limit: a request's bytes as one contiguous buffer, by the link's plainest call, at the best
//! thread or stream count.

mod library;
mod plain;

use std::time::Duration;

use disagg_transceiver::{Device, LinkInfo, Path, Result};

use super::all_ranks::AllRanks;
use super::job::{Job, Part};

/// A request that moves nothing still needs something to be compared with.
const LEAST_BYTES: u64 = 4096;
/// The thread or stream counts to try, as far as there are cores.
const COUNTS: [usize; 5] = [1, 2, 4, 8, 16];

/// In 10^9 bytes a second. Every process calls it, and the conductor names the link.
pub fn measure(
    all_ranks: &mut AllRanks,
    job: &Job,
    part: Part,
    device: Device,
    link: Option<LinkInfo>,
) -> Result<f64> {
    let link = all_ranks.share(link)?;
    let bytes = job.shape.bytes()?.max(LEAST_BYTES);
    // The two ends may have unlike hosts, and must try the same counts.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = all_ranks.collect((part != Part::Onlooker).then_some(cores))?.into_iter().max().unwrap_or(1);
    let counts = Vec::from_iter(COUNTS.into_iter().filter(|&count| count <= cores));
    let times = match (link.transport.as_str(), part) {
        ("local", Part::Sender) => plain::copies(device, bytes, &counts)?,
        ("local", _) => Vec::new(),
        ("tcp", _) => plain::sockets(all_ranks, part, bytes, &counts)?,
        (name, _) => {
            // A link that cannot read GPU memory has the limit that it has on the host.
            let device = if link.path == Path::HostStaged { Device::Host } else { device };
            library::transfers(all_ranks, part, &*job.links.transport(name)?, device, bytes, &counts)?
        }
    };
    let best = all_ranks.share(times.into_iter().min())?;
    Ok(bytes as f64 / best.as_secs_f64() / 1e9)
}

fn rounds(bytes: u64) -> usize {
    ((1 << 30) / bytes).clamp(4, 50) as usize
}

/// The first round warms up, and does not count.
fn median(mut times: Vec<Duration>) -> Duration {
    times[1..].sort_unstable();
    times[times.len().div_ceil(2)]
}
