//! The promises: no wrong byte, no lost page, no endless wait.

use std::ops::Range;

use disagg_core::Census;
use disagg_core::planner::{View, checksum};
use disagg_core::session::{ChecksumJob, Direction, SessionId, SessionState, Status, Write};
use disagg_core::wire::TransferId;

use super::engine::SessionRecord;
use super::network::Connection;
use super::{Label, Link, ProcessState, Rank, Session, Step, World};
use crate::oracle::{self, Row};

impl World {
    /// Runs until every request on a running rank has ended, every page is back and every node is empty.
    ///
    /// A receiver may keep its pages only while its link is not fenced and the sender is stalled or cannot be heard.
    ///
    /// # Panics
    /// If that takes longer than the deadlines can explain.
    pub fn settle(&mut self) {
        let limits = self.conditions.limits;
        let start = self.now();
        let patience = 8 * (limits.lease + limits.transfer_timeout + limits.peer_timeout);
        let mut stride = self.conditions.delay;
        let mut last_call = start;
        loop {
            let is_quiet = self.is_quiet();
            match self.unfinished() {
                None if is_quiet => return,
                Some(what) if self.now() > last_call + patience => panic!("an endless wait: {what}"),
                _ => assert!(self.now() < start + 100 * patience, "the ranks never fall quiet"),
            }
            if !is_quiet {
                last_call = self.now();
            }
            self.run_for(stride);
            self.check_census();
            stride = (2 * stride).min(limits.lease / 4);
        }
    }

    pub(super) fn read_pages(&mut self, rank: Rank, write: &Write, range: Range<u64>) -> Vec<u8> {
        let memory = &self.processes[rank.0].memory;
        let request = write.transfer.request;
        let owner = memory.owner(&write.source, range.clone()).map(|owner| &self.records[owner.0]);
        assert!(
            owner.is_some_and(|owner| owner.direction == Direction::Send && owner.request.id() == request),
            "{rank:?} read pages that request {request} does not own"
        );
        self.traffic.bytes += range.end - range.start;
        memory.gather(&write.source, range)
    }

    pub(super) fn sum_pages(
        &self,
        rank: Rank,
        ChecksumJob { pages, direction, transfer, .. }: &ChecksumJob,
    ) -> Vec<u32> {
        let memory = &self.processes[rank.0].memory;
        let owner = memory.owner(pages, 0..pages.len()).map(|owner| &self.records[owner.0]);
        assert!(
            owner
                .is_some_and(|owner| (owner.direction, owner.request.id()) == (*direction, transfer.request)),
            "{rank:?} summed pages that {transfer:?} does not own"
        );
        pages.cells().map(|(cell, row_bytes)| checksum(&memory.gather(pages, cell), row_bytes)).collect()
    }

    pub(super) fn write_pages(
        &mut self,
        rank: Rank,
        transfer: TransferId,
        view: &View,
        range: Range<u64>,
        bytes: &[u8],
    ) {
        let memory = &mut self.processes[rank.0].memory;
        let owner = memory.owner(view, range.clone()).map(|owner| &self.records[owner.0]);
        let is_granted = |SessionRecord { direction, request, busy, .. }: &SessionRecord| {
            let granted_for = (request.id(), request.params.attempt);
            *direction == Direction::Receive && !busy && granted_for == (transfer.request, transfer.attempt)
        };
        assert!(owner.is_some_and(is_granted), "{transfer:?} wrote pages of {rank:?} that it may not");
        memory.scatter(view, range, bytes);
    }

    pub(super) fn report(&mut self, rank: Rank, id: SessionId, mut status: Status) {
        if self.processes[rank.0].warmups.remove(&id) {
            return;
        }
        let session = self.processes[rank.0].sessions[&id];
        let SessionRecord { status: before, direction, request, .. } = &self.records[session.0];
        let Status { state, released, .. } = status;
        let error = status.error.as_ref().map(ToString::to_string).unwrap_or_default();
        let detail =
            format!("{direction:?} is {state:?}{} {error}", if released { " and released" } else { "" });
        self.clock.note(Label::on(rank, Step::Call("report")).about(id.request), detail);

        assert!(!before.released, "a report followed the release");
        assert!(if before.state.is_final() { state == before.state } else { state >= before.state });
        assert!(state.is_final() || !released, "pages were released before the outcome");
        assert_eq!(status.error.is_some(), state > SessionState::FullyTransferred);
        let has_arrived = matches!(state, SessionState::KvTransferred | SessionState::FullyTransferred);
        if *direction == Direction::Receive && has_arrived {
            self.check_bytes(session);
        }
        let expected = (*direction == Direction::Receive && state == SessionState::FullyTransferred)
            .then(|| request.aux());
        assert_eq!(status.received.take().map(|(_, aux)| aux), expected);
        assert!(
            !released || self.records[session.0].pages.is_none() || self.unpinned.lock().contains(&session),
            "{id:?} is released, but its pages are still pinned"
        );
        self.records[session.0].status = status;
    }

    /// Wipes the pages whose pins have dropped, and makes them the next to be used.
    pub(super) fn take_back_unpinned(&mut self) {
        for session in std::mem::take(&mut *self.unpinned.lock()) {
            let SessionRecord { rank, id, status, pages, .. } = &mut self.records[session.0];
            let may_go = id.is_none() || status.released;
            assert!(may_go, "{id:?} on {rank:?} dropped its pin without reporting the release");
            self.processes[rank.0].memory.free(pages.take().expect("pages that are released once").blocks());
        }
    }

    fn check_bytes(&self, session: Session) {
        let record = &self.records[session.0];
        let memory = &self.processes[record.rank.0].memory;
        let content = record.content();
        let content = content.expect("pages for a request that has arrived");
        for row in oracle::granted_rows(&memory.cache, &content) {
            let expected = row.content(content.id);
            let Row { buffer, head, token, region, bytes, wanted, .. } = row;
            assert!(
                !wanted || memory.images[region][bytes].iter().copied().eq(expected),
                "request {} arrived on {:?} with wrong bytes in {buffer}, head {head}, token {token}",
                content.id,
                record.rank
            );
        }
    }

    /// Checks that each node's census agrees with the engine's own records.
    fn check_census(&self) {
        for process in &self.processes {
            let census = process.node.census();
            let records = process.sessions.values().map(|session| &self.records[session.0]);
            let held = records.filter_map(|record| record.pages.as_ref()).flat_map(|pages| pages.blocks());
            assert_eq!(census.pinned_pages, held.flatten().flatten().count());
            assert_eq!(
                process.node.open_requests().count(),
                census.sending + census.receiving + census.unoffered
            );
        }
    }

    fn is_quiet(&self) -> bool {
        let mut ends = self.connections.iter().flat_map(|connection| &connection.ends);
        self.clock.has_only_timers()
            && ends.all(|end| self.state(end.rank) != ProcessState::Running || end.has_only_heartbeats())
    }

    /// Describes something that a running rank has yet to finish, if there is anything.
    fn unfinished(&self) -> Option<String> {
        for rank in self.running_ranks() {
            let process = &self.processes[rank.0];
            let may_quarantine = self.has_unfenced_sender(rank);
            for (id, session) in &process.sessions {
                let SessionRecord { direction, status, .. } = &self.records[session.0];
                let is_quarantined =
                    may_quarantine && *direction == Direction::Receive && status.state.is_final();
                if !status.released && !is_quarantined {
                    return Some(format!("{id:?} ({direction:?}) on {rank:?} is {status:?}"));
                }
            }
            if !process.warmups.is_empty() {
                return Some(format!("{rank:?} is still connecting ahead"));
            }
            let census = process.node.census();
            let is_empty = if may_quarantine {
                census.sending + census.unoffered == 0
            } else {
                census == Census::default() && process.memory.pages_in_use() == 0
            };
            if !is_empty {
                return Some(format!("{rank:?} still has pages, or {census:?}"));
            }
        }
        None
    }

    fn has_unfenced_sender(&self, rank: Rank) -> bool {
        self.connections.iter().any(
            |Connection { ends: [sender, receiver], link, fenced, severed, .. }| {
                let state = self.state(sender.rank);
                let is_silent = match link {
                    Some(Link::Mapped | Link::Armed) => state == ProcessState::Stalled,
                    Some(Link::Unfenced) => state != ProcessState::Running || *severed,
                    _ => false,
                };
                receiver.rank == rank && !fenced && is_silent
            },
        )
    }
}
