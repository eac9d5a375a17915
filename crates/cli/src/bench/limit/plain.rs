//! The limits of `local` and `tcp`: `memcpy` or `cuMemcpy` within one process, and sockets between two.

use std::io::{Read, Write};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use disagg_transceiver::{Device, Region, Result};
use memmap2::{Advice, MmapMut};

use super::{median, rounds};
use crate::bench::all_ranks::AllRanks;
use crate::bench::job::Part;
use crate::bench::token_listener::lost;
use crate::failed;

type Work<'a> = Box<dyn FnMut() -> Result<()> + Send + 'a>;

pub fn copies(device: Device, bytes: u64, counts: &[usize]) -> Result<Vec<Duration>> {
    let source = Region::allocate(device, bytes)?;
    let target = Region::allocate(device, bytes)?;
    source.fill(1)?;
    let time = |threads: usize| {
        let part = |index: usize| {
            let [start, end] = [index, index + 1].map(|at| at as u64 * bytes / threads as u64);
            let source = source.slice(start..end)?.ready();
            let target = target.slice(start..end)?.ready();
            Ok(Box::new(move || target.copy_from(&source)) as Work)
        };
        median_time(bytes, (0..threads).map(part).collect::<Result<_>>()?)
    };
    counts.iter().copied().take_while(|&threads| threads == 1 || !device.is_gpu()).map(time).collect()
}

/// Times plain sockets on host memory with huge pages, like the pools'. A socket cannot read GPU memory, so this is
/// also the limit of `tcp` between GPUs.
///
/// The receiver asks for each round with one byte, so it can time the round on its own clock. The other processes
/// return no times.
pub fn sockets(all_ranks: &mut AllRanks, part: Part, bytes: u64, counts: &[usize]) -> Result<Vec<Duration>> {
    let len = if part == Part::Onlooker { 0 } else { bytes as usize };
    let mut buffer = MmapMut::map_anon(len).map_err(failed)?;
    let _ = buffer.advise(Advice::HugePage);
    buffer.fill(1);
    let mut times = Vec::new();
    for &count in counts {
        let streams = all_ranks.connect(part, count)?;
        let pieces = buffer.chunks_mut((bytes as usize).div_ceil(count));
        let work = streams.into_iter().zip(pieces).map(|(mut stream, piece)| -> Work {
            Box::new(move || {
                let moved = match part {
                    Part::Sender => stream.read_exact(&mut [0]).and_then(|()| stream.write_all(piece)),
                    _ => stream.write_all(&[0]).and_then(|()| stream.read_exact(piece)),
                };
                moved.map_err(lost)
            })
        });
        match part {
            Part::Sender => _ = median_time(bytes, work.collect())?,
            Part::Receiver => times.push(median_time(bytes, work.collect())?),
            Part::Onlooker => {}
        }
    }
    Ok(times)
}

/// Runs the pieces of work side by side several times, each from the first start to the last end.
fn median_time(bytes: u64, work: Vec<Work>) -> Result<Duration> {
    let rounds = rounds(bytes);
    let barrier = &Barrier::new(work.len());
    let threads: Vec<Vec<_>> = std::thread::scope(|scope| {
        let repeat = |mut work: Work| {
            let round = |_| {
                barrier.wait();
                let start = Instant::now();
                work().map(|()| start..Instant::now())
            };
            // Every round is run even after an error, since the others wait at the barrier.
            (0..rounds).map(round).collect::<Vec<_>>().into_iter().collect::<Result<_>>()
        };
        let threads: Vec<_> = work.into_iter().map(|work| scope.spawn(move || repeat(work))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| failed("a thread panicked"))?)
            .collect::<Result<_>>()
    })?;
    let span = |round: usize| {
        let spans = || threads.iter().map(|rounds| &rounds[round]);
        Some(spans().map(|span| span.end).max()? - spans().map(|span| span.start).min()?)
    };
    Ok(median((0..rounds).filter_map(span).collect()))
}
