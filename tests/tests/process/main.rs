//! What a transceiver owes the engine's process: at its start, at a `fork`, and at the exit.
//!
//! Each test runs again in a process of its own, since it looks at the whole of that.
#![allow(unsafe_code)]

mod exit;
mod fork;
mod start;

use std::process::Command;
use std::time::Duration;

use disagg_testkit::present;
use disagg_tests::{PATIENCE, models};
use disagg_transceiver::{
    Aux, Device, KvCacheManager, KvSlice, Result, RxSession, Settings, Transceiver, TxSession, transport,
};

const CASE: &str = "DISAGG_TEST_ALONE";

/// Runs `test` once for each of `cases`, in a new process that has these variables and that must exit with 0.
fn alone(cases: &[&str], variables: &[(&str, &str)], test: impl FnOnce(&str)) {
    if let Ok(case) = std::env::var(CASE) {
        die_if_stuck();
        println!("the case has begun");
        return test(&case);
    }
    for case in cases {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        let output = child.env(CASE, case).envs(variables.iter().copied()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        let has_passed =
            output.status.success() && said.contains("the case has begun") && !said.contains("panicked");
        assert!(has_passed, "{case}: {}\n{said}", output.status);
    }
}

fn die_if_stuck() {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
}

/// Those of these transports whose libraries are here.
fn available(names: &[&'static str]) -> Vec<&'static str> {
    if std::env::var_os(CASE).is_some() {
        // A probe would load a library into the process that is being looked at.
        return Vec::new();
    }
    let is_available = |name: &&str| {
        let transport =
            transport::built_in(&over(name)).into_iter().find(|transport| transport.name() == *name);
        present(if *name == "efa" { "libfabric" } else { name }, transport.unwrap().probe(Device::Host))
            .is_some()
    };
    names.iter().copied().filter(is_available).collect()
}

fn over(transport: &str) -> Settings {
    let settings = Settings::default().with("transports", transport).unwrap().streams(Some(1));
    settings
        .efa_provider((transport == "efa").then(|| "tcp".into()))
        .shutdown_timeout(Duration::from_millis(100))
}

fn cache() -> KvCacheManager {
    KvCacheManager::builder(&models::attention(2)).capacity_tokens(1024).build().unwrap()
}

/// The names of this process's threads that are ours.
fn our_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.starts_with("disagg-")).collect()
}

struct Pair {
    prefill: KvCacheManager,
    decode: KvCacheManager,
    context: Transceiver,
    generation: Transceiver,
}

impl Pair {
    fn start(settings: &Settings) -> Result<Self> {
        let prefill = cache();
        let decode = cache();
        let context = Transceiver::builder(&prefill).settings(settings.clone()).start_blocking()?;
        let generation = Transceiver::builder(&decode).settings(settings.clone()).start_blocking()?;
        Ok(Self { prefill, decode, context, generation })
    }

    fn open(&self, id: u64) -> Result<(TxSession, RxSession)> {
        let tx = self.context.send(&self.context.params().with_id(id), &self.prefill.allocate(200)?)?;
        let rx = self.generation.receive(tx.params(), self.decode.allocate(200)?)?;
        Ok((tx, rx))
    }

    fn transfer(&self, id: u64) -> Result<()> {
        let (tx, rx) = self.open(id)?;
        complete(&tx, &rx)
    }
}

fn complete(tx: &TxSession, rx: &RxSession) -> Result<()> {
    tx.send(KvSlice::all())?;
    tx.finish(Aux::first_token(7));
    assert_eq!(rx.wait()?.aux.first_tokens, [7]);
    tx.wait()
}
