//! Runs the program on a real model, and compares divided runs with the undivided one.
//!
//! The model comes from the hub, or from the folder in `DISAGG_TEST_CHECKPOINT`.

use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use disagg_example_engine::divided::Answer;
use disagg_example_engine::{Completion, DEFAULT_MODEL};

/// Each prompt, with its length in tokens.
const PROMPTS: [(&str, usize); 6] = [
    (include_str!("prompts/1-word.txt"), 1),
    (include_str!("prompts/2-phrase.txt"), 9),
    (include_str!("prompts/3-sentence.txt"), 32),
    (include_str!("prompts/4-code.txt"), 133),
    (include_str!("prompts/5-letter.txt"), 401),
    (include_str!("prompts/6-story.txt"), 971),
];
const ALL: Range<usize> = 0..6;
const SHORT: Range<usize> = 0..4;
const LAYERS: usize = 30;

static UNDIVIDED: LazyLock<Vec<Answer>> = LazyLock::new(|| run("--undivided", ALL));

/// Most ranks hold all the weights, so runs take turns, however many cores there are.
static TURN: Mutex<()> = Mutex::new(());

fn engine(flags: &str, prompts: Range<usize>) -> Command {
    let model = env::var("DISAGG_TEST_CHECKPOINT").unwrap_or_else(|_| DEFAULT_MODEL.into());
    let mut command = Command::new(env!("CARGO_BIN_EXE_disagg-example-engine"));
    command.args(["--model", &model, "--new-tokens", "12", "--json"]).args(flags.split(' '));
    command.args(PROMPTS[prompts].iter().flat_map(|(text, _)| ["--prompt", text]));
    // As in the ranks, so that the undivided run rounds as they do.
    command.env("RAYON_NUM_THREADS", "1");
    command
}

fn run(flags: &str, prompts: Range<usize>) -> Vec<Answer> {
    run_samples(flags, prompts, 1)
}

fn run_samples(flags: &str, prompts: Range<usize>, samples: usize) -> Vec<Answer> {
    let _turn = TURN.lock();
    let output = engine(flags, prompts.clone()).output().unwrap();
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let answers: Vec<_> =
        output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    assert_eq!(answers.len(), prompts.len() * samples, "{flags}");
    answers
}

/// Checks all that holds of every honest run. Each context rank must send `slices` slices of a request.
fn check(topologies: &str, transport: &str, workflow: &str, prompts: Range<usize>, slices: &[usize]) {
    let flags = format!("{topologies} --transport {transport} --workflow {workflow}");
    let mut prefilled = 0;
    let mut decoded = 0;
    for (index, answer) in prompts.clone().zip(run(&flags, prompts)) {
        let case = format!("{flags}, prompt {index}");
        let expected = &UNDIVIDED[index].completion;
        assert!(!expected.logit_hashes.is_empty(), "{case} decodes nothing, so it proves nothing");
        assert_eq!(answer.completion.tokens, expected.tokens, "{case}");
        assert_eq!(answer.completion.logit_hashes, expected.logit_hashes, "{case}");

        // Decode runs each generated token but the last, and nothing else.
        prefilled += PROMPTS[index].1;
        decoded += expected.tokens.len() - 1;
        assert!(answer.context.iter().all(|rank| rank.tokens_run == prefilled), "{case}: {answer:?}");
        assert_eq!(answer.generation[0].tokens_run, decoded, "{case}");

        assert_eq!(Vec::from_iter(answer.context.iter().map(|rank| rank.slices)), slices, "{case}");
        for rank in answer.context.iter().chain(&answer.generation) {
            assert!(!rank.transports.is_empty(), "{case}");
            assert!(rank.transports.iter().all(|name| name == transport), "{case}: {rank:?}");
            assert_eq!(rank.pages_in_use, 0, "{case}");
        }
    }
}

#[test]
fn every_prompt_continues_as_if_undivided_over_local() {
    check("--ctx pp2", "local", "context-first", ALL, &[1; 2]);
}

#[test]
fn every_prompt_continues_as_if_undivided_over_tcp() {
    check("--ctx tp2", "tcp", "context-first", ALL, &[1; 2]);
}

#[test]
fn generation_first_sends_one_slice_for_each_layer() {
    check("--ctx tp1", "tcp", "generation-first", SHORT, &[LAYERS]);
}

#[test]
fn a_synchronous_receive_gives_the_same_tokens() {
    check("--ctx tp1 --gen pp2", "local", "sync", SHORT, &[1]);
}

#[test]
fn tp2pp2_hands_over_to_tp4_in_every_workflow() {
    for (transport, workflow, slices) in
        [("local", "context-first", 1), ("local", "generation-first", LAYERS / 2), ("tcp", "sync", 1)]
    {
        check("--ctx tp2pp2 --gen tp4", transport, workflow, SHORT, &[slices; 4]);
    }
}

fn completions(answers: &[Answer]) -> Vec<&Completion> {
    answers.iter().map(|answer| &answer.completion).collect()
}

#[test]
fn a_conversation_of_three_turns_runs_no_token_twice() {
    let turns = 1..4;
    let expected = run("--conversation --undivided", turns.clone());
    assert_ne!(expected[1].completion, UNDIVIDED[2].completion, "the first turn must matter to the second");
    for transport in ["local", "tcp"] {
        let answers = run(&format!("--conversation --transport {transport}"), turns.clone());
        assert_eq!(completions(&answers), completions(&expected));
        let mut text_tokens = 0;
        for (answer, (_, prompt_tokens)) in answers.iter().zip(&PROMPTS[turns.clone()]) {
            text_tokens += prompt_tokens + answer.completion.tokens.len();
            // One side or the other has run each token but the last.
            assert_eq!(answer.context[0].tokens_run + answer.generation[0].tokens_run, text_tokens - 1);
        }
        assert_eq!([answers[2].context[0].pages_in_use, answers[2].generation[0].pages_in_use], [0, 0]);
    }
}

#[test]
fn two_decoders_draw_their_own_samples_from_one_prefill() {
    let expected = run_samples("--samples 2 --undivided", 1..3, 2);
    assert_ne!(expected[0].completion.tokens, expected[1].completion.tokens);
    for (workflow, receivers) in [("context-first", 2), ("generation-first", 0)] {
        let answers = run_samples(&format!("--samples 2 --ctx tp2 --workflow {workflow}"), 1..3, 2);
        assert_eq!(completions(&answers), completions(&expected), "{workflow}");
        for rank in &answers[3].context {
            let prefilled = PROMPTS[1].1 + PROMPTS[2].1;
            assert_eq!((rank.tokens_run, rank.receivers, rank.pages_in_use), (prefilled, receivers, 0));
        }
    }
}

#[test]
fn withholding_one_layer_changes_the_first_decode_logits() {
    for (answer, honest) in run("--withhold-layer 17", 0..3).iter().zip(&*UNDIVIDED) {
        let damaged = &answer.completion;
        let honest = &honest.completion;
        assert_eq!(damaged.tokens[0], honest.tokens[0], "prefill itself must be unharmed");
        assert_ne!(damaged.logit_hashes[0], honest.logit_hashes[0]);
    }
}

#[test]
fn the_ranks_end_when_the_router_is_killed() {
    let _turn = TURN.lock();
    let mut router = engine("--ctx pp2", ALL).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(router.stdout.take().unwrap()).lines();
    let first_answer = answers.next();
    router.kill().unwrap();
    router.wait().unwrap();
    assert!(first_answer.is_some(), "the ranks never started");

    // The ranks inherit the router's standard error, so it closes when the last of them has ended.
    let mut errors = router.stderr.take().unwrap();
    let (sender, closed) = mpsc::channel();
    thread::spawn(move || sender.send(io::copy(&mut errors, &mut io::sink())));
    closed.recv_timeout(Duration::from_secs(30)).expect("a rank outlived the router").unwrap();
}

#[test]
fn what_the_engine_cannot_run_is_refused_with_the_reason() {
    for (flags, reason) in [
        ("--ctx dp2", "by tp and pp only"),
        ("--gen cp2", "by tp and pp only"),
        ("--ctx pp31", "more stages than the model's 30 layers"),
        ("--prompt=", "at least one token"),
    ] {
        let output = engine(flags, 0..1).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains(reason), "{flags}: {errors}");
    }
}
