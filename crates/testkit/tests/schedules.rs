//! The sessions of many ranks, under random schedules of delays and faults.
//!
//! `DISAGG_TEST_SCHEDULES` sets how many run, from `DISAGG_TEST_FIRST_SEED` on, and
//! `DISAGG_TEST_SEED` replays one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use disagg_testkit::simulator::{Tally, run_schedule};

/// How long the schedules run when no count is given.
const BUDGET: Duration = Duration::from_secs(10);

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

fn run(seed: u64) -> Tally {
    std::panic::catch_unwind(|| run_schedule(seed)).unwrap_or_else(|_| {
        HAS_FAILED.store(true, Ordering::Relaxed);
        panic!("replay this schedule with DISAGG_TEST_SEED={seed}")
    })
}

#[test]
fn no_schedule_gives_a_wrong_byte_a_lost_page_or_an_endless_wait() {
    if let Some(seed) = setting("DISAGG_TEST_SEED") {
        return println!("{:?}", run(seed));
    }
    let count = setting("DISAGG_TEST_SCHEDULES");
    let start = Instant::now();
    let first = setting("DISAGG_TEST_FIRST_SEED").unwrap_or(0);
    let next = AtomicU64::new(0);
    let mut tally = Tally::default();
    let goes_on = || !HAS_FAILED.load(Ordering::Relaxed) && (count.is_some() || start.elapsed() < BUDGET);
    let take_seeds = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let mut tally = Tally::default();
        seeds
            .take_while(|&seed| seed < count.unwrap_or(u64::MAX) && goes_on())
            .for_each(|seed| tally += run(first + seed));
        tally
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(take_seeds)));
        threads.into_iter().for_each(|thread| tally += thread.join().expect("every schedule passes"));
    });
    let seed = next.into_inner() - threads as u64;
    println!("{seed} schedules from seed {first} in {:.1?}: {tally:?}", start.elapsed());
    let Tally { completed, retried, failed, corrupt, cancelled, quarantined_pages, .. } = tally;
    let endings = [completed, retried, failed, corrupt, cancelled, quarantined_pages];
    assert!(
        seed < 1000
            || !(endings.contains(&0)
                || [
                    tally.refused_pages,
                    tally.reused_ids,
                    tally.resumed_claims,
                    tally.armed_copies,
                    tally.shared,
                    tally.prefixes
                ]
                .contains(&0)),
        "the schedules no longer reach every kind of ending"
    );
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..10 {
        assert_eq!(run(seed), run(seed));
    }
}
