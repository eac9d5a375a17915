//! Writes each target's first inputs into its folder under the one given.

mod floods;
mod frames;
mod handshakes;
mod json;

use std::path::PathBuf;
use std::{env, fs, io};

// It is built with the targets, and so calls the same coverage hooks.
use libfuzzer_sys as _;

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(env::args_os().nth(1).expect("the corpus folder"));
    for (name, seeds) in [
        ("wire", frames::seeds()),
        ("channel", handshakes::seeds()),
        ("floods", floods::seeds()),
        ("params", json::params()),
        ("config", json::configs()),
    ] {
        fs::create_dir_all(corpus.join(name))?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(name).join(format!("seed-{number}")), seed)?;
        }
    }
    Ok(())
}
