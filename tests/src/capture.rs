//! A thread that stays inside a CUDA graph capture, as an engine's does while it warms up.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use disagg_transceiver::{CudaStream, Device, ProgressWord, Result};

use crate::{PATIENCE, eventually};

pub(crate) struct Capture {
    end: Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Capture {
    /// Returns once the capture is under way.
    pub fn begin() -> Self {
        let (began, has_begun) = channel();
        let (end, has_ended) = channel();
        let thread = thread::spawn(move || {
            let stream = CudaStream::new(0)?;
            let word = ProgressWord::new(Device::Cuda(0))?;
            let graph = stream.capture(|| {
                stream.keep_busy(Duration::from_micros(10))?;
                let _ = began.send(());
                let _ = has_ended.recv();
                stream.bump(&word)
            })?;
            assert_eq!(word.value(), 0, "captured work has run");
            graph.replay()?;
            eventually(|| if word.value() == 1 { Ok(()) } else { Err("the graph has not run") });
            Ok(())
        });
        // If it failed to begin, `end` says why.
        let _ = has_begun.recv_timeout(PATIENCE);
        Self { end, thread }
    }

    /// Ends the capture and replays its graph, which fails if any thread has spoilt it.
    pub fn end(self) -> Result<()> {
        drop(self.end);
        self.thread.join().expect("the capturing thread")
    }
}
