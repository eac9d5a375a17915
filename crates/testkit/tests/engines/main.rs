//! The copy engines against the oracle. Each test runs on the host and, where there is one, on a GPU.

#[cfg(feature = "cuda")]
mod armed;
mod bench;
mod compressed;

use std::sync::{LazyLock, mpsc};

use disagg_core::Halt;
use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::planner::{Area, Wanted};
use disagg_core::schedule::Ticket;
use disagg_memory::{Copied, CopyJob, Device};
use disagg_testkit::cases::{self, Blueprint, Case, Layout};
use disagg_testkit::oracle::MARKER;
use parking_lot::Mutex;

use bench::{Bench, Pools, TIMEOUT};
use compressed::*;

static HOST: LazyLock<Mutex<Bench>> = LazyLock::new(|| Mutex::new(Bench::new(Device::Host)));
static GPU: LazyLock<Mutex<Bench>> = LazyLock::new(|| Mutex::new(Bench::new(Device::Cuda(0))));

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod host {
            $(#[test]
            fn $test() {
                super::$test(&super::HOST.lock());
            })*
        }

        mod gpu {
            $(#[test]
            fn $test() {
                if disagg_testkit::gpu().is_some() {
                    super::$test(&super::GPU.lock());
                }
            })*
        }
    };
}

on_both!(
    random_cases_arrive_intact,
    whatever_limits_the_word_width_is_respected,
    more_blocks_than_one_launch_holds_arrive_intact,
    rows_in_parts_arrive_from_and_in_every_other_layout,
    each_layer_of_many_long_requests_arrives_intact,
    a_state_cell_of_several_megabytes_arrives_intact,
    large_jobs_of_long_and_short_runs_arrive_intact,
    compressed_chunks_have_the_wires_format_and_arrive_intact,
    a_chunk_that_does_not_fit_is_gathered_as_it_is,
    a_chunk_with_too_many_escapes_is_refused,
    a_halted_gather_compresses_nothing,
    a_job_halted_before_its_turn_touches_nothing,
    a_halted_job_reports_although_higher_priorities_never_give_it_a_turn,
);

#[test]
fn an_emulated_device_passes_the_same_tests() {
    disagg_testkit::emulator::run_tests(
        concat!(env!("CARGO_TARGET_TMPDIR"), "/emulated-engines"),
        &["gpu::", "on_the_gpu"],
    );
}

fn case(model: &Model, [from, to]: [(&str, Layout); 2], prompt: u32) -> Case {
    Case::new(
        Blueprint::new(model, from.0, from.1),
        Blueprint::new(model, to.0, to.1),
        &[Wanted::all(prompt)],
    )
}

fn random_cases_arrive_intact(bench: &Bench) {
    let count = if bench.device.is_gpu() { 150 } else { 500 };
    cases::for_each_seed(count, |seed| bench.run(&Case::random(seed), if seed % 3 == 0 { 16 } else { 1 }));
}

/// All is a multiple of 16 bytes but one thing: the row, the cuts, or one side's base or one of its strides.
fn whatever_limits_the_word_width_is_respected(bench: &Bench) {
    let model = |row| Model::attention(2, 3, row, DType::Byte).unwrap();
    let aligned = || {
        [Layout::hnd(8), Layout::nhd(12)].map(|mut layout| {
            layout.sub_block = Some(4);
            ("tp1", layout)
        })
    };
    for width in [1, 2, 4, 8, 16] {
        bench.run(&case(&model(3 * width as u32), aligned(), 29), 16);
        bench.run(&case(&model(48), aligned(), 29), width);
        for (side, axis) in [0, 1].into_iter().flat_map(|side| (0..=5).map(move |axis| (side, axis))) {
            let mut sides = aligned();
            let layout = &mut sides[side].1;
            *layout.padding.get_mut(axis).unwrap_or(&mut layout.margin) = width;
            bench.run(&case(&model(48), sides, 29), 16);
        }
    }
}

/// A GPU table holds about 260,000 block ids. Here each of two bands has 300,000, over both its ends.
fn more_blocks_than_one_launch_holds_arrive_intact(bench: &Bench) {
    let buffers =
        [Buffer::new(0, Role::LATENT, DType::Bf16, 8), Buffer::new(0, Role::INDEX_KEY, DType::Byte, 3)];
    let sides = [("tp1", Layout::hnd(1).per_layer()), ("tp1", Layout::hnd(4))];
    bench.run(&case(&Model::new(1, buffers).unwrap(), sides, 240_000), 1);
}

/// Whole blocks are transposed a word at a time. The prompt's end, and blocks of 12, cannot be.
fn rows_in_parts_arrive_from_and_in_every_other_layout(bench: &Bench) {
    for dtype in [DType::Fp8, DType::Bf16, DType::Fp32] {
        let model = Model::attention(1, 4, 48, dtype).unwrap();
        let paged = |block_tokens| Layout::paged_attention(block_tokens, (dtype.bits() / 8).into());
        let mut unlike = paged(16);
        unlike.part_bytes = Some([12, 8]);
        for other in [Layout::hnd(16), Layout::nhd(32), Layout::hnd(12), paged(32), paged(16), unlike] {
            bench.run(&case(&model, [("tp1", paged(32)), ("tp2", other.clone())], 77), 16);
            bench.run(&case(&model, [("tp2", other), ("tp1", paged(32))], 77), 16);
        }
    }
}

/// A GPU keeps each request's block lists for its later layers, and here has room for only some of them.
fn each_layer_of_many_long_requests_arrives_intact(bench: &Bench) {
    let model = Model::new(2, [0, 1].map(|layer| Buffer::new(layer, Role::LATENT, DType::Byte, 1))).unwrap();
    let side = || Blueprint::new(&model, "tp1", Layout::hnd(1).per_layer());
    let mut case = Case::new(side(), side(), &[Wanted::all(50_000); 12]);
    for transfer in &mut case.transfers {
        transfer.slices = [0, 1].map(|layer| Area { layers: layer..layer + 1, ..Area::ALL }).into();
    }
    bench.run(&case, 1);
}

fn a_state_cell_of_several_megabytes_arrives_intact(bench: &Bench) {
    for (row, unit) in [(1 << 20, 16), ((1 << 20) + 1, 1)] {
        let state = Buffer::new(0, Role::SSM_STATE, DType::Byte, row).by_head(5).life(LifeCycle::PerRequest);
        let sides = [("tp1", Layout::hnd(8)), ("tp2", Layout::hnd(8))];
        bench.run(&case(&Model::new(1, [state]).unwrap(), sides, 5), unit);
    }
}

/// On the host these go to the thread pool, and runs of 128 bytes and more are streamed.
fn large_jobs_of_long_and_short_runs_arrive_intact(bench: &Bench) {
    let mut shifted = Layout::nhd(24).per_layer();
    shifted.margin = 5;
    for (row, sides, unit) in [
        (256, [("tp1", Layout::hnd(64)), ("tp1", Layout::hnd(64))], 16),
        (256, [("tp2", Layout::hnd(32)), ("tp1", Layout::nhd(16))], 16),
        (131, [("tp1", Layout::hnd(16)), ("tp2", shifted)], 1),
    ] {
        bench.run(&case(&Model::attention(3, 4, row, DType::Byte).unwrap(), sides, 601), unit);
    }
}

/// Two jobs of 4 MiB, for a generation rank each.
fn two_jobs(bench: &Bench, halts: [Halt; 2]) -> (Pools, [CopyJob; 2]) {
    let model = Model::attention(2, 4, 128, DType::Bf16).unwrap();
    let case = case(&model, [("tp1", Layout::hnd(64)), ("tp2", Layout::hnd(64))], 2048);
    let [from, to] = bench.load(&case);
    let mut moves = case.moves().into_iter();
    let jobs = halts.map(|halt| {
        let step = moves.next().unwrap();
        let ends = (from.end(step.sender, &step.source), to.end(step.receiver, &step.destination));
        CopyJob::new(ends.0, ends.1, 0..step.source.len(), halt).unwrap()
    });
    (to, jobs)
}

fn written(pools: &Pools) -> usize {
    pools.image().iter().filter(|byte| **byte != MARKER).count()
}

/// Runs `job` on the small engine, which then does nothing else until the answer is dropped.
fn occupy(bench: &Bench, job: CopyJob) -> mpsc::Sender<()> {
    let (ended, end) = mpsc::channel();
    let (hold, held) = mpsc::channel();
    bench.engines[1].submit(job, move |copied| _ = (ended.send(copied), held.recv_timeout(TIMEOUT)));
    assert_eq!(end.recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    hold
}

fn a_job_halted_before_its_turn_touches_nothing(bench: &Bench) {
    let halt = Halt::default();
    let (ended, end) = mpsc::channel();
    let (pools, [first, second]) = two_jobs(bench, [Halt::default(), halt.clone()]);
    let hold = occupy(bench, first);
    let submit = |engine: usize| {
        let ended = ended.clone();
        bench.engines[engine].submit(second.clone(), move |copied| _ = ended.send(copied));
    };
    submit(1);
    halt.set();
    submit(0);
    drop(hold);
    for _ in &bench.engines {
        assert_eq!(end.recv_timeout(TIMEOUT), Ok(Ok(Copied::Halted)));
    }
    assert_eq!(written(&pools), 4 << 20);
}

fn a_halted_job_reports_although_higher_priorities_never_give_it_a_turn(bench: &Bench) {
    // Several times what the small engine of a GPU has under way.
    const URGENT_JOBS: usize = 48;
    let halt = Halt::default();
    let (ended, end) = mpsc::channel();
    let (_pools, [urgent, cancelled]) = two_jobs(bench, [Halt::default(), halt.clone()]);
    let hold = occupy(bench, urgent.clone());
    let urgent = urgent.with_ticket(Ticket { priority: 1, ..Ticket::numbered(1) });
    for job in std::iter::repeat_n(urgent, URGENT_JOBS).chain([cancelled]) {
        let ended = ended.clone();
        bench.engines[1].submit(job, move |copied| _ = ended.send(copied));
    }
    halt.set();
    drop(hold);
    let ends = Vec::from_iter((0..=URGENT_JOBS).map(|_| end.recv_timeout(TIMEOUT).unwrap().unwrap()));
    assert!(ends[..URGENT_JOBS / 2].contains(&Copied::Halted), "{ends:?}");
}

#[test]
fn host_jobs_take_turns_and_a_halt_stops_one_midway() {
    let bench = HOST.lock();
    let halt = Halt::default();
    let (ended, end) = mpsc::channel();
    let model = Model::attention(1, 1, 128, DType::Bf16).unwrap();
    let side = || Blueprint::new(&model, "tp1", Layout::hnd(64));
    let case = Case::new(side(), side(), &[512, 16_384, 512].map(Wanted::all));
    let [from, to] = bench.load(&case);
    let moves = case.moves();
    let job = |index: usize| {
        let step = &moves[index];
        let ends = (from.end(step.sender, &step.source), to.end(step.receiver, &step.destination));
        CopyJob::new(ends.0, ends.1, 0..step.source.len(), halt.clone())
            .unwrap()
            .with_ticket(Ticket::numbered(index as u64))
    };
    let hold = occupy(&bench, job(0));
    let large = job(1);
    let small = job(2);
    bench.engines[1].submit(large, move |copied| _ = ended.send(copied));
    bench.engines[1].submit(small, move |_| halt.set());
    drop(hold);
    assert_eq!(end.recv_timeout(TIMEOUT), Ok(Ok(Copied::Halted)));
    let of_the_large = written(&to) - (512 << 10);
    assert!((1..4 << 20).contains(&of_the_large), "{of_the_large} bytes of 8 MiB were copied");
}
