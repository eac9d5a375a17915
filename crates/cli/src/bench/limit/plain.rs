//! The limits of `local` and `tcp`: `memcpy`, `cuMemcpy` and sockets, within one process.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use disagg_transceiver::{Device, Region, Result};
use memmap2::{Advice, MmapMut};

use super::{counts, median, rounds};
use crate::failed;

type Work<'a> = Box<dyn FnMut() -> Result<()> + Send + 'a>;

pub fn copies(device: Device, bytes: u64) -> Result<Vec<Duration>> {
    let (source, target) = (Region::allocate(device, bytes)?, Region::allocate(device, bytes)?);
    source.fill(1)?;
    let time = |threads: usize| {
        let part = |index: usize| {
            let [start, end] = [index, index + 1].map(|at| at as u64 * bytes / threads as u64);
            let (source, target) = (source.slice(start..end)?, target.slice(start..end)?);
            Ok(Box::new(move || target.copy_from(&source)) as Work)
        };
        median_time(bytes, (0..threads).map(part).collect::<Result<_>>()?)
    };
    counts().take_while(|&threads| threads == 1 || !device.is_gpu()).map(time).collect()
}

/// Host memory on huge pages, like the pools. A socket cannot read GPU memory, so this is its limit too.
pub fn sockets(bytes: u64) -> Result<Vec<Duration>> {
    let buffer = || {
        MmapMut::map_anon(bytes as usize)
            .inspect(|memory| _ = memory.advise(Advice::HugePage))
            .map_err(failed)
    };
    let (mut source, mut target) = (buffer()?, buffer()?);
    source.fill(1);
    let listener = TcpListener::bind("127.0.0.1:0").map_err(failed)?;
    let time = |streams: usize| {
        let (part, mut work) = (source.len().div_ceil(streams), Vec::<Work>::new());
        for (source, target) in source.chunks(part).zip(target.chunks_mut(part)) {
            let mut writer = listener.local_addr().and_then(TcpStream::connect).map_err(failed)?;
            let mut reader = writer.set_nodelay(true).and_then(|()| listener.accept()).map_err(failed)?.0;
            work.push(Box::new(move || writer.write_all(source).map_err(failed)));
            work.push(Box::new(move || reader.read_exact(target).map_err(failed)));
        }
        median_time(bytes, work)
    };
    counts().map(time).collect()
}

/// Runs the pieces of work side by side several times, each from the first start to the last end.
fn median_time(bytes: u64, work: Vec<Work>) -> Result<Duration> {
    let (rounds, barrier) = (rounds(bytes), &Barrier::new(work.len()));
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
