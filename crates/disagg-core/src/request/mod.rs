//! What an engine hands over for one request: its parameters, slices, grant and aux.

mod auxiliary;
mod grant;
mod params;
mod slice;

pub use auxiliary::{Aux, Usage};
pub use grant::Grant;
pub use params::{RequestId, RequestParams, ScheduleStyle};
pub(crate) use params::{check_endpoint, check_tag};
pub use slice::{KvSlice, Signal};
