//! The state machines of one request on one rank.
//!
//! Messages, completions and the time go in; [`Action`]s and the next deadline come out. A session owns a
//! pin on its pages and drops it only when nothing can reach them, which may be long after its outcome.
//! Each peer of a session is a *leg*.

mod action;
mod coverage;
mod pairing;
mod rx;
mod rx_checks;
mod rx_leg;
mod rx_pages;
mod rx_probe;
mod status;
mod tx;
mod tx_ending;
mod tx_leg;
mod tx_offer;
mod tx_pages;
mod tx_source;
mod waiting;

pub(crate) use action::Effects;
pub use action::{Action, Delivery, Digest, Limits, Note, PeerId, Placing, SessionId, Time, Wait, Write};
pub use pairing::{Direction, LinkFacts, Pairing, rank_name};
pub(crate) use rx::RxSession;
pub(crate) use rx_leg::RxLeg;
pub use status::{Path, SessionState, Status};
pub(crate) use tx::TxSession;
pub(crate) use tx_ending::Ending;
pub(crate) use tx_offer::Offer;
pub use tx_offer::{AfterDelivery, Origin};
pub(crate) use tx_source::Source;
pub use waiting::{Awaited, OpenRequest};
