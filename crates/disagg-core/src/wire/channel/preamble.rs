//! The first bytes of every connection.

use std::ops::RangeInclusive;

use crate::{Result, ensure};

const MAGIC: &[u8; 8] = b"disagg\r\n";

/// The protocol versions that one side speaks. Its form never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preamble(pub RangeInclusive<u16>);

impl Preamble {
    /// Those of this build.
    pub const OURS: Self = Self(2..=2);
    /// Its size on the wire.
    pub const BYTES: usize = 12;

    /// Its form on the wire.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..10].copy_from_slice(&self.0.start().to_le_bytes());
        bytes[10..].copy_from_slice(&self.0.end().to_le_bytes());
        bytes
    }

    /// The highest version that both we and the sender of `theirs` speak.
    ///
    /// # Errors
    /// If it is something else than disagg, or no version is common.
    pub fn agree(&self, theirs: [u8; Self::BYTES]) -> Result<u16> {
        ensure!(theirs.starts_with(MAGIC), Protocol, "the peer does not speak disagg's protocol");
        let [oldest, newest] = [8, 10].map(|at| u16::from_le_bytes([theirs[at], theirs[at + 1]]));
        let ours = &self.0;
        let version = newest.min(*self.0.end());
        let older = if newest < *ours.start() { "the peer" } else { "this side" };
        ensure!(
            version >= oldest && ours.contains(&version),
            Mismatch,
            "the protocol versions are {oldest} to {newest} on the peer and {} to {} here; upgrade disagg on {older}",
            ours.start(),
            ours.end()
        );
        Ok(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_common_version_is_chosen() {
        let agree = |ours, theirs| Preamble(ours).agree(Preamble(theirs).to_bytes());
        assert_eq!(agree(1..=3, 2..=5), Ok(3));
        assert_eq!(agree(2..=5, 1..=3), Ok(3));
        let error = agree(1..=1, 2..=3).unwrap_err();
        assert!(
            error.to_string().contains("2 to 3 on the peer and 1 to 1 here; upgrade disagg on this"),
            "{error}"
        );
        assert!(agree(2..=3, 1..=1).is_err());
        assert!(Preamble::OURS.agree(*b"GET / HTTP/1").is_err());
    }
}
