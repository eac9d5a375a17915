//! Continues prompts, with prefill and decode in different processes, and prints the new text.

use anyhow::{Error, Result, ensure};
use clap::Parser;
use disagg_example_engine::divided::{self, Answer, Deployment, Router, Workflow};
use disagg_example_engine::{Checkpoint, DEFAULT_MODEL, Llama, Sampler, Undivided};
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
    /// Draws this many samples of each prompt, from one prefill, each on a decoder of its own [default: one, greedily]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=16))]
    samples: Option<u32>,
    /// Takes the prompts as turns: each follows all the text so far, whose cache the decoder hands back.
    #[arg(long, conflicts_with_all = ["samples", "context", "generation", "workflow", "withhold_layer"])]
    conversation: bool,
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
    /// Prints a line of JSON for each answer, with its tokens and every rank's report.
    #[arg(long)]
    json: bool,
    /// Leaves this layer's pages zero on the context side.
    #[arg(long, hide = true)]
    withhold_layer: Option<u32>,
    /// Runs as one rank of the router that started this process.
    #[arg(long, hide = true)]
    serve_rank: bool,
}

/// Answers a prompt, and is told whether another turn follows it.
type Engine<'a> = dyn FnMut(&[u32], bool) -> Result<Vec<Answer>> + 'a;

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

    let samplers = match args.samples {
        Some(count) => (0..count).map(Sampler::Seeded).collect(),
        None => vec![Sampler::Greedy],
    };

    let serve = |run: &mut Engine| {
        let mut text = Vec::new();
        for (turn, prompt) in prompts.iter().enumerate() {
            if !args.conversation {
                text.clear();
            }
            text.extend(*prompt);
            let is_followed = args.conversation && turn + 1 < prompts.len();
            for answer in run(&text, is_followed)? {
                let line = if args.json {
                    serde_json::to_string(&answer)?
                } else {
                    tokenizer.decode(&answer.completion.tokens, true).map_err(Error::from_boxed)?
                };
                println!("{line}");
                text.extend(answer.completion.tokens);
            }
        }
        anyhow::Ok(())
    };

    if args.undivided {
        let mut engine = Undivided::new(Llama::load(&checkpoint)?, samplers);
        let answer = |completion| Answer { completion, context: Vec::new(), generation: Vec::new() };
        return serve(&mut |prompt, is_followed| {
            Ok(engine.run(prompt, new_tokens, is_followed)?.into_iter().map(answer).collect())
        });
    }

    let lengths = prompts.iter().map(|prompt| prompt.len() + new_tokens);
    let longest = if args.conversation { lengths.sum() } else { lengths.max().unwrap_or(0) };
    let deployment = Deployment {
        model: args.model,
        transport: args.transport,
        workflow: args.workflow,
        capacity_tokens: longest.try_into()?,
        samplers,
        withheld_layer: args.withhold_layer,
    };
    let mut router = Router::start(&deployment, &args.context, &args.generation)?;
    serve(&mut |prompt, is_followed| router.run(prompt, new_tokens, is_followed))?;
    router.stop()
}
