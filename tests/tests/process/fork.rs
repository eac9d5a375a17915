//! A forked child works or is refused, and leaves its parent alone.

use std::panic::{AssertUnwindSafe, catch_unwind};

use disagg_tests::{assert_error, within};
use disagg_transceiver::{
    Error, ErrorKind, KvCacheManager, KvCacheTransceiver, KvSlice, SessionState, Settings, TcpGroup,
};

use crate::{Pair, alone, available, complete, die_if_stuck, over};

/// Gives a forked child its copy of `inherited`, and waits for it to exit with 0, by way of its exit handlers.
fn in_child<T>(inherited: T, test: impl FnOnce(T)) -> T {
    // SAFETY: the C library keeps its allocator usable in a child, and ours is what is being tested.
    let child = unsafe { libc::fork() };
    if child == 0 {
        die_if_stuck();
        let has_failed = catch_unwind(AssertUnwindSafe(|| test(inherited))).is_err();
        std::process::exit(has_failed.into());
    }
    let mut status = -1;
    // SAFETY: the pointer is valid.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0, "the child's wait status");
    inherited
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>) {
    assert_error(&result.err().expect("a refusal"), ErrorKind::Invalid, &["fork before the first", "spawn"]);
}

#[test]
fn a_child_of_a_running_transceiver_cannot_start_one_and_nor_can_its_own_child() {
    alone(&["auto"], &[], |_| {
        let parents = Pair::start(&Settings::default()).unwrap();
        in_child(parents, |parents| {
            assert_refused(Pair::start(&Settings::default()));
            drop(parents);
            in_child((), |()| assert_refused(Pair::start(&Settings::default())));
        });
    });
}

#[test]
fn a_child_that_uses_and_drops_what_it_inherits_neither_hangs_nor_disturbs_its_parent() {
    alone(&available(&["local", "tcp", "ucx", "efa"]), &[], |transport| {
        let pair = Pair::start(&over(transport)).unwrap();
        let (tx, rx) = pair.open(1).unwrap();
        within(tx.ready()).unwrap();
        let pages = pair.prefill.allocate(10).unwrap();
        let (pair, tx, rx, _) = in_child((pair, tx, rx, pages), |(pair, tx, rx, pages)| {
            let params = pair.context.params().with_id(2);
            assert_refused(pair.context.send(&params, &pages));
            assert_refused(pair.context.health());
            assert_refused(pair.prefill.allocate(10));
            assert_refused(pair.generation.claim(&params));
            assert_refused(disagg_transceiver::wait(pair.generation.connect(&params)));
            assert_refused(tx.send(KvSlice::all()));
            assert_refused(rx.wait());
            assert_refused(rx.wait_released());
            assert_eq!(tx.status().state, SessionState::Error);
            rx.cancel();
            assert!(!pair.generation.evict(params.ctx_info_endpoint.as_ref().unwrap()));
            within(pair.context.drained());
            assert_eq!(pair.context.shutdown().sending, 0);
            assert_refused(KvCacheTransceiver::new(pair.generation).check_gen_transfer_status(Some(0)));
        });
        complete(&tx, &rx).unwrap();
        pair.transfer(2).unwrap();
    });
}

#[test]
fn a_child_from_before_the_first_start_or_after_the_last_shutdown_moves_requests() {
    alone(&["local", "tcp", "auto"], &[], |transport| {
        let transfer = || Pair::start(&over(transport)).unwrap().transfer(1).unwrap();
        in_child((), |()| transfer());
        let parents = Pair::start(&over(transport)).unwrap();
        parents.transfer(1).unwrap();
        parents.generation.shutdown();
        parents.context.shutdown();
        in_child(parents, |_parents| transfer());
    });
}

#[test]
fn a_child_can_use_a_library_only_if_its_parent_has_not_loaded_it() {
    alone(&available(&["ucx", "efa"]), &[], |transport| {
        let transfer = |settings: &Settings| Pair::start(settings)?.transfer(1);
        let named = over(transport);
        in_child((), |()| transfer(&named).unwrap());
        transfer(&named).unwrap();
        in_child((), |()| {
            assert_refused(transfer(&named));
            transfer(&named.clone().transports(Vec::new())).unwrap();
        });
    });
}

#[test]
fn a_child_makes_its_own_manager_and_its_own_group() {
    alone(&["auto"], &[], |_| {
        let builder = KvCacheManager::builder(&disagg_tests::models::attention(1)).capacity_tokens(64);
        let inherited = (builder.clone().build().unwrap(), TcpGroup::listen("127.0.0.1:0").unwrap());
        let (manager, _) = in_child(inherited, |(manager, listener)| {
            assert_error(&manager.allocate(1).unwrap_err(), ErrorKind::Invalid, &["after the fork"]);
            let refusal = listener.accept(2, &Settings::default()).unwrap_err();
            assert_error(&refusal, ErrorKind::Invalid, &["after the fork"]);
            builder.build().unwrap().allocate(1).unwrap();
        });
        manager.allocate(1).unwrap();
    });
}
