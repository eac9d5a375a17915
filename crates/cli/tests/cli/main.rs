//! The `disagg` binary, as a user or a script runs it.

mod bench;
mod doctor;
mod hosts;
mod launched;
mod manners;
mod manual;
mod plan;
mod processes;
mod ranks;
mod sweep;

use std::process::{Command, Output};

use serde_json::Value;

const SMALL: &str = "bench --memory host --model smollm2-135m --tokens 75 --requests 2";
/// Two ranks that would go on for long.
const ENDLESS: &str = "bench --memory host --tokens 64 --ctx tp1 --requests 1000000";
/// What the log says once the timed requests have begun.
const MOVING: &str = "moving and checking requests";

/// These tests are also carried to GPU hosts, where the binary lies elsewhere than when they were built.
fn binary() -> String {
    std::env::var("CARGO_BIN_EXE_disagg").unwrap_or_else(|_| env!("CARGO_BIN_EXE_disagg").into())
}

fn command(line: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(line.split_whitespace());
    command
}

/// The same, started by another program.
fn under(mut starter: Command, line: &str) -> Command {
    starter.arg(binary()).args(line.split_whitespace());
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
    serde_json::from_str(&succeed(command.arg("--json")).output).unwrap()
}

struct Said {
    output: String,
    log: String,
}

fn succeed(command: &mut Command) -> Said {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    Said { output: String::from_utf8(stdout).unwrap(), log: String::from_utf8(stderr).unwrap() }
}
