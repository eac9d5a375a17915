//! The one error type. It crosses the wire, so that a peer learns why a request failed.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Longer messages are cut, which bounds what a peer can put in a log.
const MAX_MESSAGE_CHARS: usize = 2000;

/// A failure: its kind for programs, and one line that names the cause for people.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Unchecked")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a file is wrong.
    Invalid,
    /// The two sides differ in something that is never converted.
    Mismatch,
    /// A pool, a queue or the aux slots are full.
    Exhausted,
    /// The request is already open on this rank.
    Duplicate,
    /// A library, a device or a transport is not there.
    Unavailable,
    /// The peer cannot be reached, has exited, or has stopped answering.
    PeerLost,
    /// A deadline passed.
    Timeout,
    /// The context side does not hold the request, or not all of what is wanted.
    Missing,
    /// One side cancelled or declined the request.
    Cancelled,
    /// The peer sent something that the protocol forbids.
    Protocol,
    /// The GPU or the operating system failed a call.
    Device,
    /// The bytes that arrived do not match their checksum.
    Corrupt,
    /// The peer did not prove the cluster secret, or the settings do not allow its address.
    Untrusted,
    /// The transceiver is draining, or has shut down.
    Shutdown,
    /// A kind that only a newer peer knows.
    #[serde(other)]
    Other,
}

/// Its name as it is serialised, such as `peer_lost`.
impl Display for ErrorKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What to do about a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Remedy {
    /// Receive again on this instance, under the next attempt number.
    RetryHere,
    /// Receive on another generation instance.
    RetryElsewhere,
    /// The cache is gone: run prefill again.
    Recompute,
    /// Trying again cannot help.
    GiveUp,
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// One line, since this is what `main` and `unwrap` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// For a transport's own connections: their failure means that the peer is lost.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::PeerLost, cause)
    }
}

impl Error {
    /// Makes an error. Control characters are escaped, so that quoted input stays on one line.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let mut line = String::new();
        for character in message.to_string().chars().take(MAX_MESSAGE_CHARS) {
            if character.is_control() {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        Self { kind, message: line }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What to do next.
    pub fn remedy(&self) -> Remedy {
        use ErrorKind::*;
        match self.kind {
            Exhausted | Timeout | Corrupt => Remedy::RetryHere,
            Mismatch | Unavailable | Protocol | Device | Shutdown => Remedy::RetryElsewhere,
            PeerLost | Missing | Other => Remedy::Recompute,
            Invalid | Duplicate | Cancelled | Untrusted => Remedy::GiveUp,
        }
    }

    /// Puts `place` before the message.
    #[must_use]
    pub fn context(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }
}

#[derive(Deserialize)]
struct Unchecked {
    kind: ErrorKind,
    message: String,
}

impl From<Unchecked> for Error {
    fn from(error: Unchecked) -> Self {
        Self::new(error.kind, error.message)
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error!($kind, $($message)+));
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_message_stays_one_bounded_line() {
        let json = format!(r#"{{"kind":"novel","message":"a\n\u001b[2J{}"}}"#, "x".repeat(9000));
        let error: Error = serde_json::from_str(&json).unwrap();
        assert_eq!(error.kind(), ErrorKind::Other);
        assert!(error.to_string().starts_with(r"a\n\u{1b}[2Jxx"));
        assert!(error.to_string().len() < 2100);
    }
}
