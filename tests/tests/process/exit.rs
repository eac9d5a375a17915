//! No thread of ours is left when the C libraries' exit handlers run.

use std::sync::Arc;

use disagg_tests::eventually;
use disagg_transceiver::{ErrorKind, Transceiver};

use crate::{Pair, alone, available, cache, our_threads, over};

const TRANSPORTS: [&str; 4] = ["local", "tcp", "ucx", "efa"];

fn assert_no_thread_stays() {
    eventually(|| match our_threads() {
        threads if threads.is_empty() => Ok(()),
        threads => Err(threads),
    });
}

#[test]
fn a_shutdown_ends_every_thread_although_the_transceiver_and_a_session_live_on() {
    alone(&available(&TRANSPORTS), &[], |transport| {
        let pair = Pair::start(&over(transport)).unwrap();
        pair.transfer(1).unwrap();
        let _sessions = pair.open(2).unwrap();
        assert!(our_threads().iter().any(|name| name.starts_with("disagg-copy")));
        pair.generation.shutdown();
        pair.context.shutdown();
        assert_no_thread_stays();
        std::process::exit(0);
    });
}

#[test]
fn an_exit_amid_transfers_ends_every_thread_before_the_handlers_of_libraries_run() {
    extern "C" fn librarys_handler() {
        let check = || {
            assert_no_thread_stays();
            let late = Transceiver::builder(&cache()).start_blocking();
            assert_eq!(late.unwrap_err().kind(), ErrorKind::Shutdown);
        };
        std::thread::spawn(check).join().unwrap();
    }
    alone(&available(&TRANSPORTS), &[], |transport| {
        // SAFETY: the handler takes nothing, and a panic in it aborts.
        unsafe { libc::atexit(librarys_handler) };
        let pair = Arc::new(Pair::start(&over(transport)).unwrap());
        pair.transfer(0).unwrap();
        let busy = pair.clone();
        std::thread::spawn(move || (2..).try_for_each(|id| busy.transfer(id)));
        pair.transfer(1).unwrap();
        std::process::exit(0);
    });
}
