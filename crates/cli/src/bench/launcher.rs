//! Reads what torchrun, mpirun or Slurm has told this process.

use disagg_transceiver::Result;

use crate::invalid;

/// Each launcher's variables for the rank, the size and the local rank. The innermost comes first: srun starts
/// torchrun or mpirun's daemons, and the ranks inherit what it told those.
const LAUNCHERS: [[&[&str]; 3]; 4] = [
    [&["RANK"], &["WORLD_SIZE"], &["LOCAL_RANK"]],
    [&["OMPI_COMM_WORLD_RANK"], &["OMPI_COMM_WORLD_SIZE"], &["OMPI_COMM_WORLD_LOCAL_RANK"]],
    [&["PMI_RANK"], &["PMI_SIZE"], &["MPI_LOCALRANKID", "SLURM_LOCALID"]],
    [&["SLURM_PROCID"], &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], &["SLURM_LOCALID"]],
];

/// A variable that is set.
struct Variable {
    name: &'static str,
    text: String,
}

/// This process's place among those that the launcher started.
#[derive(Clone, Copy)]
pub struct Launch {
    pub rank: u32,
    pub size: u32,
    pub local_rank: u32,
    /// The variable that gave the size.
    pub source: &'static str,
}

impl Launch {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let find = |names: &[&'static str]| {
            names.iter().find_map(|&name| Some(Variable { name, text: variable(name)? }))
        };
        let number = |Variable { name, text }: &Variable| {
            text.parse::<u32>().map_err(|_| invalid(format!("{name}: {text:?} is not a whole number")))
        };
        for names in LAUNCHERS {
            let [Some(rank), Some(size), local_rank] = names.map(find) else { continue };
            let launch = Self {
                rank: number(&rank)?,
                size: number(&size)?,
                local_rank: number(local_rank.as_ref().unwrap_or(&rank))?,
                source: size.name,
            };
            if launch.rank >= launch.size {
                return Err(invalid(format!(
                    "{} is {}, but {} is {}",
                    rank.name, rank.text, size.name, size.text
                )));
            }
            return Ok(launch);
        }
        Err(invalid(
            "--rendezvous needs a launcher: start every rank with torchrun, mpirun or srun, or set RANK and WORLD_SIZE",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_gives_all_three_numbers() {
        let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0";
        let open_mpi = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2";
        for (inner, expected) in [
            ("", [1, 2, 0]),
            ("SLURM_STEP_NUM_TASKS=3", [1, 3, 0]),
            ("WORLD_SIZE=16", [1, 2, 0]),
            ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", [3, 4, 1]),
            ("PMI_RANK=1 PMI_SIZE=2", [1, 2, 0]),
            (open_mpi, [5, 6, 2]),
            (&format!("{open_mpi} RANK=7 WORLD_SIZE=8 LOCAL_RANK=3"), [7, 8, 3]),
            ("RANK=7 WORLD_SIZE=8", [7, 8, 7]),
        ] {
            let variables = format!("{slurm} {inner}");
            let variable = |name: &str| {
                variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            };
            let launch = Launch::from_variables(variable).unwrap();
            assert_eq!([launch.rank, launch.size, launch.local_rank], expected, "{inner}");
        }
    }
}
