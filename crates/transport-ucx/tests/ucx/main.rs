//! The `ucx` transport on the real library. `LD_LIBRARY_PATH` picks its version.

mod conformance;
mod late_puts;
mod manners;
mod rig;
