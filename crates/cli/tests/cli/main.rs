//! The `disagg` binary, as a user or a script runs it.

mod bench;
mod doctor;
mod plan;

use std::process::{Command, Output};

use serde_json::Value;

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_disagg"));
    command.args(line.split_whitespace());
    command
}

fn json(command: &mut Command) -> Value {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}
