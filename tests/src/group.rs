//! A rank group such as an engine would supply.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use disagg_core::error;
use disagg_transceiver::{RankGroup, Result};

/// Ranks in one process, with a channel from each to each.
pub struct ChannelGroup {
    rank: u32,
    outgoing: Vec<Sender<Vec<u8>>>,
    incoming: Vec<Receiver<Vec<u8>>>,
}

impl ChannelGroup {
    /// All ranks of a group.
    pub fn mesh(size: usize) -> Vec<Self> {
        let unconnected = |rank| Self { rank, outgoing: Vec::new(), incoming: Vec::new() };
        let mut ranks: Vec<_> = (0..size as u32).map(unconnected).collect();
        for from in 0..size {
            for to in 0..size {
                let (sender, receiver) = channel();
                ranks[from].outgoing.push(sender);
                ranks[to].incoming.push(receiver);
            }
        }
        ranks
    }
}

impl RankGroup for ChannelGroup {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.incoming.len() as u32
    }

    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        for rank in &self.outgoing {
            let _ = rank.send(value.into());
        }
        let receive = |(rank, channel): (usize, &Receiver<_>)| {
            let value = channel.recv_timeout(timeout.min(crate::PATIENCE));
            value.map_err(|cause| error!(PeerLost, "the engine's rank {rank}: {cause}"))
        };
        self.incoming.iter().enumerate().map(receive).collect()
    }
}
