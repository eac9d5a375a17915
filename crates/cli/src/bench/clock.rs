//! Puts all processes on the conductor's clock.
//!
//! Processes on one host read the same clock. For each clock but the conductor's, one process, its *keeper*, asks
//! the conductor the time, and assumes that the quickest answer was given halfway through its round trip. All who
//! read that clock use the keeper's offset, so there is no error between them.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use disagg_transceiver::Result;
use serde::{Deserialize, Serialize};

use super::group::Group;
use super::listen_address::ListenAddress;
use super::rank_placement::host_id;
use super::token_listener::{TokenListener, lost};

const QUESTIONS: usize = 16;

pub struct Clock {
    /// The first process that reads the same clock; `None` if all do.
    keeper: Option<usize>,
    /// A keeper's stream to the conductor.
    stream: Option<TcpStream>,
    offset_ns: i64,
    /// The most by which any offset so far may have been wrong; `None` if all read one clock.
    pub error: Option<Duration>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Estimate {
    offset_ns: i64,
    round_trip: Duration,
}

impl Clock {
    pub fn connect(group: &mut Group, listen_address: &ListenAddress) -> Result<Self> {
        let ids = group.gather(&(host_id()?, std::fs::read_link("/proc/self/ns/time").ok()))?;
        let keeper_of = |process: usize| ids.iter().take_while(|id| **id != ids[process]).count();
        let keepers = Vec::from_iter((1..ids.len()).filter(|&process| keeper_of(process) == process));
        if keepers.is_empty() {
            return Ok(Self { keeper: None, stream: None, offset_ns: 0, error: None });
        }
        let listener =
            if group.rank() == 0 { Some(TokenListener::new(listen_address, keepers.len())?) } else { None };
        let key = group.share(listener.as_ref().map(|listener| listener.key.clone()))?;
        if let Some(mut listener) = listener {
            for _ in &keepers {
                let stream = listener.admit()?;
                std::thread::spawn(move || answer(stream));
            }
        }
        let stream = if keepers.contains(&group.rank()) { Some(key.connect()?) } else { None };
        Ok(Self { keeper: Some(keeper_of(group.rank())), stream, offset_ns: 0, error: None })
    }

    /// Estimates the offsets afresh, since clocks drift, and gives the longest round trip. All must call it.
    pub fn adjust(&mut self, group: &mut Group) -> Result<Duration> {
        let Some(keeper) = self.keeper else { return Ok(Duration::ZERO) };
        // A busy host answers late, so wait until every process is idle.
        group.barrier()?;
        let ours = self.stream.as_mut().map(estimate).transpose().map_err(lost)?;
        let estimates = group.gather(&ours.unwrap_or_default())?;
        let round_trip = estimates.iter().map(|estimate| estimate.round_trip).max().unwrap_or_default();
        self.offset_ns = estimates[keeper].offset_ns;
        self.error = self.error.max(Some(round_trip / 2));
        Ok(round_trip)
    }

    pub fn to_shared(&self, own: Duration) -> Duration {
        shift(own, self.offset_ns)
    }

    pub fn to_own(&self, shared: Duration) -> Duration {
        shift(shared, -self.offset_ns)
    }
}

fn shift(moment: Duration, nanoseconds: i64) -> Duration {
    Duration::from_nanos((moment.as_nanos() as u64).saturating_add_signed(nanoseconds))
}

fn answer(mut stream: TcpStream) -> io::Result<()> {
    loop {
        stream.read_exact(&mut [0])?;
        tell(&mut stream, now())?;
    }
}

fn estimate(stream: &mut TcpStream) -> io::Result<Estimate> {
    let mut best = Estimate { offset_ns: 0, round_trip: Duration::MAX };
    for _ in 0..QUESTIONS {
        let start = now();
        let theirs = ask(stream)?;
        let round_trip = now() - start;
        if round_trip < best.round_trip {
            let offset_ns = theirs.as_nanos() as i64 - (start + round_trip / 2).as_nanos() as i64;
            best = Estimate { offset_ns, round_trip };
        }
    }
    Ok(best)
}

/// Sends a byte, and waits for the other end to [`tell`] a moment.
pub fn ask(stream: &mut TcpStream) -> io::Result<Duration> {
    let mut moment = [0; 8];
    stream.write_all(&[0])?;
    stream.read_exact(&mut moment)?;
    Ok(Duration::from_nanos(u64::from_be_bytes(moment)))
}

pub fn tell(stream: &mut TcpStream, moment: Duration) -> io::Result<()> {
    stream.write_all(&(moment.as_nanos() as u64).to_be_bytes())
}

/// On this process's own clock.
pub fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Spins for the last stretch, since a sleep overshoots by more than a short request takes.
pub fn wait_until(moment: Duration) {
    std::thread::sleep(moment.saturating_sub(now() + Duration::from_micros(200)));
    while now() < moment {
        std::thread::yield_now();
    }
}
