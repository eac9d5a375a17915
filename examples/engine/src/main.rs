//! Continues a prompt in one process and prints the new text.

use anyhow::{Error, Result};
use clap::Parser;
use disagg_example_engine::{Checkpoint, DEFAULT_MODEL, Llama, PlainStore, greedy};

/// Continues a prompt with a Llama-architecture model on the CPU.
#[derive(Parser)]
struct Args {
    /// A model's folder, or its id on the Hugging Face hub.
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// The text to continue, taken as it is, with no chat template.
    #[arg(long)]
    prompt: String,
    /// The most tokens to generate; the model may end its text sooner.
    #[arg(long, default_value_t = 32)]
    new_tokens: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let checkpoint = Checkpoint::locate(&args.model)?;
    let tokenizer = checkpoint.load_tokenizer()?;
    let model = Llama::load(&checkpoint)?;

    let mut tokens = tokenizer.encode(args.prompt, true).map_err(Error::from_boxed)?.get_ids().to_vec();
    let prompt_len = tokens.len();
    let mut store = PlainStore::new(model.shape());
    let mut position = 0;
    for _ in 0..args.new_tokens {
        let next = greedy(&model.forward(&tokens[position..], position, &mut store)?);
        if model.is_end(next) {
            break;
        }
        position = tokens.len();
        tokens.push(next);
    }
    println!("{}", tokenizer.decode(&tokens[prompt_len..], true).map_err(Error::from_boxed)?);
    Ok(())
}
