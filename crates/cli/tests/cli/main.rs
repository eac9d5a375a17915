//! The `disagg` binary, as a user or a script runs it.

mod bench;
mod doctor;
mod hosts;
mod launched;
mod plan;
mod processes;
mod ranks;
mod sweep;

use std::process::{Command, Output};

use serde_json::Value;

const SMALL: &str = "bench --memory host --model smollm2-135m --tokens 75 --requests 2";
/// Two ranks that would go on for long.
const ENDLESS: &str = "bench --memory host --tokens 64 --ctx tp1 --requests 1000000";
const DISAGG: &str = env!("CARGO_BIN_EXE_disagg");

fn command(line: &str) -> Command {
    let mut command = Command::new(DISAGG);
    command.args(line.split_whitespace());
    command
}

/// The same, started by another program.
fn under(mut starter: Command, line: &str) -> Command {
    starter.arg(DISAGG).args(line.split_whitespace());
    starter
}

fn without_libraries(mut command: Command) -> Command {
    command.envs(["UCX", "NCCL", "EFA"].map(|name| (format!("DISAGG_{name}_LIBRARY"), "/nonesuch.so")));
    command
}

/// For `present`: whether a tool is here, and may do what the line asks.
fn runs(line: &str) -> Result<(), String> {
    let (program, arguments) = line.split_once(' ').unwrap();
    let output = Command::new(program).args(arguments.split(' ')).output();
    let output = output.map_err(|cause| format!("{program}: {cause}"))?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).trim().into()) }
}

fn json(command: &mut Command) -> Value {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}
