//! The sessions of many ranks, under random schedules of delays and faults.
//!
//! `DISAGG_TEST_SCHEDULES` sets how many run, and `DISAGG_TEST_SEED` replays one.

use std::time::{Duration, Instant};

use disagg_testkit::simulator::{Tally, run_schedule};

/// How long the schedules run when no count is given.
const BUDGET: Duration = Duration::from_secs(10);

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

fn run(seed: u64) -> Tally {
    std::panic::catch_unwind(|| run_schedule(seed))
        .unwrap_or_else(|_| panic!("replay this schedule with DISAGG_TEST_SEED={seed}"))
}

#[test]
fn no_schedule_gives_a_wrong_byte_a_lost_page_or_an_endless_wait() {
    if let Some(seed) = setting("DISAGG_TEST_SEED") {
        return println!("{:?}", run(seed));
    }
    let (count, start) = (setting("DISAGG_TEST_SCHEDULES"), Instant::now());
    let (mut seed, mut tally) = (0, Tally::default());
    while count.map_or_else(|| start.elapsed() < BUDGET, |count| seed < count) {
        tally += run(seed);
        seed += 1;
    }
    println!("{seed} schedules in {:.1?}: {tally:?}", start.elapsed());
    let Tally { completed, retried, failed, cancelled, quarantined_pages, .. } = tally;
    assert!(
        seed < 1000 || ![completed, retried, failed, cancelled, quarantined_pages].contains(&0),
        "the schedules no longer reach every kind of ending"
    );
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..10 {
        assert_eq!(run(seed), run(seed));
    }
}
