//! What UCX and NCCL print in the ranks. They warn of much that does no harm, such as a peer that was killed on
//! purpose, so it is shown only if the run fails or the user has asked for a log.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use crate::{log, output};

const KEPT_LINES: usize = 40;

pub struct LibraryLog {
    is_asked_for: bool,
    latest: Mutex<VecDeque<String>>,
}

impl LibraryLog {
    pub fn new() -> Self {
        let is_set = |variable| std::env::var_os(variable).is_some();
        let is_asked_for = log::is_verbose() || is_set("UCX_LOG_LEVEL") || is_set("NCCL_DEBUG");
        Self { is_asked_for, latest: Mutex::default() }
    }

    pub fn add(&self, line: String) {
        if self.is_asked_for {
            return output::print_aside(&line);
        }
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.len() == KEPT_LINES {
            latest.pop_front();
        }
        latest.push_back(line);
    }

    /// Prints the latest lines that were held back.
    pub fn show(&self) {
        for line in self.latest.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            output::print_aside(&line);
        }
    }
}
