//! What an engine hands over for one request: its parameters, slices, grant and aux.

mod auxiliary;
mod grant;
mod history;
mod json;
mod nonce;
mod params;
mod slice;

pub use auxiliary::{Aux, Usage};
pub use grant::Grant;
pub(crate) use history::History;
pub use history::HistoryOutline;
pub use nonce::Nonce;
pub(crate) use nonce::NonceSource;
pub use params::{RequestId, RequestParams, ScheduleStyle};
pub(crate) use params::{RequestKey, check_endpoint, check_tag};
pub use slice::{KvSlice, Signal};
