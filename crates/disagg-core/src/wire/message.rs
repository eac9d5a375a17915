//! The messages of an open connection.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cache::{BlockList, Blocks, Description, check_block_count};
use crate::planner::{Area, Wanted};
use crate::request::{Aux, Nonce, RequestId, RequestKey, check_tag};
use crate::session::Serial;
use crate::{Error, Result, ensure};

/// One try, by one generation rank, at receiving one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransferId {
    /// The request.
    pub request: RequestId,
    /// The try, as all ranks of the instance count it.
    pub attempt: u32,
    /// The receiving session. It is never reused, so a stale message matches nothing, even if request ids are reused.
    pub serial: Serial,
    /// The nonce in the receiver's parameters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonce: Option<Nonce>,
    /// Whether those parameters are [for several receivers](crate::request::RequestParams::for_receivers).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

impl TransferId {
    pub(crate) fn key(self) -> RequestKey {
        RequestKey::new(self.request, self.nonce)
    }
}

/// Any frame after the handshake.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// For a sending session.
    ToSender(TransferId, ToSender),
    /// For a receiving session.
    ToReceiver(TransferId, ToReceiver),
    /// A staging slot has been filled, or its bytes are about to be sent.
    Chunk(Chunk),
    /// That slot is free again.
    Credit(u32),
    /// Whether the receiver wants compressed chunks from now on. Until it says so, it does not.
    WantsCompression(bool),
    /// Something that one end of the link tells the other.
    Relay(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The link has failed, though this connection works. The receiver says so to ask for the sender's, after which the
    /// sender says nothing more of any request.
    Broken(Error),
    /// The receiver's last frame after that. It will claim its open requests again, on a new connection.
    Relinking,
    /// The last frame: why the connection closes. It proves nothing about writes in flight.
    Closing(Error),
    /// The rank is alive, which renews the leases of all its requests.
    Heartbeat,
}

/// From a generation rank to a context rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToSender {
    /// Keep the request for me. Sent again with the grant, if the first had none.
    Claim(Claim),
    /// All of your bytes are here, but the request still waits for others.
    Landed,
    /// The request is complete on this rank.
    Received,
    /// Forget the claim: the request is in another attention-DP group, or you have said that it failed.
    Withdraw,
    /// The request failed or was cancelled here. Stop, and answer [`ToReceiver::Quiet`].
    Abandon(Error),
}

/// The body of [`ToSender::Claim`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The request's tag, which must be the sender's.
    pub tag: Option<String>,
    /// The hash of its prompt, which must be the sender's too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_hash: Option<String>,
    /// Whether prefill may not have begun.
    pub generation_first: bool,
    /// Whether the receiver waits for [`ToReceiver::Offered`] to learn which group has the request.
    pub probe: bool,
    /// The request's priority. With 0 the sender's own counts.
    #[serde(default)]
    pub priority: i32,
    /// The receiver's transfer deadline. The sender enforces the shorter of the two.
    pub timeout_ms: u64,
    /// The pages, once there are some.
    pub grant: Option<Granted>,
    /// What came over earlier links, if the transfer's link has broken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<Box<Resumed>>,
}

/// How far a transfer had come when its link broke.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resumed {
    /// Whether anything has come from the sender. If so, only the offer that it came from may send the rest.
    pub has_begun: bool,
    /// Whether the grant is held back until the broken link is fenced. The sender's deadline bounds that wait.
    pub awaits_fence: bool,
    /// The slices that are whole.
    pub covered: Vec<Area>,
    /// The slices whose first bytes have come. It is empty unless the new link only stages.
    pub partial: Vec<PartialSlice>,
}

/// A slice of which the receiver has the start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartialSlice {
    /// The slice.
    pub area: Area,
    /// How much of its packed order is in the pages.
    pub bytes: u64,
}

impl Resumed {
    /// The most areas of each kind. A receiver's account of a request has no more.
    pub(crate) const MAX_AREAS: usize = 4096;
}

impl Claim {
    /// Checks it against the limits, and against the cache of the `receiver` that sent it.
    pub(crate) fn check(&self, receiver: &Description) -> Result<()> {
        check_tag(self.tag.as_deref())?;
        check_tag(self.prompt_hash.as_deref())?;
        if let Some(resumed) = &self.resumed {
            let areas = resumed.covered.len().max(resumed.partial.len());
            ensure!(areas <= Resumed::MAX_AREAS, Invalid, "it resumes after {areas} areas");
        }
        let Some(grant) = &self.grant else { return Ok(()) };
        ensure!(grant.whole_groups.len() <= grant.blocks.len(), Invalid, "it names more groups than it has");
        grant.wanted.check()?;
        grant.blocks.check(receiver.table())
    }
}

/// A grant, on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Granted {
    /// The tokens to send.
    pub wanted: Wanted,
    /// The receiver's block ids, by its layer groups.
    #[serde(with = "packed_ids")]
    pub blocks: Blocks,
    /// The layer groups of which the receiver wants every block, although context parallelism gives it only some.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub whole_groups: Vec<usize>,
}

/// Each list as little-endian 32-bit ids, all ones for a hole: one value to parse instead of thousands.
mod packed_ids {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};
    use serde_bytes::ByteBuf;

    use super::*;

    const HOLE: u32 = u32::MAX;

    pub fn serialize<S: Serializer>(lists: &[BlockList], serializer: S) -> Result<S::Ok, S::Error> {
        let pack = |list: &BlockList| {
            list.iter().map(|id| id.unwrap_or(HOLE).to_le_bytes()).collect::<Vec<_>>().into_flattened()
        };
        serializer.collect_seq(lists.iter().map(pack).map(ByteBuf::from))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Blocks, D::Error> {
        let unpack = |bytes: &ByteBuf| match bytes.as_chunks() {
            (ids, []) => {
                Ok(ids.iter().map(|id| Some(u32::from_le_bytes(*id)).filter(|&id| id != HOLE)).collect())
            }
            _ => Err(D::Error::custom("a block list is not whole ids")),
        };
        let lists = Vec::<ByteBuf>::deserialize(deserializer)?;
        check_block_count(lists.iter().map(|bytes| bytes.len() / 4).sum()).map_err(D::Error::custom)?;
        lists.iter().map(unpack).collect()
    }
}

/// From a context rank to a generation rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToReceiver {
    /// This group has the request, which was offered under this attempt.
    Offered(u32),
    /// Answers a probe that has only an id: the highest attempt under which this group has ever offered that.
    History(Option<u32>),
    /// My bytes of this area are in your pages, and visible; or I have none there.
    Written(Area),
    /// The [checksums](crate::planner::checksum) of this area's cells, as little-endian 32-bit words.
    Checksums(Area, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The aux.
    Aux(Aux),
    /// The request failed or was cancelled here. Writes may still be in flight.
    Failed(Error),
    /// After a failure: nothing of mine can reach your pages any more.
    Quiet,
}

/// Says what a staging slot holds: part of one slice, in packed order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// Whose it is.
    pub transfer: TransferId,
    /// The slice.
    pub area: Area,
    /// Where it starts in the slice's packed order.
    pub offset: u64,
    /// Its size.
    pub len: u64,
    /// The slot of the receiver's ring.
    pub slot: u32,
    /// How much of the slice comes in no chunk, since it was written into the pages before the first one left.
    pub direct_bytes: u64,
    /// Whether it crosses in its [compressed](super::compression) form. `len` is its size before that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_compressed: bool,
    /// For how many microseconds the sender's cap on its rate has held it back. To the receiver, that is the link's time.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub held_back_us: u32,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Chunk {
    /// `range` of a slice, which is neither compressed nor held back, and none of which was written directly.
    pub fn new(transfer: TransferId, area: Area, range: Range<u64>, slot: u32) -> Self {
        let len = range.end - range.start;
        Self {
            transfer,
            area,
            offset: range.start,
            len,
            slot,
            direct_bytes: 0,
            is_compressed: false,
            held_back_us: 0,
        }
    }

    /// How many of its bytes cross the link.
    pub fn wire_len(&self) -> u64 {
        if self.is_compressed { super::compression::compressed_len(self.len) } else { self.len }
    }
}
