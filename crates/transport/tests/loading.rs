//! Loading a library that helps itself to the process. This test is alone in its program, since it looks at all of it.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use disagg_transport::native::{Library, LibraryName, keeping_signal_handlers};

const NAME: LibraryName = LibraryName { file: "libgreedy.so", remedy: "install greedy 2" };
const GREEDY: &str = r#"
#include <signal.h>
static void catch(int number) {}
int start(int number) { return signal(number, catch) != SIG_ERR; }
__attribute__((constructor)) static void load(void) { signal(SIGHUP, catch); }
"#;
const EXTENSION: &str = r#"
#include <signal.h>
static void catch(int number) {}
__attribute__((constructor)) static void load(void) { signal(SIGUSR2, catch); }
"#;

extern "C" fn engines_handler(_: c_int) {}

fn handler(signal: c_int) -> usize {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn handlers() -> Vec<usize> {
    (1..32).map(handler).collect()
}

fn build(folder: &Path, name: &str, source: &str) -> PathBuf {
    std::fs::write(folder.join("source.c"), source).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "source.c", "-o", name]).current_dir(folder).status();
    assert!(built.unwrap().success());
    folder.join(name)
}

#[test]
fn a_library_leaves_no_handler_and_what_the_engine_sets_meanwhile_stays() {
    let folder = tempfile::tempdir().unwrap();
    let greedy = build(folder.path(), NAME.file, GREEDY);
    let provider = build(folder.path(), "libfabric-greedy.so", GREEDY);
    let extension = build(folder.path(), "extension.so", EXTENSION);
    let extension = CString::new(extension.into_os_string().into_encoded_bytes()).unwrap();
    let engines_handler = engines_handler as *const () as usize;
    let before = handlers();

    // SAFETY: the libraries are those above, their handlers do nothing, and no other thread reads the environment.
    unsafe {
        let missing = Library::load(NAME, None).unwrap_err().to_string();
        assert!(
            missing.starts_with("libgreedy.so: ") && missing.ends_with("; install greedy 2"),
            "{missing}"
        );
        let too_old = Library::load(NAME, Some(&greedy)).unwrap().function::<fn()>(c"stop").unwrap_err();
        assert_eq!(too_old.to_string(), "libgreedy.so has no stop; install greedy 2");
        let library = Library::load(NAME, Some(&provider)).unwrap();
        let start: extern "C" fn(c_int) -> c_int = library.function(c"start").unwrap();
        assert_eq!(keeping_signal_handlers(|| start(libc::SIGUSR1)), 1);
        assert_eq!(handlers(), before);

        keeping_signal_handlers(|| {
            let (done, is_done) = mpsc::channel();
            std::thread::spawn(move || {
                std::env::set_var("ENGINE_FLAG", "1");
                std::env::remove_var("PATH");
                libc::signal(libc::SIGTERM, engines_handler);
                libc::signal(libc::SIGUSR1, engines_handler);
                done.send(libc::dlopen(extension.as_ptr(), libc::RTLD_NOW).is_null())
            });
            assert_eq!(is_done.recv(), Ok(false));
            // A slow start, at whose end the library replaces one of the engine's new handlers.
            std::thread::sleep(Duration::from_millis(500));
            start(libc::SIGUSR1)
        });
    }
    assert_eq!([libc::SIGTERM, libc::SIGUSR1].map(handler), [engines_handler; 2]);
    assert_ne!(handler(libc::SIGUSR2), libc::SIG_DFL, "the handler of the engine's own extension is gone");
    assert_eq!(["ENGINE_FLAG", "PATH"].map(std::env::var_os), [Some("1".into()), None]);
}
