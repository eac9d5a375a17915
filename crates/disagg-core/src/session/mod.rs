//! The state machines of one request on one rank.
//!
//! Messages, completions and the time go in; [`Action`]s and the next deadline come out. The node gives a session one
//! input and then calls its `settle`, which does all that has become possible. Each peer of a session is a *leg*.
//!
//! # Why a page is never released early
//!
//! A session has an *outcome*, which is reported at once, and a *release*, which may come much later. It owns a pin on
//! its pages until the release. Neither a timer nor a closed socket releases a page that can still be reached.
//!
//! **On the receiver**, each leg knows whether its sender may write the pages by itself:
//!
//! ```text
//!            the grant goes out,                  every byte was reported written,
//!            on a mapped or direct link           or `Quiet` came, or the link was fenced
//!  not granted ───────────────────────▶ exposed ────────────────────────────────────────▶ safe
//!       │                                                                                  ▲
//!       └──────────────────────── the grant goes out, on a staged link ────────────────────┘
//! ```
//!
//! The pages are released once there is an outcome, no leg is exposed, and this rank's own scatters and checksums have
//! ended. After the outcome no further chunk is placed. A failed request with an exposed leg is *in quarantine*.
//!
//! **On the sender**, each leg counts the writes and checksums that read the source:
//!
//! ```text
//!  claimed ──▶ granted ──▶ landed ──▶ received
//!     │           │           │
//!     └───────────┴───────────┴─ a failure or a cancel ─▶ stopped ── the last write ends ──▶ says `Quiet`
//! ```
//!
//! The source is released once the session has ended and every leg has stopped and counts no write. A write that is
//! armed behind its slice's signal counts like any other. After a halt it ends without waiting for that signal.
//!
//! The three ways out of `exposed` are proofs because of these rules:
//!
//! - A sender reports a byte only after its write has ended, and never writes it afterwards.
//! - A sender that has said `Quiet` never serves that transfer again. A grant may have crossed its `Failed` on the way,
//!   so it remembers the transfer as *dismissed* until the receiver's last message, even after the session has gone.
//! - A write that fails may still be in the network. The sender then says only that the link is `Broken`, and never
//!   `Quiet`, so that only the link's fence can free the pages.
//! - A message names its receiving session by a serial that is never used again, so a late one matches nothing.
//!
//! A session that is dropped while its pages can be reached leaks them.
//!
//! # How a request outlives its link
//!
//! ```text
//!  sender                                          receiver
//!    │ ◀───────────────── Broken ───────────────────  │  if it notices first
//!    │ ────────────────── Broken ──────────────────▶  │  so both live, and it has all that was said before
//!    │ ◀──────────────── Relinking ─────────────────  │  it closes the connection, fences the link, and dials again
//!    │ ◀──────── Claim, with what has arrived ──────  │  the grant follows once the broken link is fenced
//!    │ ───────────────── the rest ─────────────────▶  │
//! ```
//!
//! The receiver's leg moves to the new connection. The sender makes a new leg, since the old one must count its writes to
//! their end. The pages are exposed to one link at a time, so the rules above hold for each link by itself.

mod action;
mod coverage;
mod effects;
mod ids;
mod limits;
mod pairing;
mod rx;
mod status;
mod tx;
mod waiting;

pub use action::{Action, ChecksumJob, Delivery, Note, Placing, Trigger, Wait, Write};
pub(crate) use effects::Effects;
pub(crate) use ids::{DpGroup, DpRank};
pub use ids::{PeerId, RankIdentity, Serial, SessionId};
pub use limits::{Limits, Time};
pub use pairing::{Direction, LinkFacts, Pairing, rank_name};
pub use rx::HeldGrant;
pub(crate) use rx::{RxLeg, RxMachine};
pub use status::{Path, SessionState, Status};
pub use tx::{AfterDelivery, HeldSource, Origin, Receiver, ReceiverState, SliceHold};
pub(crate) use tx::{Ending, Offer, Source, TxMachine};
pub use waiting::{Awaited, OpenRequest};
