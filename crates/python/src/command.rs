//! The `disagg` command, which runs inside this module so that the wheel holds the library once.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command and gives its exit status. `program` starts this process again, for a benchmark's ranks.
#[pyfunction(name = "_run_command")]
pub fn run_command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| disagg_cli::run(program, arguments))
}
