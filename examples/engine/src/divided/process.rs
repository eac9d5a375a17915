//! The two ends of the pipes between the router and a rank's process.

use std::io::{self, BufRead, BufReader};
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::messages::{Setup, write_line};

/// The router's end. Dropping it ends the process.
pub(super) struct RankProcess {
    name: String,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl RankProcess {
    pub fn spawn(setup: &Setup) -> Result<Self> {
        let mut child = Command::new(env::current_exe()?)
            .arg("--serve-rank")
            // The ranks share this machine's cores.
            .env("RAYON_NUM_THREADS", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("a rank has no output pipe")?);
        let name = format!("{:?} rank {}", setup.side, setup.rank).to_lowercase();
        let mut process = Self { name, child, answers };
        process.send(setup)?;
        Ok(process)
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let pipe = self.child.stdin.as_mut().context("a rank has no input pipe")?;
        write_line(pipe, message).with_context(|| format!("{} has ended", self.name))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "{} has ended", self.name);
        Ok(serde_json::from_str(&line)?)
    }

    /// Asks the rank to shut down, and waits until it has.
    pub fn stop(mut self) -> Result<()> {
        self.send(&())?;
        // `wait` closes the rank's input, which would cut its shutdown short.
        let _input = self.child.stdin.take();
        let status = self.child.wait()?;
        ensure!(status.success(), "{} ended with {status}", self.name);
        Ok(())
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The rank's end.
pub(super) struct RouterPipe(Receiver<String>);

impl RouterPipe {
    /// Reads on a thread of its own, so that the process ends with the router even in the middle of prefill.
    pub fn open() -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in io::stdin().lines().map_while(Result::ok) {
                let _ = sender.send(line);
            }
            process::exit(1);
        });
        Self(receiver)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        write_line(io::stdout(), message)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.0.recv()?)?)
    }
}
