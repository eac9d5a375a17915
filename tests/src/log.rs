//! What the ranks in this process have logged.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The log of all tests in this program, so a test must look for words of its own.
pub struct Log;

impl Log {
    /// Records from now on, down to the debug level.
    pub fn capture() -> Self {
        static START: Once = Once::new();
        START.call_once(|| {
            tracing_subscriber::fmt()
                .with_max_level(tracing::Level::DEBUG)
                .with_ansi(false)
                .with_writer(|| Self)
                .init()
        });
        Self
    }

    /// How many lines have `words`.
    pub fn count(&self, words: &str) -> usize {
        LINES.lock().expect("the log").iter().filter(|line| line.contains(words)).count()
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.lock().expect("the log").push(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
