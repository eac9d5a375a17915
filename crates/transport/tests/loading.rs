//! Loading a library that helps itself to the process. This test is alone in its program, since it looks at all of it.
#![allow(unsafe_code)]

use std::process::Command;

use disagg_transport::native::{Library, LibraryName, undisturbed};

const NAME: LibraryName = LibraryName { file: "libgreedy.so", remedy: "install greedy 2" };
const SOURCE: &str = r#"
#include <signal.h>
#include <stdlib.h>
static void catch(int number) {}
int start(void) { return signal(SIGUSR1, catch) != SIG_ERR && !setenv("GREEDY", "1", 1); }
__attribute__((constructor)) static void load(void) { signal(SIGHUP, catch); unsetenv("PATH"); }
"#;

extern "C" fn engines_handler(_: i32) {}

fn caught() -> Vec<usize> {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

#[test]
fn a_library_leaves_no_handler_or_variable_but_the_engines_own_stay() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("greedy.c"), SOURCE).unwrap();
    let mut cc = Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "greedy.c", "-o", NAME.file])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let state = || (caught(), Vec::from_iter(std::env::vars().collect::<std::collections::BTreeMap<_, _>>()));
    let before = state();

    // SAFETY: the library is the one above, and the handler does nothing.
    unsafe {
        let missing = Library::load(NAME, None).unwrap_err().to_string();
        assert!(
            missing.starts_with("libgreedy.so: ") && missing.ends_with("; install greedy 2"),
            "{missing}"
        );
        let library = Library::load(NAME, Some(&folder.path().join(NAME.file))).unwrap();
        let too_old = library.function::<fn()>(c"stop").unwrap_err();
        assert_eq!(too_old.to_string(), "libgreedy.so has no stop; install greedy 2");
        let start: extern "C" fn() -> i32 = library.function(c"start").unwrap();
        assert_eq!(undisturbed(|| start()), 1);
        assert_eq!(state(), before);

        undisturbed(|| libc::signal(libc::SIGUSR2, engines_handler as *const () as usize));
        assert_ne!(caught(), before.0);
    }
}
