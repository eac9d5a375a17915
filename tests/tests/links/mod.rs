//! What every link must do between real processes. Each transport lists its links in a file of its own.

mod built_in;
mod efa;
mod nccl;
mod scenarios;
mod ucx;

use disagg_tests::{Spec, for_case};
use disagg_transceiver::Path;

/// One way in which two ranks are connected, and what it promises.
struct Link<'a> {
    /// Gives a spec this link's transport, memory, settings and variables.
    configure: &'a (dyn Fn(Spec) -> Spec + Sync),
    transport: &'a str,
    /// Part of what the sender must report.
    lanes: &'a str,
    /// Its fastest.
    path: Path,
    fence: Fence,
}

/// When the pages that a frozen sender was granted return.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fence {
    /// As soon as it is found silent.
    CutsOff,
    /// Once it has resumed or exited.
    WaitsForSender,
}

impl Link<'_> {
    fn check(&self) {
        for (name, scenario) in scenarios::ALL {
            for_case((name, self.transport, self.lanes, self.path), || scenario(self));
        }
    }
}
