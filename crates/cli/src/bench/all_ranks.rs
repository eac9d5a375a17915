//! The processes of one run: the conductor first, then the context ranks, then the generation ranks.

use std::net::TcpStream;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use disagg_transceiver::{RankGroup, Result, Settings, TcpGroup};
use serde::{Deserialize, Serialize};

use super::clock::{Clock, now};
use super::group::Group;
use super::job::{PATIENCE, Part};
use super::listen_address::ListenAddress;
use super::token_listener::TokenListener;

/// The group of every rank and the conductor, with the clock that they share.
pub struct AllRanks {
    group: Group,
    size: u32,
    listen_address: ListenAddress,
    settings: Settings,
    pub clock: Clock,
}

/// A subgroup, for [`AllRanks::split`].
#[derive(PartialEq, Serialize, Deserialize)]
pub enum Team {
    Conductor,
    Context,
    Generation,
    Survivors,
    Victim,
}

impl AllRanks {
    pub fn new(group: TcpGroup, listen_address: ListenAddress, settings: Settings) -> Result<Self> {
        let size = group.size();
        let mut group = Group::new(group, PATIENCE);
        Ok(Self {
            clock: Clock::connect(&mut group, &listen_address)?,
            group,
            size,
            listen_address,
            settings,
        })
    }

    /// Waits for everyone, and gives a moment, on this process's clock, by which all will have woken.
    pub fn agree_on_start(&mut self) -> Result<Duration> {
        let round_trip = self.clock.adjust(&mut self.group)?;
        let lead = Duration::from_micros(500 + 100 * u64::from(self.size)) + round_trip;
        let last = self.group.gather(&self.clock.to_shared(now()))?.into_iter().max().unwrap_or_default();
        Ok(self.clock.to_own(last + lead))
    }

    /// A new group of those who name the same `team`, in their order here.
    pub fn split(&mut self, team: Team) -> Result<TcpGroup> {
        let teams = self.gather(&team)?;
        let members = Vec::from_iter((0..teams.len()).filter(|&other| teams[other] == team));
        let rank = members.partition_point(|&other| other < self.rank());
        let size = members.len() as u32;
        let listening = if rank == 0 { Some(self.listen_address.listen()?) } else { None };
        let (listener, endpoint) = listening.unzip();
        let leader = self.gather(&endpoint)?.swap_remove(members[0]).unwrap_or_default();
        match listener {
            Some(listener) => listener.accept(size, &self.settings),
            None => TcpGroup::join(leader, rank as u32, size, &self.settings),
        }
    }

    /// Plain streams between the sender and the receiver. An onlooker gets none.
    pub fn connect(&mut self, part: Part, count: usize) -> Result<Vec<TcpStream>> {
        let mut listener =
            if part == Part::Sender { Some(TokenListener::new(&self.listen_address, count)?) } else { None };
        let key = self.share(listener.as_ref().map(|listener| listener.key.clone()))?;
        if part == Part::Onlooker {
            return Ok(Vec::new());
        }
        let stream = |_| match &mut listener {
            Some(listener) => listener.admit(),
            None => key.connect(),
        };
        (0..count).map(stream).collect()
    }
}

impl Deref for AllRanks {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

impl DerefMut for AllRanks {
    fn deref_mut(&mut self) -> &mut Group {
        &mut self.group
    }
}
