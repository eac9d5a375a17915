//! The `disagg` command. It is a library so that the Python package can run it too, and promises no API.
#![forbid(unsafe_code)]

mod bench;
mod doctor;
mod flags;
mod links;
pub mod log;
mod output;
mod plan;
mod shape;

use std::ffi::OsString;
use std::sync::OnceLock;

use clap::{Parser, Subcommand};
use disagg_transceiver::{Error, ErrorKind, Result};

/// The words that start this program again, for a benchmark's ranks.
static PROGRAM: OnceLock<Vec<OsString>> = OnceLock::new();

/// Checks and measures how an LLM request's KV cache moves from prefill ranks to decode ranks.
#[derive(Parser)]
#[command(
    name = "disagg",
    version,
    after_help = "Exit status: 0 for success, 1 for a failed run or a missing GPU or transport, and 2 for bad input."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Log each step and how each link is chosen, as DISAGG_LOG=debug does
    #[arg(short, long, global = true, help_heading = "Output", display_order = 1000)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Say which GPUs, cards and transports work on this host, and how to mend those that do not
    Doctor(doctor::Arguments),
    /// Say how much of a request's cache each prefill rank would send to each decode rank; move nothing
    Plan(plan::Arguments),
    /// Start one process for each rank, time requests between them, and check every byte
    Bench(bench::Arguments),
    #[command(hide = true)]
    BenchRank(bench::RankArguments),
}

/// Runs the command and gives its exit status. [Start the log](log::start) first.
///
/// `program` is the part of this process's command line that comes before `arguments`.
pub fn run(program: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    PROGRAM.get_or_init(|| program);
    let Arguments { command, verbose } =
        match Arguments::try_parse_from(std::iter::once("disagg".into()).chain(arguments)) {
            Ok(arguments) => arguments,
            Err(help_or_error) => {
                let _ = help_or_error.print();
                return if help_or_error.use_stderr() { 2 } else { 0 };
            }
        };
    if verbose {
        log::be_verbose();
    }
    match command {
        Command::Doctor(arguments) => conclude(doctor::run(&arguments)),
        Command::Plan(arguments) => conclude(plan::run(&arguments)),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::BenchRank(arguments) => bench::run_rank(&arguments),
    }
}

/// This program, ready to be started again with other arguments.
fn this_program() -> Result<std::process::Command> {
    let (file, arguments) = PROGRAM
        .get()
        .and_then(|words| words.split_first())
        .ok_or_else(|| failed("this program does not know how it was started"))?;
    let mut command = std::process::Command::new(file);
    command.args(arguments);
    Ok(command)
}

/// Prints the error, if there is one, and gives the exit status.
fn conclude(result: Result<()>) -> u8 {
    let Err(error) = result else { return 0 };
    output::print_aside(&format!("error: {error}"));
    if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Mismatch | ErrorKind::Exhausted) {
        2
    } else {
        1
    }
}

/// Bad input: exit status 2.
fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// A failed run: exit status 1.
fn failed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, message)
}
