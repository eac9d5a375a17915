//! The library's log: on stderr, until Python asks for it.
//!
//! Our threads never take the GIL, so each line then goes into a socket, which a thread of Python's reads.

use std::io::{self, Write};
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use pyo3::prelude::*;

static TO_PYTHON: OnceLock<UnixDatagram> = OnceLock::new();

pub fn start() {
    disagg_cli::log::start(|| Line);
}

/// The descriptor of a socket that gets each later line as a datagram; `None` if an earlier call has taken it.
#[pyfunction]
#[pyo3(name = "_divert_log")]
pub fn divert_log() -> io::Result<Option<RawFd>> {
    let (ours, theirs) = UnixDatagram::pair()?;
    ours.set_nonblocking(true)?;
    Ok(TO_PYTHON.set(ours).is_ok().then(|| theirs.into_raw_fd()))
}

struct Line;

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match TO_PYTHON.get().map(|socket| socket.send(line)) {
            Some(Ok(written)) => Ok(written),
            // A line that Python has no room for is neither waited for nor lost.
            None | Some(Err(_)) => io::stderr().write(line),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
