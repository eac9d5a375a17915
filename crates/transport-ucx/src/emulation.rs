//! Cuts puts over shared memory into batches whose answers always fit the sender's queue.
//!
//! In peer-error mode UCX only emulates those puts, and the receiver answers each fragment. An answer that finds the
//! sender's queue full waits in the receiver's worker. If that is then destroyed, UCX frees the answer by a field that it
//! has never set, which can corrupt the heap (`ucp_rma_sw_send_cmpl`, up to 1.22). So no answer may ever have to wait.

use std::collections::VecDeque;

use crate::memory::{Operation, Place};

/// The messages that a worker's queue holds.
pub const QUEUE_LEN: usize = 32;
/// The most that one of them carries.
pub const SEGMENT_BYTES: u64 = 60 << 10;
/// One is answered while the next is sent.
pub const BATCHES_UNDER_WAY: usize = 2;
/// UCX frees a queue's places half of them at a time, so only the other half is sure to be free. It needs a few itself.
const PUTS_IN_A_BATCH: usize = (QUEUE_LEN / 2 - 2) / BATCHES_UNDER_WAY;
/// It leaves room for UCX's header, so that each put is one fragment.
const PUT_BYTES: u64 = SEGMENT_BYTES - (1 << 10);

/// Takes the next batch from `puts`.
pub fn take_batch(puts: &mut VecDeque<Operation>) -> VecDeque<Operation> {
    let mut batch = VecDeque::new();
    while batch.len() < PUTS_IN_A_BATCH
        && let Some(put) = puts.front_mut()
    {
        let len = put.len.min(PUT_BYTES);
        let ours = Place::new(&put.ours.memory, put.ours.offset);
        let theirs = Place::new(&put.theirs.memory, put.theirs.offset);
        batch.push_back(Operation { ours, theirs, len });
        put.advance(len);
        puts.pop_front_if(|put| put.len == 0);
    }
    batch
}
