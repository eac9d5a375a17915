//! Continues prompts, with prefill and decode in different processes, and prints the new text.

use anyhow::{Error, Result, ensure};
use clap::Parser;
use disagg_example_engine::divided::{self, Answer, Deployment, Router, Workflow};
use disagg_example_engine::{Checkpoint, DEFAULT_MODEL, Llama, PlainStore, decode, greedy};
use disagg_transceiver::Topology;

/// Continues prompts with a Llama-architecture model on the CPU, in one process for each rank.
#[derive(Parser)]
struct Args {
    /// A model's folder, or its id on the Hugging Face hub.
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// The text to continue, taken as it is, with no chat template. Repeat it for several prompts.
    #[arg(long = "prompt", value_name = "TEXT", required_unless_present = "serve_rank")]
    prompts: Vec<String>,
    /// The most tokens to generate; the model may end its text sooner.
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    new_tokens: u16,
    /// How the context side divides the cache, such as tp2, pp2 or tp2pp2.
    #[arg(long = "ctx", value_name = "TOPOLOGY", default_value = "tp1")]
    context: Topology,
    /// How the generation side divides it.
    #[arg(long = "gen", value_name = "TOPOLOGY", default_value = "tp1")]
    generation: Topology,
    /// How the cache travels.
    #[arg(long, default_value = "local", value_parser = ["local", "tcp"])]
    transport: String,
    /// The order in which the two sides are called.
    #[arg(long, value_enum, default_value = "context-first")]
    workflow: Workflow,
    /// Runs everything in this process, with no transceiver, for comparison.
    #[arg(long, conflicts_with_all = ["context", "generation", "transport", "workflow", "withhold_layer"])]
    undivided: bool,
    /// Prints a line of JSON for each prompt, with its tokens and every rank's report.
    #[arg(long)]
    json: bool,
    /// Leaves this layer's pages zero on the context side.
    #[arg(long, hide = true)]
    withhold_layer: Option<u32>,
    /// Runs as one rank of the router that started this process.
    #[arg(long, hide = true)]
    serve_rank: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.serve_rank {
        return divided::serve();
    }
    let checkpoint = Checkpoint::locate(&args.model)?;
    let tokenizer = checkpoint.load_tokenizer()?;
    let encodings = tokenizer.encode_batch(args.prompts, true).map_err(Error::from_boxed)?;
    let prompts: Vec<_> = encodings.iter().map(|encoding| encoding.get_ids()).collect();
    ensure!(prompts.iter().all(|prompt| !prompt.is_empty()), "a prompt needs at least one token");
    let new_tokens = usize::from(args.new_tokens);

    let print = |answer: Answer| {
        let line = if args.json {
            serde_json::to_string(&answer)?
        } else {
            tokenizer.decode(&answer.completion.tokens, true).map_err(Error::from_boxed)?
        };
        println!("{line}");
        anyhow::Ok(())
    };

    if args.undivided {
        let llama = Llama::load(&checkpoint)?;
        for prompt in prompts {
            let mut store = PlainStore::new(llama.shape());
            let first_token = greedy(&llama.forward(prompt, 0, &mut store)?);
            let completion = decode(&llama, &mut store, prompt.len(), first_token, new_tokens)?;
            print(Answer { completion, context: Vec::new(), generation: Vec::new() })?;
        }
        return Ok(());
    }

    let longest = prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0);
    let deployment = Deployment {
        model: args.model,
        transport: args.transport,
        workflow: args.workflow,
        capacity_tokens: (longest + new_tokens).try_into()?,
        withheld_layer: args.withhold_layer,
    };
    let mut router = Router::start(&deployment, &args.context, &args.generation)?;
    for prompt in prompts {
        print(router.run(prompt, new_tokens)?)?;
    }
    router.stop()
}
