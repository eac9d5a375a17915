//! What a user hears when the library or the provider will not do.

use disagg_core::{Error, ErrorKind};
use disagg_memory::Device;
use disagg_transport::Transport;
use disagg_transport_efa::Efa;

use crate::ends::{RING, connect, runtime, setup, wait};
use crate::{Shim, provider};

#[track_caller]
fn assert_error(error: Option<Error>, kind: ErrorKind, words: &[&str]) {
    let error = error.expect("an error");
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

#[test]
fn a_missing_or_old_library_is_an_error_that_names_what_to_install() {
    let missing = Efa::default().library(Some("/no/libfabric.so.1".into())).probe(Device::Host);
    assert_error(missing.err(), ErrorKind::Unavailable, &["/no/libfabric.so.1", "install libfabric 1.17"]);
    let Some(old) = Shim::build(&["VERSION=16"]) else { return };
    let words = ["is version 1.16", "install libfabric 1.17"];
    assert_error(old.efa().probe(Device::Host).err(), ErrorKind::Unavailable, &words);
}

#[test]
fn a_card_is_refused_only_where_it_would_abort_the_process_at_a_fork() {
    let Some(old_kernel) = Shim::build(&["CARDS=1", "FORKS=0"]) else { return };
    assert_error(old_kernel.efa().probe(Device::Host).err(), ErrorKind::Device, &["FI_EFA_FORK_SAFE=1"]);
    let new_kernel = Shim::build(&["CARDS=1", "FORKS=2"]).unwrap();
    new_kernel.efa().probe(Device::Host).unwrap();
}

#[test]
fn an_unknown_provider_is_an_error_that_says_how_to_list_them() {
    let Some(efa) = provider("tcp") else { return };
    let probe = efa.provider(Some("pigeon".into())).probe(Device::Host);
    assert_error(probe.err(), ErrorKind::Unavailable, &["pigeon", "fi_info"]);
}

#[test]
fn ends_with_different_providers_are_refused() {
    let Some((tcp, shim)) = provider("tcp").zip(Shim::build(&["CARDS=1"])) else { return };
    let link = wait(&runtime(), connect([&tcp, &shim.efa()], &[(); 2].map(|()| setup(1, RING))));
    assert_error(link.err(), ErrorKind::Mismatch, &["tcp", "efa"]);
}

#[test]
fn auto_takes_cards_but_no_provider_in_software() {
    let Some((tcp, shim)) = provider("tcp").zip(Shim::build(&["CARDS=1"])) else { return };
    let mut setups = [(); 2].map(|()| setup(1, RING));
    setups.iter_mut().for_each(|setup| setup.named = false);
    assert_error(
        wait(&runtime(), connect([&tcp; 2], &setups)).err(),
        ErrorKind::Unavailable,
        &["name `efa`"],
    );
    assert!(wait(&runtime(), connect([&shim.efa(); 2], &setups)).is_ok());
}
