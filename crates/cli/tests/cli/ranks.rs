//! Plays the launcher: starts one command for each rank, and hears how they end.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::Pid;
use serde_json::Value;

use crate::processes::children;

pub const TORCHRUN: [&str; 3] = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
pub const SLURM: [&str; 3] = ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"];

/// Dropping it ends them.
pub struct Ranks(pub Vec<(Child, BufReader<ChildStderr>)>);

#[derive(Debug)]
pub struct Ending {
    pub status: Option<i32>,
    pub output: String,
    pub log: String,
}

impl Ranks {
    pub fn start(variables: [&str; 3], size: usize, command: impl Fn(usize) -> Command) -> Self {
        let start = |rank| {
            let mut command = command(rank);
            command.envs(variables.into_iter().zip([rank, size, rank].map(|number| number.to_string())));
            command.env("DISAGG_LOG", "info");
            let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let log = BufReader::new(child.stderr.take().unwrap());
            (child, log)
        };
        Self((0..size).map(start).collect())
    }

    /// Waits until requests are moving, and gives the process that each supervisor has started.
    pub fn moving(&mut self) -> Vec<Pid> {
        assert!(self.0[0].1.by_ref().lines().any(|line| line.unwrap().contains(crate::MOVING)));
        let ranks = Vec::from_iter(self.0.iter().flat_map(|(supervisor, _)| children(supervisor.id())));
        assert_eq!(ranks.len(), self.0.len());
        ranks
    }

    pub fn endings(mut self) -> Vec<Ending> {
        let end = |(child, log): &mut (Child, BufReader<ChildStderr>)| Ending {
            log: std::io::read_to_string(log).unwrap(),
            output: std::io::read_to_string(child.stdout.take().unwrap()).unwrap(),
            status: child.wait().unwrap().code(),
        };
        self.0.iter_mut().map(end).collect()
    }

    /// Rank 0's ending, given that all exit with `status` and that no other prints.
    #[track_caller]
    pub fn end_with(self, status: i32) -> Ending {
        let mut endings = self.endings();
        assert!(endings.iter().all(|ending| ending.status == Some(status)), "{endings:#?}");
        let is_quiet = |ending: &Ending| ending.output.is_empty() && !ending.log.contains("error: ");
        assert!(endings[1..].iter().all(is_quiet), "{endings:#?}");
        endings.remove(0)
    }

    #[track_caller]
    pub fn report(self) -> Value {
        serde_json::from_str(&self.end_with(0).output).unwrap()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(child, _)| _ = child.kill().and_then(|()| child.wait()));
    }
}
